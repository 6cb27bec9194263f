package worker_test

import (
	"bytes"
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/storage/table"
	"github.com/gradwire/gradwire/kvstore/worker"
)

func statsOf(of *node.Node) (stats node.Stats) {
	of.Loop.Do(func() { stats = of.Stats() })
	return stats
}

// stopAfter stops a server once it has moved so many more bytes. The test calls the result before it ends.
func stopAfter(t *testing.T, server *node.Node, bytes int) (await func()) {
	moved := func() int {
		stats := statsOf(server)
		return int(stats.BytesSent + stats.BytesReceived)
	}
	before, stopped := moved(), make(chan bool, 1)
	go func() {
		for deadline := server.Now().Add(patience); moved() < before+bytes; server.Done.Wait(patience / 100_000) {
			if server.Now().After(deadline) {
				stopped <- false
				return
			}
		}
		server.Done.Cancel()
		stopped <- true
	}()
	return func() {
		t.Helper()
		if !<-stopped {
			t.Fatalf("the server never moved %d bytes", bytes)
		}
	}
}

// awaitRefill waits until so many servers have been lost, and every partition has two copies again.
func awaitRefill(t *testing.T, store *worker.Store, failovers int) {
	t.Helper()
	eventually(t, "the lost copies are made again", func() bool {
		stats := store.Stats()
		return stats.Failovers == failovers && stats.Copies == 2
	})
}

// trainNoisily has a key under Adam and one with a codec's residuals. Any update that is lost, repeated or summed in
// another order changes the bits of what it returns.
func trainNoisily(store *worker.Store, first, end int) (values []tensor.Tensor, err error) {
	values = list(zeros(floats(3*chunk+5)), zeros(floats(2*chunk)))
	if first == 0 {
		adam, _ := optim.New("adam", nil)
		err = cmp.Or(began(store.Init(keys(0, 1), values)).wait(), store.SetOptimizer(adam, keys(0)),
			setCodec(store, parameters{"type": "int8"}, keys(1)...))
	}
	for step := first; err == nil && step < end; step++ {
		random := rand.New(rand.NewPCG(uint64(step), uint64(store.Rank)))
		for _, value := range values {
			for i, elements := 0, tensor.View[float32](value.Data); i < len(elements); i += 7 {
				elements[i] += random.Float32()
			}
		}
		err = cmp.Or(began(store.PushPull(keys(0, 1), values, values, 0)).wait(), began(store.SendBarrier()).wait())
	}
	return values, err
}

func TestTrainingOutlivesTwoServersBitForBit(t *testing.T) {
	const steps = 4
	var want []tensor.Tensor
	each(t, startJob(t, layout{3, 1, "auto"}).open(deterministic), func(rank int, store *worker.Store) error {
		_, err := trainNoisily(store, 0, steps)
		values, laterErr := trainNoisily(store, steps, 2*steps)
		if rank == 0 {
			want = values
		}
		return cmp.Or(err, laterErr)
	})
	for transport, isElastic := range map[string]int{"tcp*2": 0, "auto*2@2": 1} {
		t.Run(transport, func(t *testing.T) {
			j := startJob(t, layout{3, 3, transport})
			stores := j.open(deterministic, func(options *worker.Options) { options.Elastic = isElastic })
			stopped := stopAfter(t, j.dedicated[0], 20*4*chunk)
			each(t, stores, func(_ int, store *worker.Store) error {
				_, err := trainNoisily(store, 0, steps)
				return err
			})
			stopped()
			awaitRefill(t, stores[0], 1)
			stopped = stopAfter(t, j.dedicated[2], 12*4*chunk)
			each(t, stores, func(_ int, store *worker.Store) error {
				values, err := trainNoisily(store, steps, 2*steps)
				if err == nil && (!bytes.Equal(values[0].Data, want[0].Data) || !bytes.Equal(values[1].Data, want[1].Data)) {
					err = fmt.Errorf("the values differ from those of a run on one undisturbed server")
				}
				return err
			})
			stopped()
		})
	}
}

