package worker_test

import (
	"bytes"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/storage/table"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// These targets give a real job's handlers any frames at all. The job may fail, but it must not panic or hang.

var fuzzedSpec = spec(tensor.Float32, 4, 4)

// scripted encodes one frame of a script. The payload is a length and a byte, so that mutations go to the fields.
func scripted(kind, key int, meta wire.Fields, payloadBytes int) wire.Fields {
	// The first keys are in the partitions of the same numbers.
	return wire.Fields(nil).Int(kind).Int(0).Int(key).Int(key).Int(0).Int(0).Int(0).Int(0).Bytes(meta).Int(payloadBytes).Int(0)
}

func readScript(script []byte, service wire.Service, group uint64) (frames []wire.Frame) {
	for reader := wire.Read(script); len(frames) < 8; {
		number := func() int { return reader.Int(math.MaxInt) }
		frame := wire.Frame{Header: wire.Header{
			Service: service, Group: group, Epoch: 1, Kind: uint8(number()), Flags: uint16(number()), Key: uint32(number()), Partition: uint32(number()),
			Chunk: uint32(number()), Turn: uint64(number()), Step: uint32(number()), Ticket: uint64(number()),
		}, Meta: reader.Bytes()}
		length := reader.Int(wire.MaxPayloadBytes)
		frame.Payload = bytes.Repeat([]byte{byte(number())}, length)
		if reader.Err() != nil || len(frame.Meta) > wire.MaxMetaBytes {
			break
		}
		frames = append(frames, frame)
	}
	return frames
}

// bench keeps one job for as many scripts as it survives, since starting it costs far more than a script does.
type bench struct {
	testing.TB
	job      *job
	cleanups []func()
}

func (b *bench) Cleanup(cleanup func()) { b.cleanups = append(b.cleanups, cleanup) }

func (b *bench) nodes(stores []*worker.Store) []*node.Node {
	return []*node.Node{stores[0].Node, stores[1].Node, b.job.dedicated[0]}
}

// openBusyStores makes a dense key and a table, and leaves rank 0 waiting for rank 1 on each and in an all-reduce.
func (b *bench) openBusyStores() []*worker.Store {
	if b.job == nil {
		b.job = startJob(b, layout{2, 1, "auto"})
	}
	stores := b.job.open()
	initEverywhere(b, stores, 0, fuzzedSpec)
	each(b, stores, func(_ int, store *worker.Store) error {
		return began(store.InitTable(keys(1)[0], table.Spec{Dim: 4})).wait()
	})
	ids, rows := list(zeros(spec(tensor.Int64, 4))), list(zeros(fuzzedSpec))
	check(b, pushPull(stores[0], 0, zeros(fuzzedSpec)).refusal)
	check(b, began(stores[0].PushRows(keys(1), ids, rows, 0)).wait())
	check(b, began(stores[0].PullRows(keys(1), ids, rows, 0)).refusal)
	check(b, allReduce(stores[0], "", zeros(fuzzedSpec)).refusal)
	return stores
}

// settle makes a round trip on each of a node's links, and reports whether all are whole.
func (b *bench) settle(node *node.Node) (whole bool) {
	passed := make(chan bool, 1)
	node.Loop.Do(func() {
		peers := node.Loop.Contacted()
		loop.Fence(peers, func() {
			passed <- !slices.ContainsFunc(peers, func(peer *loop.Peer) bool { return peer.WindowBytes() == 0 })
		})
	})
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); {
		select {
		case whole = <-passed:
			return whole && !node.Done.Wait(0)
		case <-time.After(10 * time.Millisecond):
			if node.Done.Wait(0) {
				b.requireNoPanic(node.Done.Result())
				return false
			}
		}
	}
	b.Fatal("a node hung")
	return false
}

func (b *bench) requireNoPanic(failure error) {
	if failure != nil && strings.Contains(failure.Error(), "please report it") {
		b.Fatal(failure)
	}
}

func (b *bench) discard() {
	for _, cleanup := range slices.Backward(b.cleanups) {
		cleanup()
	}
	b.job, b.cleanups = nil, nil
}

// run hands a script's frames to one node as if from another. As on a link, the first that is refused is the last.
func (b *bench) run(script []byte, service wire.Service, from, to int) {
	stores := b.openBusyStores()
	nodes := b.nodes(stores)
	b.settle(nodes[0])
	receiver := nodes[to].Loop
	receiver.Do(func() {
		for _, frame := range readScript(script, service, stores[0].Group) {
			if receiver.Dispatch(receiver.Peer(from), &frame) != nil {
				return
			}
		}
	})
	whole := b.settle(nodes[to])
	for _, store := range stores {
		store.Abort("the script has ended")
		b.requireNoPanic(closeStore(store))
	}
	for _, node := range nodes {
		whole = b.settle(node) && whole
	}
	if !whole {
		b.discard()
	}
}

func fuzzHandler(f *testing.F, service wire.Service, from, to, kinds int, metas []wire.Fields) {
	for kind := range kinds {
		meta := metas[kind%len(metas)]
		f.Add([]byte(append(scripted(kind, kind%2, meta, 0), scripted(kind, 1-kind%2, meta, fuzzedSpec.Bytes())...)))
	}
	var b bench
	f.Cleanup(func() {
		b.TB = f
		b.discard()
	})
	f.Fuzz(func(t *testing.T, script []byte) {
		b.TB = t
		b.run(script, service, from, to)
	})
}

// Fields of zeros are a valid message of nearly every kind.
var zeroFields = []wire.Fields{make(wire.Fields, 16)}

const storeKinds = 56

func FuzzServerFrames(f *testing.F) {
	fuzzHandler(f, wire.ServiceKeyServer, 1, 2, storeKinds, zeroFields)
}
func FuzzWorkerFrames(f *testing.F) {
	fuzzHandler(f, wire.ServiceKeyWorker, 2, 0, storeKinds, zeroFields)
}

func FuzzCollectiveFrames(f *testing.F) {
	metas := []wire.Fields{wire.Fields(nil).Text("").Int(1).Int(0).Int(0).Spec(fuzzedSpec), wire.Fields(nil).Text("").Spec(fuzzedSpec)}
	fuzzHandler(f, wire.ServiceCollective, 1, 0, 10, metas)
}
