package worker_test

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/gateway"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/published"
	"github.com/gradwire/gradwire/kvstore/reads"
	"github.com/gradwire/gradwire/kvstore/versions"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// manifestSlack is more than the manifests of all the versions that a test's servers hold, with their deltas.
const manifestSlack = 8 << 10

func TestOneWorkerPublishesAlone(t *testing.T) {
	shapes := []layout{{1, 0, "auto"}, {2, 0, "auto@2"}, {3, 2, "tcp@2"}, {2, 3, "auto*2@2"}, {3, 0, "tcp*2"}}
	onLayouts(t, shapes, func(t *testing.T, j *job) {
		kind := func(*worker.Options) {}
		if j.workers == 3 {
			kind = asynchronous(-1)
		}
		stores := j.open(kind)
		first, last, from := stores[0], stores[len(stores)-1], j.connect()
		content := randomBlob(1, 5*versions.BlockBytes+17)
		check(t, publishesAs(last, content, 1))
		got := newestIs(t, from, 1, content, nil)
		if len(got.manifest) != 2 || got.manifest[0].Name != "a" || got.manifest[1].Offset != int64(len(content)/3) {
			t.Errorf("the manifest is %+v", got.manifest)
		}

		second, third := content.nudged(1), content.nudged(1).nudged(2)
		check(t, cmp.Or(publishesAs(first, second, 2), publishesAs(last, third, 3), publishesAs(first, third, 4)))
		for behind, held := range []blob{third, second, content} {
			// A changed byte takes 3 bytes of a delta.
			if moved := newestIs(t, from, 4, third, held).moved; moved > behind*(len(content)*3/200+64) {
				t.Errorf("a reader that is %d changes behind took %d bytes of %d", behind, moved, len(content))
			}
		}

		larger, smaller := slices.Concat(third, randomBlob(2, versions.BlockBytes)), randomBlob(3, 100)
		check(t, publishesAs(first, larger, 5))
		newestIs(t, from, 5, larger, third)
		check(t, publishesAs(first, smaller, 6))
		newestIs(t, from, 6, smaller, larger)
		var number int64
		check(t, finished(last.Publish(nil, &number)))
		if got := newestIs(t, from, 7, nil, smaller); len(got.manifest) != 0 || number != 7 {
			t.Errorf("an empty mapping became version %d, with %+v", number, got.manifest)
		}
		nodes := j.dedicated
		for _, store := range stores {
			nodes = append(slices.Clone(nodes), store.Node)
		}
		eventually(t, "the larger versions are freed", func() bool { return storedOn(nodes...) < manifestSlack })
	})
}

func TestVersionsCountUpAcrossPublishersThatTrain(t *testing.T) {
	const rounds = 6
	onLayouts(t, []layout{{3, 2, "auto"}, {3, 0, "auto*2"}}, func(t *testing.T, j *job) {
		stores, of := j.open(), floats(4*chunk)
		initEverywhere(t, stores, 0, of)
		numbers, contents := make([]int64, 2*rounds*len(stores)), make([]blob, 2*rounds*len(stores))
		each(t, stores, func(rank int, store *worker.Store) (err error) {
			for at := 2 * rounds * rank; err == nil && at < 2*rounds*(rank+1); at += 2 {
				contents[at], contents[at+1] = randomBlob(at, 2*versions.BlockBytes), randomBlob(at+1, versions.BlockBytes)
				one, oneErr := store.Publish(contents[at].arrays(), &numbers[at])
				other, otherErr := store.Publish(contents[at+1].arrays(), &numbers[at+1])
				err = cmp.Or(sumsOneRound(store, 0, of), finished(one, oneErr), finished(other, otherErr))
				if err == nil && numbers[at] > numbers[at+1] {
					err = fmt.Errorf("a later call made an earlier version")
				}
			}
			return err
		})
		for i, number := range slices.Sorted(slices.Values(numbers)) {
			if number != int64(i+1) {
				t.Fatalf("the versions got the numbers %v", numbers)
			}
		}
		last := int64(len(numbers))
		newestIs(t, j.connect(), last, contents[slices.Index(numbers, last)], nil)
	})
}

