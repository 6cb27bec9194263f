package kvstore_test

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"testing"

	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/kvstore"
)

func broadcast(store *kvstore.Store, root int, value tensor.Tensor) pending {
	call := collective.Call{Kind: collective.Broadcast, Root: root, Outputs: list(value)}
	if store.Rank == root {
		call.Inputs = call.Outputs
	}
	return began(store.Collective(&call))
}

// runsEveryKind has all its calls in flight at once.
func runsEveryKind(store *kvstore.Store, of tensor.Spec) error {
	members, rank := len(store.Members), store.Rank
	input, inPlace, apart, copied := summed(of, rank), summed(of, rank), zeros(of), summed(of, rank)
	var gathered []tensor.Tensor
	for range members {
		gathered = append(gathered, zeros(of))
	}
	err := waitAll(allReduce(store, "", inPlace), broadcast(store, members-1, copied),
		began(store.Collective(&collective.Call{Kind: collective.AllReduce, Inputs: list(input), Outputs: list(apart)})),
		began(store.Collective(&collective.Call{Kind: collective.AllGather, Inputs: list(input), Outputs: gathered})))
	all := series(0, members)
	err = cmp.Or(err, holds(inPlace, all...), holds(apart, all...), holds(input, rank), holds(copied, members-1))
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
		each(t, j.open(), func(_ int, store *kvstore.Store) (err error) {
			for i := 0; i < len(specs) && err == nil; i++ {
				err = runsEveryKind(store, specs[i])
			}
			return err
		})
	})
}

func TestAnAllReduceLargerThanItsWindow(t *testing.T) {
	onLayouts(t, trios, func(t *testing.T, j *job) {
		each(t, j.open(), func(rank int, store *kvstore.Store) error {
			value := summed(floats(30*chunk+3), rank)
			return cmp.Or(allReduce(store, "", value).wait(), holds(value, 0, 1, 2))
		})
	})
}

func TestReductionsRunInRankOrder(t *testing.T) {
	terms := []float32{1e8, -1e8, 3}
	results := []float32{reduce.Sum: 3, reduce.Mean: 1, reduce.Min: -1e8, reduce.Max: 1e8, reduce.Prod: terms[0] * terms[1] * terms[2]}
	each(t, startJob(t, trios[0]).open(), func(rank int, store *kvstore.Store) error {
		for op, want := range results {
			for _, count := range []int{1, chunk} {
				numbers := slices.Repeat(terms[rank:rank+1], count)
				value := list(tensor.Tensor{Spec: floats(count), Data: tensor.BytesOf(numbers)})
				err := began(store.Collective(&collective.Call{Kind: collective.AllReduce, Op: reduce.Op(op), Inputs: value, Outputs: value})).wait()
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
		for rank, store := range j.open() {
			for i := range count {
				name := i * []int{1, count - 1, 7}[rank] % count
				value := summed(floats(chunk/4*(1+name/(count-2))), name+rank)
				calls, values[name] = append(calls, allReduce(store, strconv.Itoa(name), value)), append(values[name], value)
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
	stores, of := startJob(t, pairs[0]).open(named("group")), floats(3)
	early, late := summed(of, 1), summed(of, 2)
	calls := []pending{allReduce(stores[0], "", zeros(of)), began(stores[0].Barrier()), allReduce(stores[0], "", early), began(stores[0].Barrier())}
	check(t, cmp.Or(allReduce(stores[1], "", zeros(of)).wait(), began(stores[1].Barrier()).wait(),
		allReduce(stores[1], "", late).wait(), began(stores[1].Barrier()).wait()))
	check(t, cmp.Or(waitAll(calls...), holds(early, 1, 2), holds(late, 1, 2)))
}

func TestDisagreeingCollectivesWriteNothing(t *testing.T) {
	onLayouts(t, trios, func(t *testing.T, j *job) {
		each(t, j.open(), func(rank int, store *kvstore.Store) (err error) {
			for _, of := range []tensor.Spec{floats(3), floats(2 * chunk)} {
				value, rooted := summed(oddOneOut(rank, of), rank), summed(of, rank)
				err = cmp.Or(err, failsWith(allReduce(store, "loss", value).wait(), status.Mismatch, `"loss"`, "rank 1", "int32 (5,)"),
					failsWith(broadcast(store, rank, rooted).wait(), status.Mismatch, "root 1"),
					holds(value, rank), holds(rooted, rank), runsEveryKind(store, of))
			}
			return err
		})
	})
}

func TestACollectiveNamesTheMemberThatLeft(t *testing.T) {
	onLayouts(t, trios, func(t *testing.T, j *job) {
		for _, of := range []tensor.Spec{floats(3), floats(2 * chunk)} {
			stores := j.open(named("group"))
			waiting := allReduce(stores[0], "", zeros(of))
			check(t, cmp.Or(closeStore(stores[1]), failsWith(waiting.wait(), status.PeerLost, "allreduce", "rank 1")))
			check(t, failsWith(allReduce(stores[2], "", zeros(of)).wait(), status.PeerLost, "rank 1"))
		}
	})
}

func TestABroadcastEndsIfItsReceiverHasGone(t *testing.T) {
	onLayouts(t, pairs, func(t *testing.T, j *job) {
		stores, of := j.open(named("group")), floats(32*chunk)
		broadcast(stores[1], 0, zeros(of))
		if !j.processes[1].Shutdown().Wait(patience) {
			t.Fatal("rank 1 did not leave")
		}
		check(t, failsWith(broadcast(stores[0], 0, zeros(of)).wait(), status.PeerLost, "rank 1"))
	})
}

func TestLeavingAfterACollectiveHarmsNobody(t *testing.T) {
	onLayouts(t, trios, func(t *testing.T, j *job) {
		for i := range 10 {
			each(t, j.open(named("group")), func(rank int, store *kvstore.Store) error {
				value := summed(floats(1+i%2*chunk), rank)
				return cmp.Or(broadcast(store, 0, value).wait(), closeStore(store), holds(value, 0))
			})
		}
	})
}
