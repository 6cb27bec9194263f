package collective_test

import (
	"cmp"
	"fmt"
	"slices"
	"sync"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/reduce"
)

func viewOf(numbers []float32) tensor.Tensor {
	return tensor.Tensor{Spec: floats(len(numbers)), Data: tensor.BytesOf(numbers)}
}

func allEqual(numbers []float32, want float32) error {
	if low, high := slices.Min(numbers), slices.Max(numbers); low != want || high != want {
		return fmt.Errorf("%d numbers run from %v to %v, and should all be %v", len(numbers), low, high, want)
	}
	return nil
}

// inTurn has each rank begin all its calls before the next rank does, so that the first rank's are all pending at once.
func inTurn(members []*member, begin func(rank int, m *member) []pending) error {
	var calls []pending
	for rank, m := range members {
		calls = append(calls, begin(rank, m)...)
	}
	return waitAll(calls...)
}

func TestCallsOnSharedMemoryTakeEffectInOrder(t *testing.T) {
	onLayouts(t, trios, func(t *testing.T, j *job) {
		members := j.open()
		for _, count := range []int{1, 2 * chunk} {
			for _, names := range [][3]string{{"", "", ""}, {"a", "a", "a"}, {"a", "b", ""}} {
				var values, gathered [3][]float32
				check(t, inTurn(members, func(rank int, m *member) []pending {
					value, all := slices.Repeat([]float32{float32(rank + 1)}, 2*count), make([]float32, 3*count)
					values[rank], gathered[rank] = value, all
					gather := collective.Call{Kind: collective.AllGather, Name: names[2], Inputs: list(viewOf(value[:count])),
						Outputs: list(viewOf(all[2*count:]), viewOf(all[:count]), viewOf(all[count:2*count]))}
					return []pending{
						allReduce(m, names[0], viewOf(value)), allReduce(m, names[1], viewOf(value[:count])),
						m.start(&gather), m.barrier(),
						allReduce(m, "", viewOf(value)), broadcast(m, 2, viewOf(value)),
					}
				}))
				for rank, value := range values {
					check(t, cmp.Or(allEqual(gathered[rank], 18), allEqual(value[:count], 54), allEqual(value[count:], 18)))
				}
			}
		}
	})
}

func TestThousandsOfCallsOnOneTensor(t *testing.T) {
	var values [3][]float32
	check(t, inTurn(startJob(t, trios[0]).open(), func(rank int, m *member) (calls []pending) {
		values[rank] = []float32{float32(rank)}
		value := list(viewOf(values[rank]))
		for range 2000 {
			calls = append(calls, m.start(&collective.Call{Kind: collective.AllReduce, Op: reduce.Mean, Inputs: value, Outputs: value}))
		}
		return append(calls, allReduce(m, "", value[0]))
	}))
	check(t, allEqual(slices.Concat(values[:]...), 3))
}

func TestCallsOnOtherMemoryPassOneThatWaits(t *testing.T) {
	var passed sync.WaitGroup
	passed.Add(1)
	each(t, startJob(t, trios[0]).open(), func(rank int, m *member) error {
		numbers := []float32{1, 1}
		if rank != 0 {
			err := allReduce(m, "other", viewOf(numbers[1:])).wait()
			passed.Wait()
			return cmp.Or(err, allReduce(m, "", viewOf(numbers[:1])).wait(), allReduce(m, "", viewOf(numbers[:1])).wait())
		}
		first, second := allReduce(m, "", viewOf(numbers[:1])), allReduce(m, "", viewOf(numbers[:1]))
		err := allReduce(m, "other", viewOf(numbers[1:])).wait()
		passed.Done()
		return cmp.Or(err, waitAll(first, second), allEqual(numbers[:1], 9), allEqual(numbers[1:], 3))
	})
}

func TestCallsOnSharedMemoryInDifferingOrdersFail(t *testing.T) {
	for _, orders := range [][3]string{{"ab", "ab", "ba"}, {"ba", "ab", "ab"}} {
		err := inTurn(startJob(t, trios[0]).open(), func(rank int, m *member) []pending {
			value := viewOf([]float32{1})
			return []pending{allReduce(m, orders[rank][:1], value), allReduce(m, orders[rank][1:], value)}
		})
		if err == nil {
			t.Fatal("the calls succeeded")
		}
		check(t, failsWith(err, status.CodeOf(err), `allreduce "a"`, `allreduce "b"`, "share memory", "one order"))
	}
}

func TestAMessageThatConflictsIsRefused(t *testing.T) {
	m, value := startJob(t, trios[0]).open()[0], list(viewOf([]float32{1}))
	receive, err := m.startMessage(&collective.Call{Kind: collective.Receive, Root: 1, Outputs: value})
	check(t, err)
	check(t, failsWith(allReduce(m, "", value[0]).refusal, status.Argument, "allreduce shares memory with an earlier recv"))
	receive.Cancel()
	check(t, allReduce(m, "", value[0]).refusal)
	_, err = m.startMessage(&collective.Call{Kind: collective.Send, Root: 1, Inputs: value})
	check(t, failsWith(err, status.Argument, "send shares memory with an earlier allreduce"))
}