func TestABarrierAndACloseWaitForAPublish(t *testing.T) {
	onLayouts(t, []layout{{2, 1, "auto"}, {2, 2, "tcp*2"}}, func(t *testing.T, j *job) {
		stores, content := j.open(), randomBlob(1, 20*versions.BlockBytes)
		var number int64
		_, err := stores[0].Publish(content.arrays(), &number)
		check(t, cmp.Or(err, waitAll(began(stores[0].Barrier()), began(stores[1].Barrier()))))
		newestIs(t, j.connect(), 1, content, nil)
		task, err := stores[1].Publish(content[1:].arrays(), new(int64))
		check(t, cmp.Or(closeStore(stores[1]), finished(task, err)))
		newestIs(t, j.connect(), 2, content[1:], nil)
		_, err = stores[1].Publish(nil, new(int64))
		check(t, failsWith(err, status.Argument, "closed"))
	})
}

// freeze holds a node's first loop until thaw.
func freeze(frozen *node.Node) (thaw func()) {
	thawed, held := make(chan struct{}), make(chan struct{})
	go frozen.Loop.Do(func() {
		close(held)
		<-thawed
	})
	<-held
	return func() { close(thawed) }
}

// stuckPublish begins one that cannot end until thaw, since the second server is frozen.
func (j *job) stuckPublish(store *worker.Store, number *int64) (task *node.Task, thaw func()) {
	thaw = freeze(j.dedicated[1])
	before := statsOf(j.dedicated[0]).BytesReceived
	task, err := store.Publish(randomBlob(2, 24*versions.BlockBytes).arrays(), number)
	check(j.t, err)
	eventually(j.t, "blocks arrive", func() bool { return statsOf(j.dedicated[0]).BytesReceived > before+4*versions.BlockBytes })
	return task, thaw
}

func TestACancelledPublishMakesNoVersionAndLeavesTheStoreUsable(t *testing.T) {
	onLayouts(t, []layout{{1, 2, "tcp"}, {1, 2, "auto*2"}}, func(t *testing.T, j *job) {
		store, content := j.open()[0], randomBlob(1, 3*versions.BlockBytes)
		check(t, publishesAs(store, content, 1))
		var number int64
		running, thaw := j.stuckPublish(store, &number)
		queued, err := store.Publish(content.arrays(), &number)
		check(t, err)
		queued.Cancel()
		time.AfterFunc(300*time.Millisecond, thaw)
		running.Cancel()
		check(t, cmp.Or(failsWith(queued.Result(), status.Cancelled), failsWith(running.Result(), status.Cancelled, "made no version")))
		check(t, began(store.Barrier()).wait())
		if newestIs(t, j.connect(), 1, content, nil); number != 0 {
			t.Errorf("a cancelled publish wrote the number %d", number)
		}
		copies := max(1, store.Stats().Copies)
		eventually(t, "the draft is freed", func() bool { return storedOn(j.dedicated...) < copies*len(content)+manifestSlack })
		check(t, publishesAs(store, content[1:], 2))
	})
}

func TestCancellingAPublishDoesNotWaitForAFrozenServer(t *testing.T) {
	t.Parallel()
	j := startJob(t, layout{1, 2, "tcp"})
	store := j.open()[0]
	check(t, publishesAs(store, nil, 1))
	task, thaw := j.stuckPublish(store, new(int64))
	defer thaw()
	go task.Cancel()
	if finished(task, nil) == nil || !task.Wait(0) {
		t.Fatal("the publish succeeded, or hung")
	}
	if _, err := store.Publish(nil, new(int64)); err == nil || !strings.Contains(err.Error(), "did not answer") {
		t.Errorf("the next publish gave %v", err)
	}
}

