package collective_test

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/wire"
)

func allReduce(m *member, name string, value tensor.Tensor) pending {
	return m.start(&collective.Call{Kind: collective.AllReduce, Name: name, Inputs: list(value), Outputs: list(value)})
}

func broadcast(m *member, root int, value tensor.Tensor) pending {
	call := collective.Call{Kind: collective.Broadcast, Root: root, Outputs: list(value)}
	if m.Rank == root {
		call.Inputs = call.Outputs
	}
	return m.start(&call)
}

// runsEveryKind has all its calls in flight at once.
func runsEveryKind(m *member, of tensor.Spec) error {
	count, rank := len(m.Members), m.Rank
	input, inPlace, apart, copied := summed(of, rank), summed(of, rank), zeros(of), summed(of, rank)
	var gathered []tensor.Tensor
	for range count {
		gathered = append(gathered, zeros(of))
	}
	err := waitAll(allReduce(m, "", inPlace), broadcast(m, count-1, copied),
		m.start(&collective.Call{Kind: collective.AllReduce, Inputs: list(input), Outputs: list(apart)}),
		m.start(&collective.Call{Kind: collective.AllGather, Inputs: list(input), Outputs: gathered}))
	all := series(0, count)
	err = cmp.Or(err, holds(inPlace, all...), holds(apart, all...), holds(input, rank), holds(copied, count-1))
	for member, part := range gathered {
		err = cmp.Or(err, holds(part, member))
	}
	return err
}

func TestCollectivesOfEverySizeAndType(t *testing.T) {
	specs := []tensor.Spec{spec(tensor.Float32), floats(0), floats(chunk / 8), floats(chunk/8 + 1), floats(chunk / 2),
		floats(chunk/2 + 1)}
	for _, dtype := range numberTypes {
		specs = append(specs, spec(dtype, 3, 5))
	}
	specs = append(specs, spec(tensor.BFloat16, 33001), spec(tensor.Int64, 9001))
	onLayouts(t, everyLayout, func(t *testing.T, j *job) {
		each(t, j.open(), func(_ int, m *member) (err error) {
			for i := 0; i < len(specs) && err == nil; i++ {
				err = runsEveryKind(m, specs[i])
			}
			return err
		})
	})
}

func TestAnAllReduceLargerThanItsWindow(t *testing.T) {
	onLayouts(t, trios, func(t *testing.T, j *job) {
		each(t, j.open(), func(rank int, m *member) error {
			value := summed(floats(30*chunk+3), rank)
			return cmp.Or(allReduce(m, "", value).wait(), holds(value, 0, 1, 2))
		})
	})
}

func TestReductionsRunInRankOrder(t *testing.T) {
	addends := []float32{1e8, -1e8, 3}
	results := []float32{reduce.Sum: 3, reduce.Mean: 1, reduce.Min: -1e8, reduce.Max: 1e8, reduce.Prod: addends[0] * addends[1] * addends[2]}
	each(t, startJob(t, trios[0]).open(), func(rank int, m *member) error {
		for op, want := range results {
			for _, count := range []int{1, chunk} {
				numbers := slices.Repeat(addends[rank:rank+1], count)
				value := list(tensor.Tensor{Spec: floats(count), Data: tensor.BytesOf(numbers)})
				err := m.start(&collective.Call{Kind: collective.AllReduce, Op: reduce.Op(op), Inputs: value, Outputs: value}).wait()
				if err != nil || slices.Min(numbers) != want || slices.Max(numbers) != want {
					return fmt.Errorf("%v of %d elements gave %v, not %v: %w", reduce.Op(op), count, numbers[0], want, err)
				}
			}
		}
		return nil
	})
}

// Each rank posts all its calls before the next starts. So the early ones run out of inline budget,
// each at other names, and the last never does.
func TestNamedCallsInDifferingOrdersPastTheInlineBudget(t *testing.T) {
	const count = 48
	onLayouts(t, trios, func(t *testing.T, j *job) {
		var calls []pending
		values := make([][]tensor.Tensor, count)
		for rank, m := range j.open() {
			for i := range count {
				name := i * []int{1, count - 1, 7}[rank] % count
				value := summed(floats(chunk/4*(1+name/(count-2))), name+rank)
				calls, values[name] = append(calls, allReduce(m, strconv.Itoa(name), value)), append(values[name], value)
			}
		}
		check(t, waitAll(calls...))
		for name := range values {
			for _, value := range values[name] {
				check(t, holds(value, series(name, 3)...))
			}
		}
	})
}

