package worker_test

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/snapshot"
	"github.com/gradwire/gradwire/kvstore/storage/table"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// savedModel has rows that are admitted and expire, rows of a dense key, and a table that only grows.
var savedModel = []embedding{
	{key: keyNamed("churn"), options: table.Spec{Dim: 5, Initializer: table.Normal, Scale: 1, AdmitAfter: 2, MaxAge: 12}, class: "sparse_adam", span: 3000, batch: 150},
	{key: keyNamed("dense"), options: table.Spec{Dim: 100}, dense: true, class: "rowwise_adagrad", span: 4000, batch: 20},
	{key: keyNamed("grows"), options: table.Spec{Dim: 64}, class: "adagrad", span: 10_000, batch: 100},
}

func lookAll(t *testing.T, store *worker.Store) (seen []appearance) {
	for _, m := range savedModel {
		seen = append(seen, m.look(t, store))
	}
	return seen
}

// wantSaved loads a checkpoint into a new job, and returns its stores.
func wantSaved(t *testing.T, directory string, wants []appearance) []*worker.Store {
	t.Helper()
	stores := startJob(t, layout{2, 1, "tcp"}).open()
	loadAll(t, stores, directory)
	for i, m := range savedModel {
		m.wantLooks(t, stores[0], wants[i])
	}
	return stores
}

// inSmallReads has every part written in many reads, and runs act once after the first few.
func inSmallReads(t *testing.T, directBytes int, act func()) {
	usualRead, usualDirect := snapshot.ReadBytes, snapshot.DirectBytes
	t.Cleanup(func() {
		snapshot.ReadBytes, snapshot.DirectBytes, snapshot.BeforeLanding = usualRead, usualDirect, func() {}
	})
	landings := 0
	snapshot.ReadBytes, snapshot.DirectBytes, snapshot.BeforeLanding = 16<<10, directBytes, func() {
		if landings++; landings == 12 {
			act()
		}
	}
}

// beginSave returns once every member's snapshot is fixed, and the leader has stopped partway until resume.
func beginSave(t *testing.T, stores []*worker.Store, directory string, directBytes int) (written []*node.Task, resume func()) {
	stopped, resumed := make(chan struct{}), make(chan struct{})
	resume = sync.OnceFunc(func() { close(resumed) })
	t.Cleanup(resume)
	inSmallReads(t, directBytes, func() {
		close(stopped)
		<-resumed
	})
	written = make([]*node.Task, len(stores))
	each(t, stores, func(rank int, store *worker.Store) error {
		fixed, task, err := store.SaveAsync(directory, false)
		written[rank] = task
		return finished(fixed, err)
	})
	select {
	case <-stopped:
	case <-time.After(patience):
		t.Fatal("the save did not get far")
	}
	return written, resume
}

const always, never = 0, 1 << 30

func TestASaveHoldsItsSnapshotWhileTrainingGoesOn(t *testing.T) {
	for _, shape := range []layout{{2, 0, "auto@2"}, {2, 3, "tcp"}} {
		for _, directBytes := range []int{always, never} {
			t.Run(fmt.Sprint(shape, directBytes), func(t *testing.T) {
				stores, directory := startJob(t, shape).open(), t.TempDir()
				trainAll(t, stores, savedModel, 0, 8)
				wants := lookAll(t, stores[0])
				written, resume := beginSave(t, stores, directory, directBytes)
				trainAll(t, stores, savedModel, 8, 16)
				later := lookAll(t, stores[0])
				if written[0].Wait(0) || written[1].Wait(0) {
					t.Error("the save has ended before it was written")
				}
				// A close waits for the save.
				closing := []pending{began(stores[0].Close(), nil), began(stores[1].Close(), nil)}
				resume()
				check(t, cmp.Or(waitAll(closing...), finished(written[0], nil), finished(written[1], nil)))
				resumed := wantSaved(t, directory, wants)
				trainAll(t, resumed, savedModel, 8, 16)
				for i, m := range savedModel {
					m.wantLooks(t, resumed[1], later[i])
				}
			})
		}
	}
}

func TestServersWriteWhatTheyCanReachAndStreamTheRest(t *testing.T) {
	stores := startJob(t, layout{1, 2, "tcp"}).open()
	const bytes = 8 << 20
	weights := summed(floats(bytes/4), 1)
	check(t, initKey(stores[0], 0, weights).wait())
	received := func(directory string) uint64 {
		before := stores[0].Stats().BytesReceived
		check(t, finished(stores[0].Save(directory)))
		return stores[0].Stats().BytesReceived - before
	}
	if got := received(t.TempDir()); got > bytes/50 {
		t.Errorf("%d bytes came through the worker", got)
	}
	// From now on the path that the servers are given leads them nowhere, as on a host that lacks the folder.
	actual, link := t.TempDir(), filepath.Join(t.TempDir(), "link")
	check(t, os.Symlink(actual, link))
	inSmallReads(t, always, func() {})
	landings := 0
	snapshot.BeforeLanding = func() {
		if landings++; landings == 1 {
			check(t, os.Remove(link))
		} else if landings == 20 {
			check(t, os.Symlink(actual, link))
		}
	}
	if got := received(link); got < bytes/2 {
		t.Errorf("only %d bytes came through the worker", got)
	}
	if string(savedTensor(t, actual, "0")) != string(weights.Data) {
		t.Error("the weights differ")
	}
}

func saveIncrementally(t *testing.T, stores []*worker.Store, directory string) (deltas int) {
	t.Helper()
	each(t, stores, func(_ int, store *worker.Store) error { return finished(store.SaveIncremental(directory)) })
	return opened(t, directory).Summary().Deltas
}