func TestAVersionMayHaveOtherNamesThanTheLast(t *testing.T) {
	j := startJob(t, layout{1, 2, "auto*2"})
	store, from, content := j.open()[0], j.connect(), randomBlob(1, 3*versions.BlockBytes)
	renamed := func(of blob) []versions.Array {
		arrays := of.arrays()
		arrays[0].Name, arrays[1].Name = "b", "y" // which also turns their order round
		return arrays
	}
	held := make(blob, len(content))
	check(t, publishesAs(store, content, 1))
	_, err := from.Fetch(t.Context(), held.arrays(), 0, patience)
	check(t, err)
	next := content.nudged(1)
	check(t, finished(store.Publish(renamed(next), new(int64))))
	_, err = from.Fetch(t.Context(), held.arrays(), 1, patience)
	if check(t, failsWith(err, status.Mismatch, `"a"`, `"y"`)); !bytes.Equal(held, content) {
		t.Error("a fetch of other names wrote to the arrays")
	}
	if number, err := from.Fetch(t.Context(), renamed(held), 1, patience); err != nil || number != 2 || !bytes.Equal(held, next) {
		t.Errorf("a fetch of the new names gave version %d, or other bytes: %v", number, err)
	}
}

func TestAKilledPublisherLeavesNothingAndIsReplaced(t *testing.T) {
	onLayouts(t, []layout{{2, 2, "tcp*1"}, {2, 2, "auto*2"}}, func(t *testing.T, j *job) {
		stores, content := j.open(elastic), randomBlob(1, 3*versions.BlockBytes)
		check(t, publishesAs(stores[1], content, 1))
		copies := max(1, stores[0].Stats().Copies)
		eventually(t, "the backups have it", func() bool { return storedOn(j.dedicated...) > copies*len(content) })

		task, thaw := j.stuckPublish(stores[1], new(int64))
		go stores[1].Node.Done.Cancel()
		failure := finished(task, nil)
		thaw()
		if failure == nil {
			t.Fatalf("the publish outlived its worker")
		}
		stores[1].Node.Done.Wait(patience)

		replacement := j.reopen(1)
		eventually(t, "the draft is freed", func() bool { return storedOn(j.dedicated...) < copies*len(content)+manifestSlack })
		newestIs(t, j.connect(), 1, content, nil)
		check(t, publishesAs(replacement, content[5:], 2)) // before it has joined
		check(t, cmp.Or(finished(replacement.Join()), publishesAs(replacement, content, 3), publishesAs(stores[0], content[9:], 4)))
		newestIs(t, j.connect(), 4, content[9:], nil)
	})
}

func TestVersionsAndTheirDeltasOutliveTwoServers(t *testing.T) {
	j := startJob(t, layout{1, 3, "tcp*2"})
	store, from := j.open()[0], j.connect()
	history := []blob{randomBlob(1, 24*versions.BlockBytes)}
	publishNext := func() {
		history = append(history, history[len(history)-1].nudged(len(history)))
		check(t, publishesAs(store, history[len(history)-1], int64(len(history))))
	}
	checkDeltas := func() {
		changes := len(history) - 1
		if moved := newestIs(t, from, int64(len(history)), history[changes], history[0]).moved; moved > changes*len(history[0])/60 {
			t.Errorf("a reader that is %d changes behind took %d bytes of %d", changes, moved, len(history[0]))
		}
	}
	check(t, publishesAs(store, history[0], 1))
	publishNext()
	stopped := stopAfter(t, j.dedicated[0], 3*versions.BlockBytes)
	publishNext()
	publishNext() // while the lost copies are made again
	stopped()
	checkDeltas()
	awaitRefill(t, store, 1)
	eventually(t, "the copies are equal", func() bool { return copiesAreEqual(store.Group, j.dedicated[1:]...) })

	stopped = stopAfter(t, j.dedicated[2], 3*versions.BlockBytes)
	publishNext()
	stopped()
	checkDeltas()
	if kept := store.ReplayBytes(); kept != 0 {
		t.Errorf("the worker keeps %d bytes", kept)
	}
}

