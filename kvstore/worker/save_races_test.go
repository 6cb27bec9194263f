package worker_test

import (
	"cmp"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/snapshot"
	"github.com/gradwire/gradwire/kvstore/storage/table"
	"github.com/gradwire/gradwire/kvstore/worker"
)

func TestADeltaNeverFollowsADamagedFile(t *testing.T) {
	stores, directory := startJob(t, layout{2, 1, "auto"}).open(), t.TempDir()
	trainAll(t, stores, savedModel, 0, 6)
	saveIncrementally(t, stores, directory)
	for _, pattern := range []string{"*.weights.safetensors", "*.state.safetensors", "*.keys.jsonl"} {
		paths, _ := filepath.Glob(filepath.Join(directory, pattern))
		if saveIncrementally(t, stores, directory) != 1 {
			t.Fatal("no delta followed a sound base")
		}
		data, err := os.ReadFile(paths[0])
		check(t, err)
		data[len(data)-2] ^= 1
		check(t, os.WriteFile(paths[0], data, 0o600))
		if saveIncrementally(t, stores, directory) != 0 {
			t.Errorf("a delta followed a damaged %s", pattern)
		}
	}
	wantSaved(t, directory, lookAll(t, stores[0]))
}

func TestHalvesRoundAfterALoadAsTheyWouldHave(t *testing.T) {
	m := embedding{key: keyNamed("halves"), options: table.Spec{Dim: 64, DType: table.BFloat16, Initializer: table.Normal, Scale: 1}, span: 8, batch: 8}
	store := startJob(t, layout{1, 2, "auto"}).open(asynchronous(-1))
	trainAll(t, store, []embedding{m}, 0, 5)
	directory := saveAll(t, store)
	trainAll(t, store, []embedding{m}, 5, 10)
	resumed := startJob(t, layout{1, 0, "auto"}).open(asynchronous(-1))
	loadAll(t, resumed, directory)
	trainAll(t, resumed, []embedding{m}, 5, 10)
	m.wantLooks(t, resumed[0], m.look(t, store[0]))
}

func TestAnotherOptimizerDoesNotReachASaveInTheBackground(t *testing.T) {
	for _, kind := range []string{worker.DistSync, worker.DistAsync} {
		t.Run(kind, func(t *testing.T) {
			open := func() []*worker.Store {
				return startJob(t, layout{1, 2, "auto"}).open(func(options *worker.Options) {
					if kind == worker.DistAsync {
						asynchronous(-1)(options)
					}
				})
			}
			stores, unbroken, directory := open(), open(), t.TempDir()
			trainAll(t, unbroken, savedModel, 0, 10)
			trainAll(t, stores, savedModel, 0, 8)
			written, resume := beginSave(t, stores, directory, always)
			for step, class := range []string{"adam", "sgd"} {
				other, _ := optim.New(class, nil)
				check(t, stores[0].SetOptimizer(other, nil))
				trainAll(t, stores, savedModel, 8+step, 9+step)
			}
			resume()
			check(t, finished(written[0], nil))
			resumed := open()
			loadAll(t, resumed, directory)
			trainAll(t, resumed, savedModel, 8, 10)
			for _, m := range savedModel {
				m.wantLooks(t, resumed[0], m.look(t, unbroken[0]))
			}
		})
	}
}

func TestADepartureDuringASnapshotDoesNotTearARound(t *testing.T) {
	stores, of := startJob(t, layout{3, 2, "auto"}).open(elastic), floats(4*chunk)
	initEverywhere(t, stores, 0, of)
	// The round is open until rank 2 departs, which it does once one part has taken its snapshot.
	check(t, waitAll(push(stores[0], 0, summed(of, 20)), push(stores[1], 0, summed(of, 21))))
	usual, asked := snapshot.AskedAtOnce, 0
	t.Cleanup(func() { snapshot.AskedAtOnce, snapshot.AfterAsking = usual, func() {} })
	snapshot.AskedAtOnce, snapshot.AfterAsking = 1, func() {
		if asked++; asked == 1 {
			stores[2].Abort("switched off")
			time.Sleep(200 * time.Millisecond) // The servers drop it meanwhile. If they are later, the outcome is the same.
		}
	}
	directory := t.TempDir()
	each(t, stores, func(rank int, store *worker.Store) error {
		if err := finished(store.Save(directory)); rank < 2 {
			return err
		}
		return nil
	})
	saved := tensor.Tensor{Spec: of, Data: savedTensor(t, directory, "0")}
	check(t, cmp.Or(holds(saved, 20, 21), pulls(stores[0], 0, of, 20, 21)))
}