func TestUnnamedCallsDoNotOvertakeAWaitingBarrier(t *testing.T) {
	members, of := startJob(t, pairs[0]).open(), floats(3)
	early, late := summed(of, 1), summed(of, 2)
	calls := []pending{allReduce(members[0], "", zeros(of)), members[0].barrier(), allReduce(members[0], "", early), members[0].barrier()}
	check(t, cmp.Or(allReduce(members[1], "", zeros(of)).wait(), members[1].barrier().wait(),
		allReduce(members[1], "", late).wait(), members[1].barrier().wait()))
	check(t, cmp.Or(waitAll(calls...), holds(early, 1, 2), holds(late, 1, 2)))
}

func TestDisagreeingCollectivesWriteNothing(t *testing.T) {
	onLayouts(t, trios, func(t *testing.T, j *job) {
		each(t, j.open(), func(rank int, m *member) (err error) {
			for _, of := range []tensor.Spec{floats(3), floats(2 * chunk)} {
				value, rooted := summed(of, rank), summed(of, rank)
				if rank == 1 {
					value = summed(spec(tensor.Int32, 5), rank)
				}
				err = cmp.Or(err, failsWith(allReduce(m, "loss", value).wait(), status.Mismatch, `"loss"`, "rank 1", "int32 (5,)"),
					failsWith(broadcast(m, rank, rooted).wait(), status.Mismatch, "root 1"),
					holds(value, rank), holds(rooted, rank), runsEveryKind(m, of))
			}
			return err
		})
	})
}

func TestACollectiveNamesTheMemberThatLeft(t *testing.T) {
	onLayouts(t, trios, func(t *testing.T, j *job) {
		for _, of := range []tensor.Spec{floats(3), floats(2 * chunk)} {
			members := j.open()
			waiting := allReduce(members[0], "", zeros(of))
			check(t, cmp.Or(members[1].close(), failsWith(waiting.wait(), status.PeerLost, "allreduce", "rank 1")))
			check(t, failsWith(allReduce(members[2], "", zeros(of)).wait(), status.PeerLost, "rank 1"))
		}
	})
}

func TestABroadcastEndsIfItsReceiverHasGone(t *testing.T) {
	onLayouts(t, pairs, func(t *testing.T, j *job) {
		members, of := j.open(), floats(32*chunk)
		broadcast(members[1], 0, zeros(of))
		if !j.processes[1].Shutdown().Wait(patience) {
			t.Fatal("rank 1 did not leave")
		}
		check(t, failsWith(broadcast(members[0], 0, zeros(of)).wait(), status.PeerLost, "rank 1"))
	})
}

func TestLeavingAfterACollectiveHarmsNobody(t *testing.T) {
	onLayouts(t, trios, func(t *testing.T, j *job) {
		for i := range 10 {
			each(t, j.open(), func(rank int, m *member) error {
				value := summed(floats(1+i%2*chunk), rank)
				return cmp.Or(broadcast(m, 0, value).wait(), m.close(), holds(value, 0))
			})
		}
	})
}

func TestAFrameForAGroupThatHasDissolvedLeavesNothing(t *testing.T) {
	j := startJob(t, pairs[0])
	closed, open := j.open(), j.open()
	sender, receiver, group := open[0], open[1].Node, closed[0].Group
	isHeld := func() (held bool) {
		receiver.Loop.Do(func() { held = node.ServiceOf[*collective.Service](receiver).Holds(group) })
		return held
	}
	each(t, closed, func(_ int, m *member) error { return m.close() })
	for deadline := time.Now().Add(patience); isHeld(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("the group did not dissolve")
		}
	}
	sender.Node.Loop.Do(func() {
		sender.Peer(1).Post(&wire.Frame{Header: wire.Header{Service: wire.ServiceCollective, Group: group}})
	})
	// The barrier follows the frame on the same link.
	each(t, open, func(_ int, m *member) error { return m.barrier().wait() })
	if isHeld() {
		t.Error("the frame brought the group back")
	}
}