func TestAServerWithNoRoomRefusesOnlyThePublish(t *testing.T) {
	// A backup cannot refuse, so the replicated version has one whole block, of which the full server is the primary.
	for transport, blocks := range map[string]int{"tcp": 80, "tcp*2": 1} {
		j := startJob(t, layout{1, 2, transport})
		store, content, full := j.open()[0], randomBlob(1, 4*versions.BlockBytes), j.dedicated[0].Loop
		check(t, publishesAs(store, content, 1))
		var hoard []*buffer.Buffer
		usual := full.Pool.Source
		full.Do(func() {
			full.Pool.Source = func(bufferBytes, slabBytes int) (buffer.Mapping, error) {
				if bufferBytes < versions.BlockBytes {
					return buffer.Private(bufferBytes, slabBytes)
				}
				return nil, status.Errorf(status.Resource, "cannot map more")
			}
			for spare, err := full.Pool.Get(versions.BlockBytes); err == nil; spare, err = full.Pool.Get(versions.BlockBytes) {
				hoard = append(hoard, spare)
			}
		})
		next := randomBlob(2, blocks*versions.BlockBytes)
		check(t, failsWith(publishesAs(store, next, 2), status.Resource, "made no version", "server 0 has no room", "cannot map more"))
		newestIs(t, j.connect(), 1, content, nil)
		copies := max(1, store.Stats().Copies)
		eventually(t, "the draft is freed", func() bool { return storedOn(j.dedicated...) < copies*len(content)+manifestSlack })
		full.Do(func() {
			full.Pool.Source = usual
			for _, spare := range hoard {
				spare.Release()
			}
		})
		check(t, publishesAs(store, next, 2))
	}
}

func TestReadersPinABoundedNumberOfVersions(t *testing.T) {
	const size, readers = 2 * versions.BlockBytes, 50
	j := startJob(t, layout{1, 1, "auto"})
	store, from := j.open()[0], j.connect()
	check(t, probing(from, func(first *probe) error {
		var probes []*probe
		var found []reads.Found
		for i := range readers {
			check(t, publishesAs(store, randomBlob(i, size), int64(i+1)))
			p := &probe{first.attempt, map[string]*gateway.Client{}}
			newest, err := p.latest(0)
			check(t, err)
			_, err = p.plan(newest, reads.Held{})
			check(t, err)
			probes, found = append(probes, p), append(found, newest)
			if i == 0 {
				continue
			}
			// Reading keeps the pin, however long the test takes.
			if got, err := probes[0].copyOf(found[0], nil); err != nil || !bytes.Equal(got.content, randomBlob(0, size)) {
				t.Fatalf("the pinned version is not whole after %d more: %v", i, err)
			}
		}
		if stored, held := storedOn(j.dedicated...), (published.KeptVersions+published.MostPinned)*size; stored < held-size || stored > held+manifestSlack {
			t.Errorf("the server counts %d bytes, where its versions may take %d", stored, held)
		}
		if _, err := first.copyOf(found[published.MostPinned], nil); !errors.Is(err, errVersionGone) {
			t.Errorf("a version that found no room for its pin gives %v", err)
		}

		// A pin ends with an Unpin, with a Plan of another version, or with its connection.
		_, unpinErr := probes[0].call(0, func(reads.At) any { return reads.Unpin{} }, nil)
		_, planErr := probes[1].plan(found[readers-1], reads.Held{})
		check(t, cmp.Or(unpinErr, planErr))
		for _, p := range probes[2:] {
			for _, client := range p.clients {
				client.Close()
			}
		}
		eventually(t, "the pinned versions are freed", func() bool { return storedOn(j.dedicated...) < published.KeptVersions*size+manifestSlack })
		return nil
	}))
}

func TestLatestWaitsForAVersionAndWakesForIt(t *testing.T) {
	j := startJob(t, layout{1, 1, "auto"})
	store := j.open()[0]
	check(t, probing(j.connect(), func(p *probe) error {
		start := time.Now()
		found, err := p.latest(0)
		if waited := time.Since(start); err != nil || found.Number != 0 || waited < gateway.LongestWait {
			t.Errorf("with nothing published, it gave %+v after %v: %v", found, waited, err)
		}
		// One that slept through the version would give the one before. A stalled machine may end some waits first.
		for number := int64(1); number <= 5; number++ {
			done := make(chan error)
			time.AfterFunc(10*time.Millisecond, func() { done <- publishesAs(store, blob{1}, number) })
			found, err = p.latest(number - 1)
			check(t, cmp.Or(err, <-done))
			if found.Number == number {
				return nil
			}
		}
		t.Errorf("no wait ended with the new version")
		return nil
	}))
}

