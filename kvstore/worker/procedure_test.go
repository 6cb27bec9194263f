package worker_test

import (
	"cmp"
	"os"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/worker"
)

func TestASaveOrLoadThatReportsAnEarlierMismatchDoesNothing(t *testing.T) {
	onLayouts(t, pairs, func(t *testing.T, j *job) {
		stores, of, folder := j.open(), floats(5), t.TempDir()
		initEverywhere(t, stores, 1, of)
		// Rank 0 is told at once, so only rank 1 has the mismatch left to hear of.
		refused := func(errand func(*worker.Store, string) (*node.Task, error)) {
			check(t, push(stores[1], 1, zeros(of)).wait())
			check(t, failsWith(push(stores[0], 1, zeros(floats(6))).wait(), status.Mismatch))
			each(t, stores, func(_ int, store *worker.Store) error {
				return failsWith(finished(errand(store, folder)), status.Mismatch, "did nothing", "rank 1", "key 1")
			})
		}
		refused((*worker.Store).Save)
		if files, _ := os.ReadDir(folder); len(files) > 0 {
			t.Fatalf("a save that failed wrote %v", files)
		}
		each(t, stores, func(rank int, store *worker.Store) error {
			return cmp.Or(finished(store.Save(folder)), pushPull(store, 1, summed(of, rank+3)).wait())
		})
		refused((*worker.Store).Load)
		check(t, pulls(stores[0], 1, of, 3, 4))
	})
}

func TestAReadOfStateLeavesItsOutputAloneAfterAClose(t *testing.T) {
	j, of := startJob(t, layout{1, 0, "auto"}), floats(32*chunk)
	const attempts = 32
	out := zeros(of)
	planes := worker.Planes{Names: []string{"value"}, Tensors: list(out)}
	for attempt := range attempts {
		store := j.open()[0]
		check(t, initKey(store, 1, zeros(of)).wait())
		start := time.Now()
		check(t, finished(store.ReadState(keys(1)[0], planes)))
		took := time.Since(start)
		task, err := store.ReadState(keys(1)[0], planes)
		check(t, err)
		// The closes fall all through the read.
		time.Sleep(took * time.Duration(attempt) / attempts)
		check(t, closeStore(store))
		last := &tensor.View[float32](out.Data)[of.Elements()-1]
		*last = 7
		if !task.Wait(patience) || *last != 7 {
			t.Fatalf("the read outlived its store, and left %v in its output", *last)
		}
	}
}
