package worker_test

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/worker"
)

func TestEverySizeAndType(t *testing.T) {
	specs := []tensor.Spec{spec(tensor.Float32), floats(0), spec(tensor.Int8, 4, 0), floats(1), floats(chunk - 1), floats(chunk),
		floats(chunk + 1), spec(tensor.Float32, 2, chunk+1), spec(tensor.Float64, chunk/2+1), spec(tensor.Float16, 67, 1001)}
	for _, dtype := range numberTypes {
		specs = append(specs, spec(dtype, 67, 11))
	}
	onLayouts(t, everyLayout, func(t *testing.T, j *job) {
		stores := j.open()
		for key, of := range specs {
			initEverywhere(t, stores, key, of)
			each(t, stores, func(_ int, store *worker.Store) error {
				return cmp.Or(pulls(store, key, of, 1), sumsOneRound(store, key, of))
			})
		}
		for peer, transport := range stores[0].Stats().Links {
			if want := map[string]string{"auto": "shm", "tcp": "tcp"}[j.getenv("GRADWIRE_TRANSPORT")]; transport != want {
				t.Errorf("the link to %s is %s, not %s", peer, transport, want)
			}
		}
	})
}

func TestNumberAndStringKeysDiffer(t *testing.T) {
	store, of := startJob(t, layout{1, 0, "auto"}).open()[0], floats(3)
	both, outs := []worker.Key{{Number: 3}, {Named: true, Name: "3"}}, list(zeros(of), zeros(of))
	check(t, waitAll(began(store.Init(both, list(summed(of, 1), summed(of, 2)))), began(store.Pull(both, outs, 0))))
	check(t, cmp.Or(holds(outs[0], 1), holds(outs[1], 2)))
}

func TestRepeatedKeysAreSummedAndAllFilled(t *testing.T) {
	onLayouts(t, trios, func(t *testing.T, j *job) {
		stores := j.open()
		for key, dtype := range numberTypes {
			of := spec(dtype, chunk+5)
			initEverywhere(t, stores, key, of)
			each(t, stores, func(rank int, store *worker.Store) error {
				values := list(summed(of, 2*rank), summed(of, 2*rank+1))
				err := began(store.PushPull(keys(key, key), values, values, 0)).wait()
				return cmp.Or(err, holds(values[0], series(0, 6)...), holds(values[1], series(0, 6)...))
			})
		}
	})
}

func TestHalvesAreRoundedOnce(t *testing.T) {
	const one, big, bigPlusTwo = 0x3c00, 0x6800, 0x6801 // 2048 + 1 rounds back to 2048
	stores, of := startJob(t, trios[0]).open(), spec(tensor.Float16)
	initEverywhere(t, stores, 0, of)
	var calls []pending
	for rank, bits := range []uint16{big, one, one} {
		calls = append(calls, push(stores[rank], 0, tensor.Tensor{Spec: of, Data: tensor.BytesOf([]uint16{bits})}))
	}
	out := zeros(of)
	check(t, waitAll(append(calls, pull(stores[0], 0, out))...))
	if got := tensor.View[uint16](out.Data)[0]; got != bigPlusTwo {
		t.Errorf("2048 + 1 + 1 has bits %#x", got)
	}
}

func TestDeterministicSumsIgnoreArrivalOrder(t *testing.T) {
	onLayouts(t, trios, func(t *testing.T, j *job) {
		stores, of := j.open(func(options *worker.Options) { options.Deterministic = true }), floats(1)
		initEverywhere(t, stores, 0, of)
		terms := []float32{1e8, -1e8, 1} // their sum is 0 unless the 1 comes last
		for _, order := range [][]int{{0, 1, 2}, {2, 1, 0}, {0, 2, 1}, {2, 0, 1}} {
			for _, rank := range order {
				check(t, push(stores[rank], 0, tensor.Tensor{Spec: of, Data: tensor.BytesOf(terms[rank : rank+1])}).wait())
				each(t, stores, func(_ int, store *worker.Store) error { return began(store.Barrier()).wait() })
			}
			out := zeros(of)
			check(t, pull(stores[0], 0, out).wait())
			if got := tensor.View[float32](out.Data)[0]; got != 1 {
				t.Errorf("arrival in order %v gave %v", order, got)
			}
		}
	})
}

func TestAWorkerRunsAtMostTwoRoundsAhead(t *testing.T) {
	onLayouts(t, pairs, func(t *testing.T, j *job) {
		stores, of := j.open(), floats(2*chunk)
		initEverywhere(t, stores, 0, of)
		initEverywhere(t, stores, 1, of)
		check(t, waitAll(push(stores[0], 0, summed(of, 1)), push(stores[0], 0, summed(of, 2))))
		third := push(stores[0], 0, summed(of, 3))
		check(t, push(stores[0], 1, zeros(of)).wait())
		if !third.waits() {
			t.Fatal("a third round began while two were open")
		}
		check(t, waitAll(push(stores[1], 0, summed(of, 4)), third))
		check(t, pulls(stores[1], 0, of, 1, 4))
	})
}

func TestQueuedPullsOfOneRoundDoNotSeeTheNext(t *testing.T) {
	j := startJob(t, layout{2, 1, "auto"})
	stores, of := j.open(), floats(16*chunk)
	initEverywhere(t, stores, 0, of)
	check(t, push(stores[1], 0, summed(of, 3)).wait())
	first, second, next := zeros(of), zeros(of), summed(of, 2)
	var calls []pending
	// The server is held still, so that the push arrives while the first pull is being answered.
	j.dedicated[0].Loop.Do(func() {
		calls = []pending{pull(stores[0], 0, first), pull(stores[0], 0, second), push(stores[0], 0, next)}
	})
	check(t, cmp.Or(waitAll(calls...), holds(first, 1), holds(second, 1), pulls(stores[0], 0, of, 2, 3)))
}

