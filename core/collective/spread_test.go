package collective_test

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/loop"
)

// eightLanes is just enough elements of 4 bytes for that many, and no whole number of chunks.
const eightLanes = 32*chunk + 1001

func loopsOf(m *member) (loops []*loop.Loop) {
	m.Node.Loop.Do(func() { loops, _ = m.group.Loops() })
	return loops
}

// shares has the part of the member's traffic that each of its loops received.
func shares(m *member) (parts []float64) {
	total := 0.0
	for _, l := range loopsOf(m) {
		l.Do(func() { parts = append(parts, float64(l.BytesReceived)) })
		total += parts[len(parts)-1]
	}
	for i := range parts {
		parts[i] /= total
	}
	return parts
}

// repeated is quicker than noise of the whole size.
func repeated(pattern tensor.Tensor, of tensor.Spec) tensor.Tensor {
	return tensor.Tensor{Spec: of, Data: bytes.Repeat(pattern.Data, of.Bytes()/len(pattern.Data)+1)[:of.Bytes()]}
}

func TestLoopsShareAnAllReduceAndChangeNoBit(t *testing.T) {
	for hosts, of := range map[string]tensor.Spec{"abc": floats(eightLanes), "aab+c": spec(tensor.BFloat16, 2*eightLanes)} {
		inputs := forEach(3, func(rank int) tensor.Tensor { return repeated(noise(spec(of.DType, 10007), rank), of) })
		var want []byte
		for _, loops := range []int{1, 2, 8} {
			t.Run(fmt.Sprint(hosts, loops), func(t *testing.T) {
				members := onLoops(t, hosts, loops).open()
				values := forEach(3, func(rank int) tensor.Tensor { return tensor.Tensor{Spec: of, Data: slices.Clone(inputs[rank].Data)} })
				each(t, members, func(rank int, m *member) error { return allReduce(m, "", values[rank]).wait() })
				if want == nil {
					want = values[0].Data
				}
				for rank, m := range members {
					if !bytes.Equal(values[rank].Data, want) {
						t.Errorf("rank %d has other bits than with one loop", rank)
					}
					if parts := shares(m); len(parts) != loops || slices.Min(parts) < 0.7/float64(loops) {
						t.Errorf("the loops of rank %d received %.2f of its data", rank, parts)
					}
				}
			})
		}
	}
}

// Each process ends at once, so what its other loops sent must have arrived by then.
func TestEveryKindOverSeveralLoops(t *testing.T) {
	for hosts, loops := range map[string]int{"aab": 2, "abc": 8} {
		j := onLoops(t, hosts, loops)
		each(t, j.open(), func(rank int, m *member) error {
			defer j.processes[rank].Shutdown()
			return cmp.Or(runsEveryKind(m, floats(9*chunk+3)), runsRootedAndScatteredKinds(m, 8*chunk+5))
		})
	}
}

func TestSmallCallsAndOneHostLeaveTheOtherLoopsAlone(t *testing.T) {
	for hosts, elements := range map[string]int{"abc": 7 * chunk, "aaa": 16 * chunk} {
		members := startLoops(t, layout{3, 0, "tcp"}, 8, []string{hosts[:1], hosts[1:2], hosts[2:]}).open()
		each(t, members, func(_ int, m *member) error { return allReduce(m, "", zeros(floats(elements))).wait() })
		if parts := shares(members[0]); parts[0] != 1 {
			t.Errorf("%s: the loops received %.2f of the data", hosts, parts)
		}
	}
}

// Loop 1 of rank 2 stands still, so the others' links hold chunks of the callers' memory that it has yet to take.
func TestCancellingTakesMemoryBackFromEveryLoop(t *testing.T) {
	for _, loops := range []int{2, 8} {
		members, of := onLoops(t, "abc", loops).open(), floats(eightLanes)
		each(t, members, func(_ int, m *member) error { return allReduce(m, "", zeros(of)).wait() })
		quitter, value := members[1], summed(of, 1)
		stuck, before := loopsOf(members[2])[1], uint64(0)
		stuck.Do(func() { before = stuck.BytesSent })
		frozen, thaw := freeze(t, stuck, func() bool { return stuck.BytesSent > before+chunk })
		calls := []pending{allReduce(members[0], "", zeros(of)), allReduce(quitter, "", value), allReduce(members[2], "", zeros(of))}
		<-frozen
		check(t, eventually(quitter, func() error {
			if _, running := quitter.group.Loops(); running == 0 || collective.Lent(calls[1].Request) == 0 {
				return errors.New("the stuck lane has lent nothing")
			}
			return nil
		}))
		calls[1].Cancel()
		check(t, failsWith(calls[1].wait(), status.Cancelled))
		// The race detector sees a loop that reads this, and the comparison one that writes it.
		clear(value.Data)
		lent := 0
		quitter.Node.Loop.Do(func() { lent = collective.Lent(calls[1].Request) })
		thaw()
		check(t, cmp.Or(failsWith(calls[0].wait(), status.PeerLost, "rank 1"), failsWith(calls[2].wait(), status.PeerLost, "rank 1"), holds(value)))
		if lent > 0 {
			t.Errorf("with %d loops, links still held %d chunks of a call that had ended", loops, lent)
		}
	}
}