func TestAChainOfDeltasResumesAsAWholeSaveDoes(t *testing.T) {
	stores, directory := startJob(t, layout{2, 3, "auto@2"}).open(), t.TempDir()
	trainAll(t, stores, savedModel, 0, 14)
	longest, compactions := 0, 0
	for step := 14; compactions < 2; step++ {
		trainAll(t, stores, savedModel, step, step+1)
		var gone []int64
		for number := range 100 {
			gone = append(gone, savedModel[2].id(100*step+number))
		}
		check(t, finished(stores[1].DeleteRows(savedModel[2].key, idList(gone)[0])))
		if step%3 == 0 {
			saveAll(t, stores) // A save to another folder does not break the chain.
		}
		deltas := saveIncrementally(t, stores, directory)
		if longest = max(longest, deltas); deltas == 0 {
			compactions++
		}
		if deltas == 4 {
			resumed := wantSaved(t, directory, lookAll(t, stores[0]))
			// Rows that no delta has must expire when they would have.
			trainAll(t, resumed, savedModel, step+1, step+2)
			if lookAll(t, resumed[0])[0].info.Evicted == 0 {
				t.Error("no row has expired")
			}
			trainAll(t, stores, savedModel, step+1, step+2)
			for i, want := range lookAll(t, stores[0]) {
				savedModel[i].wantLooks(t, resumed[0], want)
			}
		}
	}
	if longest < 4 {
		t.Errorf("the longest chain had %d deltas", longest)
	}
	wantSaved(t, directory, lookAll(t, stores[0]))
}

func TestADeltaBuildsOnlyOnWhatTheStoreHasSaved(t *testing.T) {
	first, second := startJob(t, layout{2, 1, "auto"}).open(), startJob(t, layout{2, 0, "auto"}).open()
	trainAll(t, first, savedModel, 0, 3)
	trainAll(t, second, savedModel, 0, 5)
	directory, other := saveAll(t, first), saveAll(t, second)
	if saveIncrementally(t, second, directory) != 0 || saveIncrementally(t, first, directory) != 0 || saveIncrementally(t, first, directory) != 1 {
		t.Error("a delta was built on another store's save, or none on its own")
	}
	loadAll(t, first, other)
	saveIncrementally(t, first, directory)
	wantSaved(t, directory, lookAll(t, second[0]))
}

func TestABackupFinishesTheSaveOfALostServer(t *testing.T) {
	for _, directBytes := range []int{always, never} {
		j, directory := startJob(t, layout{2, 2, "tcp"}), t.TempDir()
		stores := j.open(elastic)
		trainAll(t, stores, savedModel, 0, 6)
		wants := lookAll(t, stores[0])
		written, resume := beginSave(t, stores, directory, directBytes)
		trainAll(t, stores, savedModel, 6, 8)
		j.dedicated[1].Stop(errors.New("switched off"))
		trainAll(t, stores, savedModel, 8, 10)
		resume()
		check(t, cmp.Or(finished(written[0], nil), finished(written[1], nil)))
		wantSaved(t, directory, wants)
		if saveIncrementally(t, stores, directory) != 1 {
			t.Error("the backup did not know what had changed")
		}
		wantSaved(t, directory, lookAll(t, stores[0]))
	}
}

func TestASaveThatIsAbandonedLeavesTheEarlierCheckpoint(t *testing.T) {
	for _, departs := range []bool{false, true} {
		stores := startJob(t, layout{2, 2, "auto"}).open(elastic)
		trainAll(t, stores, savedModel, 0, 6)
		directory, wants := saveAll(t, stores), lookAll(t, stores[0])
		trainAll(t, stores, savedModel, 6, 7)
		written, resume := beginSave(t, stores, directory, always)
		if departs {
			stores[0].Abort("switched off")
			check(t, failsWith(finished(written[1], nil), status.Resource, "rank 0 has departed", "save again"))
			stores = stores[1:]
		} else {
			written[0].Cancel()
		}
		resume()
		if !departs {
			check(t, failsWith(finished(written[1], nil), status.Cancelled))
		}
		wantSaved(t, directory, wants)
		trainAll(t, stores, savedModel, 7, 8)
		saveIncrementally(t, stores, directory)
		wantSaved(t, directory, lookAll(t, stores[0]))
	}
}

func TestTheLeadersCallDecidesWhetherTrainingWaits(t *testing.T) {
	stores := startJob(t, layout{2, 1, "auto"}).open()
	trainAll(t, stores, savedModel, 0, 2)
	for brief := range stores {
		directory := t.TempDir()
		each(t, stores, func(rank int, store *worker.Store) error {
			if rank != brief {
				return finished(store.Save(directory))
			}
			_, written, err := store.SaveAsync(directory, false)
			return finished(written, err)
		})
		wantSaved(t, directory, lookAll(t, stores[0]))
	}
}

func TestProgressKeepsASaveAlive(t *testing.T) {
	const timeout = 2 * time.Second
	stores := startJob(t, layout{2, 1, "auto"}).open()
	initEverywhere(t, stores, 0, floats(1<<20))
	for _, store := range stores {
		store.SetTimeout(timeout)
	}
	inSmallReads(t, always, func() {})
	// The key has 16 chunks, and each is a read.
	snapshot.BeforeLanding = func() { time.Sleep(timeout / 10) }
	begun := time.Now()
	saveAll(t, stores)
	if took := time.Since(begun); took < timeout*3/2 {
		t.Errorf("the save took only %v", took)
	}
}