func TestRequestsThatDoNotFitAVersionAreRefused(t *testing.T) {
	j := startJob(t, layout{1, 1, "auto"})
	store := j.open()[0]
	_, err := store.Publish(slices.Repeat(blob{1}.arrays(), 2), new(int64))
	check(t, cmp.Or(failsWith(err, status.Argument, "two arrays"), publishesAs(store, randomBlob(1, versions.BlockBytes), 1)))
	check(t, probing(j.connect(), func(p *probe) error {
		found, err := p.latest(0)
		check(t, err)
		planned, err := p.plan(found, reads.Held{})
		check(t, err)
		tooMany := slices.Repeat([]reads.Wanted{{Digest: planned.Recipes[0].Pieces[0].Digest}}, gateway.MaxReplyBytes/versions.BlockBytes+1)
		for words, request := range map[string]func(reads.At) any{
			"does not hold": func(at reads.At) any { return reads.Plan{At: at, Version: found.ID, Blocks: []reads.Held{{Block: -1}}} },
			"4096 blocks":   func(at reads.At) any { return reads.Plan{At: at, Blocks: make([]reads.Held, reads.MostPlanned+1)} },
			"the limit":     func(at reads.At) any { return reads.Take{At: at, Version: found.ID, Pieces: tooMany} },
		} {
			_, err := p.call(0, request, nil)
			check(t, failsWith(err, status.CodeOf(err), words))
		}
		var taken reads.Taken
		data, err := p.call(0, func(at reads.At) any { return reads.Take{At: at, Version: found.ID, Pieces: tooMany[1:]} }, &taken)
		if err != nil || !bytes.Equal(data, bytes.Repeat(randomBlob(1, versions.BlockBytes), len(tooMany)-1)) {
			t.Errorf("the largest Take gave %d bytes: %v", len(data), err)
		}
		_, err = p.call(0, func(at reads.At) any { return reads.Take{At: at, Version: found.ID, Pieces: make([]reads.Wanted, 1)} }, &taken)
		if err != nil || !taken.Gone {
			t.Errorf("a piece that no version has gave %+v: %v", taken, err)
		}
		return nil
	}))
}

func TestCheckpointsAndOptimizersIgnoreVersions(t *testing.T) {
	j, of, content := startJob(t, layout{2, 2, "auto*2"}), floats(chunk), randomBlob(1, 2*versions.BlockBytes)
	stores := j.open()
	initEverywhere(t, stores, 0, of)
	savedBytes := func(folder string) (bytes int64) {
		paths, _ := filepath.Glob(filepath.Join(folder, "*.safetensors"))
		for _, path := range paths {
			info, err := os.Stat(path)
			check(t, err)
			bytes += info.Size()
		}
		return bytes
	}
	before := saveAll(t, stores)
	check(t, publishesAs(stores[0], content, 1))
	if with, without := savedBytes(saveAll(t, stores)), savedBytes(before); with != without || with == 0 {
		t.Errorf("a checkpoint has %d bytes with a version, and %d without", with, without)
	}
	loadAll(t, stores, before)
	adam, _ := optim.New("adam", nil)
	each(t, stores, func(_ int, store *worker.Store) error {
		return cmp.Or(store.SetOptimizer(adam, nil), began(store.Barrier()).wait())
	})
	newestIs(t, j.connect(), 1, content, nil)
	check(t, publishesAs(stores[1], content, 2))
}

func BenchmarkPublish(b *testing.B) {
	const size = 64 << 20
	content := randomBlob(1, size)
	for _, shape := range []layout{{1, 0, "auto"}, {1, 1, "auto"}, {1, 2, "auto*2"}} {
		for change, other := range map[string]blob{"some": content.nudged(0), "all": randomBlob(2, size)} {
			b.Run(fmt.Sprint(shape, "/", change), func(b *testing.B) {
				store, number := startJob(b, shape).open()[0], int64(0)
				b.SetBytes(size)
				for b.Loop() {
					number++
					check(b, publishesAs(store, []blob{content, other}[number%2], number))
				}
			})
		}
	}
}
