package worker_test

import (
	"bytes"
	"cmp"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/storage/table"
	"github.com/gradwire/gradwire/kvstore/worker"
)

func deterministic(options *worker.Options) { options.Deterministic = true }

func mappedBytes(of *node.Node) (bytes int) {
	of.Loop.Do(func() { bytes = of.Stats().MappedBytes })
	return bytes
}

// Rank 0 is late, so no other rank's push can be added yet. Their calls must still end.
func TestAServerHoldsABoundedPartOfPushesThatAreOutOfTurn(t *testing.T) {
	const workers, keyChunks, windowChunks = 4, 32, 2
	worker.SetServerShare(t, workers*windowChunks*4*chunk)
	for name, codec := range map[string]parameters{"deterministic": nil, "compressed": {"type": "fp16"}} {
		t.Run(name, func(t *testing.T) {
			j, of := startJob(t, layout{workers, 1, "auto"}), floats(keyChunks*chunk)
			stores := j.open(func(options *worker.Options) { options.Deterministic = codec == nil })
			initEverywhere(t, stores, 0, of)
			each(t, stores, func(_ int, store *worker.Store) error { return setCodec(store, codec) })
			before := mappedBytes(j.dedicated[0])
			each(t, stores, func(rank int, store *worker.Store) error {
				if rank == 0 {
					return began(store.Barrier()).wait()
				}
				value := summed(of, rank)
				err := push(store, 0, value).wait()
				clear(value.Data) // It is the caller's again.
				return cmp.Or(err, began(store.SendBarrier()).wait(), began(store.Barrier()).wait())
			})
			const slab = 2 << 20
			if held := mappedBytes(j.dedicated[0]) - before; held > (workers-1)*(windowChunks+1)*4*chunk+slab {
				t.Errorf("the server holds %d bytes of pushes of %d each", held, of.Bytes())
			}
			check(t, waitAll(push(stores[0], 0, summed(of, 0)), began(stores[0].SendBarrier())))
			each(t, stores, func(_ int, store *worker.Store) error { return pulls(store, 0, of, series(0, workers)...) })
		})
	}
}

func TestASaveHasARoundThatWasStillWaitingForItsTurn(t *testing.T) {
	worker.SetServerShare(t, 3)
	stores, of, folder := startJob(t, layout{3, 1, "auto"}).open(deterministic), floats(16*chunk), t.TempDir()
	initEverywhere(t, stores, 0, of)
	for _, rank := range []int{2, 1, 0} {
		check(t, push(stores[rank], 0, summed(of, rank)).wait())
	}
	each(t, stores, func(_ int, store *worker.Store) error {
		return cmp.Or(finished(store.Save(folder)), sumsOneRound(store, 0, of), finished(store.Load(folder)), pulls(store, 0, of, 0, 1, 2))
	})
}

func TestAPullBehindAPushThatWaitsForADepartedRankFails(t *testing.T) {
	worker.SetServerShare(t, 3)
	stores, of := startJob(t, layout{3, 1, "auto"}).open(deterministic), floats(16*chunk)
	initEverywhere(t, stores, 0, of)
	check(t, push(stores[1], 0, summed(of, 1)).wait())
	check(t, closeStore(stores[0]))
	check(t, failsWith(pull(stores[1], 0, zeros(of)).wait(), status.PeerLost, "rank 0"))
}

