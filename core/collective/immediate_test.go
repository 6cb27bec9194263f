package collective_test

import (
	"cmp"
	"math/rand/v2"
	"sync/atomic"
	"testing"

	"github.com/gradwire/gradwire/core/arena"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective"
)

// runAllReduce blocks, and reports whether the call ended without a request.
func runAllReduce(m *member, name string, value tensor.Tensor) (immediate bool, err error) {
	var p pending
	p.refusal = m.locked(func() (err error) {
		p.Request, err = m.group.Run(&collective.Call{Kind: collective.AllReduce, Name: name, Inputs: list(value), Outputs: list(value)})
		return err
	})
	if p.refusal == nil && p.Request == nil {
		return true, nil
	}
	return false, p.wait()
}

func TestTheLastToMakeASmallCallNeedsNoRequest(t *testing.T) {
	_, members := onOneHost(t, 2, arena.Options{})
	early, late := members[0], members[1]
	for _, name := range []string{"", "loss", "", ""} {
		values := []tensor.Tensor{summed(floats(1000), 0), summed(floats(1000), 1)}
		first := allReduce(early, name, values[0])
		immediate, err := runAllReduce(late, name, values[1])
		check(t, cmp.Or(err, first.wait(), holds(values[0], 0, 1), holds(values[1], 0, 1)))
		if !immediate {
			t.Errorf("call %q became a request", name)
		}
	}
}

func TestAnImmediateCallTakesNoOtherCallForItsOwn(t *testing.T) {
	_, members := onOneHost(t, 2, arena.Options{})
	other, own := tensor.Spec{DType: tensor.Int32, Shape: []int64{9}}, summed(floats(9), 1)
	first := allReduce(members[0], "", zeros(other))
	_, err := runAllReduce(members[1], "", own)
	check(t, cmp.Or(failsWith(err, status.Mismatch, "int32", "float32"), failsWith(first.wait(), status.Mismatch), holds(own, 1)))

	values := []tensor.Tensor{summed(floats(9), 0), summed(floats(9), 1), summed(floats(9), 2), summed(floats(9), 3)}
	first = allReduce(members[0], "a", values[0])
	second := allReduce(members[0], "b", values[2])
	_, errB := runAllReduce(members[1], "b", values[3])
	_, errA := runAllReduce(members[1], "a", values[1])
	check(t, cmp.Or(errA, errB, first.wait(), second.wait(), holds(values[1], 0, 1), holds(values[3], 2, 3)))
}

func TestImmediateAndOrdinaryCallsMix(t *testing.T) {
	_, members := onOneHost(t, 3, arena.Options{})
	var immediates atomic.Int32
	each(t, members, func(rank int, m *member) (err error) {
		random := rand.New(rand.NewPCG(5, uint64(rank)))
		for i := 0; i < 300 && err == nil; i++ {
			value := summed(floats([]int{1, 1024, 4096, 4097, 0}[i%5]), i%7+rank)
			if random.IntN(4) == 0 {
				err = allReduce(m, "", value).wait()
			} else if immediate, failure := runAllReduce(m, "", value); immediate {
				immediates.Add(1)
			} else {
				err = failure
			}
			err = cmp.Or(err, holds(value, series(i%7, 3)...))
		}
		return err
	})
	if immediates.Load() == 0 {
		t.Error("no call was immediate")
	}
}