func TestAsynchronousPushesCountOnceThroughAFailover(t *testing.T) {
	const pushes = 12
	j, of := startJob(t, layout{2, 2, "tcp*2"}), floats(4*chunk)
	stores := j.open(asynchronous(-1))
	each(t, stores, func(_ int, store *worker.Store) error { return initKey(store, 0, zeros(of)).wait() })
	stopped := stopAfter(t, j.dedicated[1], pushes*of.Bytes()/2)
	each(t, stores, func(_ int, store *worker.Store) error {
		var calls []pending
		for range pushes {
			calls = append(calls, push(store, 0, filled(of, 1)))
		}
		return waitAll(calls...)
	})
	stopped()
	out := zeros(of)
	check(t, pull(stores[0], 0, out).wait())
	if !bytes.Equal(out.Data, filled(of, 2*pushes).Data) {
		t.Errorf("the key does not hold each push once; it begins %v", tensor.View[float32](out.Data)[0])
	}
	if kept := stores[0].ReplayBytes() + stores[1].ReplayBytes(); kept != 0 {
		t.Errorf("the workers keep %d bytes that are committed", kept)
	}
}

func TestASaveAndALoadEachOutliveAServer(t *testing.T) {
	rows := embedding{key: keyNamed("table"), options: table.Spec{Dim: 256, Initializer: table.Uniform, Scale: 1}, class: "adagrad", span: 4000, batch: 2000}
	j, of := startJob(t, layout{2, 3, "tcp*2"}), floats(24*chunk)
	stores := j.open()
	initEverywhere(t, stores, 0, of)
	trainAll(t, stores, []embedding{rows}, 0, 2)
	want, undisturbed := rows.look(t, stores[0]), saveAll(t, stores)

	// A server that writes its own part sends too little to be stopped by.
	inSmallReads(t, never, func() {})
	stopped := stopAfter(t, j.dedicated[1], of.Bytes()/8)
	folder := saveAll(t, stores)
	stopped()
	paths, _ := filepath.Glob(filepath.Join(undisturbed, "*.safetensors"))
	again, _ := filepath.Glob(filepath.Join(folder, "*.safetensors"))
	for i := range max(len(paths), 1) {
		first, firstErr := os.ReadFile(paths[i])
		second, secondErr := os.ReadFile(again[i])
		if err := cmp.Or(firstErr, secondErr); err != nil || !bytes.Equal(first, second) {
			t.Errorf("%s differs from an undisturbed save's: %v", filepath.Base(again[i]), err)
		}
	}

	each(t, stores, func(_ int, store *worker.Store) error {
		return cmp.Or(sumsOneRound(store, 0, of), rows.train(store, 2, 3))
	})
	check(t, push(stores[1], 0, summed(of, 5)).wait()) // The load must discard this round.
	awaitRefill(t, stores[0], 1)
	stopped = stopAfter(t, j.dedicated[0], of.Bytes()/2)
	loadAll(t, stores, folder)
	stopped()
	rows.wantLooks(t, stores[1], want)
	each(t, stores, func(_ int, store *worker.Store) error {
		return cmp.Or(pulls(store, 0, of, 1), sumsOneRound(store, 0, of))
	})
}

func TestAWorkerThatHasClosedStillCountsAfterAFailover(t *testing.T) {
	for _, isElastic := range []int{0, 1} {
		j, of := startJob(t, layout{2, 2, "auto*2"}), floats(4*chunk)
		stores := j.open(func(options *worker.Options) { options.Elastic = isElastic })
		initEverywhere(t, stores, 0, of)
		initEverywhere(t, stores, 1, of)
		check(t, cmp.Or(push(stores[1], 0, summed(of, 3)).wait(), began(stores[1].SendBarrier()).wait(), closeStore(stores[1])))
		j.dedicated[1].Done.Cancel()
		check(t, waitAll(push(stores[0], 0, summed(of, 4)), push(stores[0], 1, summed(of, 5))))
		// It pushed one key, and its last step skipped the other.
		check(t, cmp.Or(pulls(stores[0], 0, of, 3, 4), pulls(stores[0], 1, of, 5)))
	}
}

func TestAFailedRoundIsReportedOnceThroughAFailover(t *testing.T) {
	j, of := startJob(t, layout{2, 2, "auto*2"}), floats(4*chunk)
	stores := j.open()
	initEverywhere(t, stores, 0, of)
	each(t, stores, func(rank int, store *worker.Store) error {
		return failsWith(pushPull(store, 0, zeros(floats(4*chunk+rank))).wait(), status.Mismatch, "workers disagree")
	})
	j.dedicated[0].Done.Cancel()
	each(t, stores, func(_ int, store *worker.Store) error {
		return cmp.Or(sumsOneRound(store, 0, of), began(store.Barrier()).wait())
	})
}