func TestAllReducesUnderEverNewNamesLeaveNothingBehind(t *testing.T) {
	const room = 8
	worker.SetHiddenKeyRoom(t, room)
	for name, elastic := range map[string]int{"elastic": 1, "compressed": 0} {
		t.Run(name, func(t *testing.T) {
			j, of := startJob(t, layout{2, 2, "auto@2"}), floats(10_000)
			stores := j.open(func(options *worker.Options) { options.Elastic = elastic })
			each(t, stores, func(rank int, store *worker.Store) error {
				var err error
				if elastic == 0 {
					err = setCodec(store, parameters{"type": "fp16"})
				}
				// Some names come back, after one or both members have forgotten them.
				for call := 0; err == nil && call < 20*room; call++ {
					value, name := summed(of, call+rank), fmt.Sprint(call)
					if call%40 == 39 {
						name = fmt.Sprint(call - room - call/40)
					}
					err = cmp.Or(allReduce(store, name, value).wait(), holds(value, call, call+1))
				}
				return cmp.Or(err, finished(store.Save(filepath.Join(j.folder, "saved"))))
			})
			eventually(t, "the servers have freed the forgotten keys", func() bool {
				return storedBytes(j.dedicated[0])+storedBytes(j.dedicated[1]) <= (1+elastic)*(room+5)*of.Bytes() // An elastic store has two copies.
			})
		})
	}
}

func TestALoopOverMoreNamesThanThereIsRoomForKeepsItsResiduals(t *testing.T) {
	const room, names = 2, 5
	worker.SetHiddenKeyRoom(t, room)
	store := startJob(t, layout{1, 0, "auto"}).open()[0]
	check(t, setCodec(store, parameters{"type": "topk", "k": "1"}))
	for call := range 3 * names {
		check(t, allReduce(store, fmt.Sprint(call%names), vector(1, 2, 3, 4)).wait())
	}
	if kept, err := store.ResidualKeys(); err != nil || len(kept) != names {
		t.Errorf("%d names have residuals, of %d: %v", len(kept), names, err)
	}
}

func TestDeterministicTrainingGivesTheSameBitsOnAnyNumberOfLoops(t *testing.T) {
	const width, height = 8, 5000
	var results [][]byte
	for _, shape := range []layout{{3, 0, "auto"}, {3, 0, "auto@2"}, {3, 2, "auto@8"}} {
		stores := startJob(t, shape).open(deterministic)
		dense, rows, ids := zeros(floats(9*chunk)), zeros(spec(tensor.Float32, height, width)), make([]int64, height)
		for id := range ids {
			ids[id] = int64(id)
		}
		each(t, stores, func(rank int, store *worker.Store) error {
			adam, err := optim.New("adam", nil)
			err = cmp.Or(err, store.SetOptimizer(adam, nil), initKey(store, 0, zeros(dense.Spec)).wait(),
				began(store.InitTable(keys(1)[0], table.Spec{Dim: width})).wait())
			random := rand.New(rand.NewPCG(uint64(rank), 0))
			gradient := zeros(dense.Spec)
			for step := 0; err == nil && step < 3; step++ {
				for i, values := 0, tensor.View[float32](gradient.Data); i < len(values); i += 7 {
					values[i] = float32(random.NormFloat64())
				}
				err = waitAll(push(store, 0, gradient), began(store.PushRows(keys(1), idList(ids), list(tensor.Tensor{Spec: rows.Spec, Data: gradient.Data[:len(rows.Data)]}), 0)))
			}
			return err
		})
		check(t, waitAll(pull(stores[0], 0, dense), began(stores[0].PullRows(keys(1), idList(ids), list(rows), 0))))
		results = append(results, slices.Concat(dense.Data, rows.Data))
		if !bytes.Equal(results[0], results[len(results)-1]) || tensor.View[float32](rows.Data)[0] == 0 {
			t.Errorf("%v gives other weights, or none", shape)
		}
	}
}

func TestAStoreDoesNotReplaceAnotherOpenStoresCheckpoint(t *testing.T) {
	j, folder := startJob(t, layout{1, 0, "auto"}), t.TempDir()
	first, second, third := j.open()[0], j.open()[0], j.open()[0]
	check(t, cmp.Or(finished(third.Save(folder)), finished(first.Save(folder)))) // They have the same keys.
	check(t, cmp.Or(initKey(first, 0, vector(1)).wait(), finished(first.Save(folder))))
	check(t, failsWith(finished(second.Save(folder+"/.")), status.Argument, "store 0", "a folder of its own"))
	check(t, cmp.Or(finished(second.Load(folder)), finished(second.Save(folder))))
	check(t, cmp.Or(closeStore(second), finished(third.Save(folder))))
}