func TestAnUrgentPushOvertakesALargeOne(t *testing.T) {
	onLayouts(t, []layout{{1, 1, "auto"}, {1, 1, "tcp"}}, func(t *testing.T, j *job) {
		stores, large, small := j.open(), floats(96*chunk), floats(chunk)
		initEverywhere(t, stores, 0, large)
		initEverywhere(t, stores, 1, small)
		finished := make(chan string, 2)
		var slow, urgent pending
		// The server is held still, so that both pushes are queued behind a full window.
		j.dedicated[0].Loop.Do(func() {
			slow = push(stores[0], 0, zeros(large))
			urgent = began(stores[0].Push(keys(1), list(zeros(small)), 1))
			slow.Watch(func() { finished <- "large" })
			urgent.Watch(func() { finished <- "urgent" })
		})
		check(t, waitAll(slow, urgent))
		if first := <-finished; first != "urgent" {
			t.Errorf("the %s push finished first", first)
		}
	})
}

func storedBytes(node *node.Node) (stored int) {
	node.Loop.Do(func() { stored = node.Stats().StoredBytes })
	return stored
}

func TestBytesAreBalancedOverServers(t *testing.T) {
	j := startJob(t, layout{1, 3, "auto"})
	stores, total := j.open(), 0
	for key, count := range append(slices.Repeat([]int{chunk + 1}, 12), 10*chunk, 5, 900, chunk/2) {
		initEverywhere(t, stores, key, floats(count))
		total += 4 * count
	}
	loads := []int{storedBytes(j.dedicated[0]), storedBytes(j.dedicated[1]), storedBytes(j.dedicated[2])}
	if loads[0]+loads[1]+loads[2] != total || slices.Max(loads)-slices.Min(loads) > 4*chunk {
		t.Errorf("%d bytes are spread as %v", total, loads)
	}
}

func TestAReusedIDStartsEmpty(t *testing.T) {
	onLayouts(t, pairs, func(t *testing.T, j *job) {
		for _, of := range []tensor.Spec{floats(3), spec(tensor.Int64, chunk), floats(4)} {
			stores := j.open(func(options *worker.Options) { options.CustomerID = 7 })
			initEverywhere(t, stores, 0, of)
			each(t, stores, func(_ int, store *worker.Store) error {
				return cmp.Or(pulls(store, 0, of, 1), sumsOneRound(store, 0, of), closeStore(store))
			})
		}
	})
}

func TestSubsetsKeepTheirOwnKeys(t *testing.T) {
	onLayouts(t, trios, func(t *testing.T, j *job) {
		groups := [][]*worker.Store{j.open()}
		for id, ranks := range [][]int{{2, 0}, {1, 2}, {1}} {
			groups = append(groups, j.open(func(options *worker.Options) { options.CustomerID, options.Ranks = int64(10+id), ranks }))
		}
		for i, stores := range groups {
			initEverywhere(t, stores, 0, floats(chunk+i))
		}
		for i, stores := range groups {
			each(t, stores, func(rank int, store *worker.Store) error {
				if store.Rank != rank {
					return fmt.Errorf("its position is %d", store.Rank)
				}
				return cmp.Or(pulls(store, 0, floats(chunk+i), 1), sumsOneRound(store, 0, floats(chunk+i)), began(store.Barrier()).wait())
			})
		}
	})
}

func TestClosingReturnsAllPoolMemory(t *testing.T) {
	onLayouts(t, trios, func(t *testing.T, j *job) {
		stores, of := j.open(func(options *worker.Options) { options.Deterministic = true }), spec(tensor.Float16, 5*chunk)
		initEverywhere(t, stores, 0, of)
		each(t, stores, func(rank int, store *worker.Store) error {
			err := errors.Join(sumsOneRound(store, 0, of), allReduce(store, "", zeros(of)).wait(), began(store.Barrier()).wait())
			for range rank { // these rounds never close
				push(store, 0, zeros(of))
			}
			return cmp.Or(err, closeStore(store))
		})
		for _, node := range append([]*node.Node{stores[0].Node, stores[1].Node, stores[2].Node}, j.dedicated...) {
			eventually(t, "the pool is empty", func() (empty bool) {
				node.Loop.Do(func() {
					node.Loop.Pool.Trim()
					empty = node.Loop.Pool.MappedBytes() == 0
				})
				return empty && storedBytes(node) == 0
			})
		}
	})
}

func TestABurstOfSmallCallsCompletesThoughNobodyWaits(t *testing.T) {
	onLayouts(t, pairs, func(t *testing.T, j *job) {
		const count = 200
		each(t, j.open(), func(rank int, store *worker.Store) error {
			var calls []pending
			var values []tensor.Tensor
			for key := range count {
				values = append(values, summed(floats(9), 20+rank))
				calls = append(calls, initKey(store, key, zeros(floats(9))), pushPull(store, key, values[key]))
			}
			eventually(t, "the burst completes", func() bool {
				return !slices.ContainsFunc(calls, func(call pending) bool { return !call.Completed() })
			})
			return cmp.Or(waitAll(calls...), holds(values[count-1], 20, 21))
		})
	})
}