func TestAWorkerKeepsABoundedNumberOfPushes(t *testing.T) {
	j, of := startJob(t, layout{2, 2, "auto*2"}), floats(4*chunk)
	stores := j.open()
	initEverywhere(t, stores, 0, of)
	var calls [2][]pending
	for range 3 * worker.KeptPushes {
		calls[0] = append(calls[0], push(stores[0], 0, summed(of, 1)))
	}
	check(t, calls[0][0].wait())
	if kept := stores[0].ReplayBytes(); !calls[0][worker.KeptPushes].waits() || kept < of.Bytes() || kept > worker.KeptPushes*of.Bytes() {
		t.Errorf("a worker that is far ahead keeps %d bytes of a key of %d", kept, of.Bytes())
	}
	for range calls[0] {
		calls[1] = append(calls[1], push(stores[1], 0, summed(of, 2)))
	}
	check(t, cmp.Or(waitAll(calls[0]...), waitAll(calls[1]...)))
	eventually(t, "the copies are freed", func() bool { return stores[0].ReplayBytes()+stores[1].ReplayBytes() == 0 })
}

func TestForgottenAllReducesAreFreedThroughAFailover(t *testing.T) {
	const room = 4
	worker.SetHiddenKeyRoom(t, room)
	j, of := startJob(t, layout{2, 2, "auto"}), floats(10_000)
	stores := j.open(elastic)
	stopped := stopAfter(t, j.dedicated[0], 20*room*of.Bytes())
	each(t, stores, func(rank int, store *worker.Store) (err error) {
		for call := 0; err == nil && call < 20*room; call++ {
			value := summed(of, call+rank)
			err = cmp.Or(allReduce(store, fmt.Sprint(call), value).wait(), holds(value, call, call+1))
		}
		return err
	})
	stopped()
	eventually(t, "the last server has freed the forgotten keys", func() bool { return storedBytes(j.dedicated[1]) == room*of.Bytes() })
}

// The answer of a committed round may be whole before the servers have given credit for the push that was sent again.
func TestAnAllReduceMayBeForgottenAsSoonAsAFailoverHasEndedIt(t *testing.T) {
	worker.SetHiddenKeyRoom(t, 0)
	worker.SetServerShare(t, 1<<20)
	j, of := startJob(t, layout{2, 3, "tcp"}), floats(48*chunk)
	stores := j.open(elastic)
	// By then it has moved its third of two pushes, of the records to and from it, and of a quarter of the answers.
	stopped := stopAfter(t, j.dedicated[1], of.Bytes()*3/2)
	each(t, stores, func(_ int, store *worker.Store) (err error) {
		for call := 0; err == nil && call < 2; call++ {
			err = allReduce(store, fmt.Sprint(call), zeros(of)).wait()
			for deadline := time.Now().Add(patience); err == nil && !store.TrimHiddenKeys(); runtime.Gosched() {
				if time.Now().After(deadline) {
					err = fmt.Errorf("the key is never forgotten")
				}
			}
		}
		return err
	})
	stopped()
	awaitRefill(t, stores[0], 1)
}

func TestRanksThatAreVacantAddNoWorkToAFailover(t *testing.T) {
	const tables, vacant = 16, 60
	framesOf := func(transport string) (frames int) {
		j := startJob(t, layout{2, 3, transport})
		stores := j.open(elastic)
		each(t, stores, func(_ int, store *worker.Store) (err error) {
			for key := 0; err == nil && key < tables; key++ {
				err = began(store.InitTable(keys(key)[0], table.Spec{Dim: 1})).wait()
			}
			return err
		})
		sent := func() int {
			return int(statsOf(j.dedicated[0]).BytesSent+statsOf(j.dedicated[2]).BytesSent) / wire.HeaderBytes
		}
		before := sent()
		j.dedicated[1].Done.Cancel()
		awaitRefill(t, stores[0], 1)
		each(t, stores, func(_ int, store *worker.Store) error { return began(store.Barrier()).wait() })
		return sent() - before
	}
	if full, roomy := framesOf("tcp"), framesOf(fmt.Sprint("tcp/", 2+vacant)); roomy-full >= tables*vacant {
		t.Errorf("a failover takes about %d frames, and %d with %d vacant ranks", full, roomy, vacant)
	}
}
