package kvstore_test

import (
	"bytes"
	"math"
	"strings"
	"testing"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/engine"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/table"
)

// These targets give a real job's handlers any frames at all. The job may fail, but it must not panic or hang.

var fuzzedSpec = spec(tensor.Float32, 4, 4)

// scripted encodes one frame of a script. The payload is a length and a byte, so that mutations go to the fields.
func scripted(kind, key int, meta wire.Fields, payloadBytes int) wire.Fields {
	return wire.Fields(nil).Int(kind).Int(0).Int(key).Int(0).Int(0).Int(0).Int(0).Bytes(meta).Int(payloadBytes).Int(0)
}

func readScript(script []byte, service wire.Service, group uint64) (frames []wire.Frame) {
	for reader := wire.Read(script); len(frames) < 8; {
		number := func() int { return reader.Int(math.MaxInt) }
		frame := wire.Frame{Header: wire.Header{
			Service: service, Group: group, Kind: uint8(number()), Flags: uint16(number()), Key: uint32(number()),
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

// busyJob has a dense key and a table, and rank 0 waits for rank 1 in a call on each.
func busyJob(t *testing.T) (*job, []*kvstore.Store) {
	j := startJob(t, layout{2, 1, "auto"})
	stores := j.open()
	initEverywhere(t, stores, 0, fuzzedSpec)
	each(t, stores, func(_ int, store *kvstore.Store) error {
		return began(store.InitTable(keys(1)[0], table.Spec{Dim: 4})).wait()
	})
	ids, rows := list(zeros(spec(tensor.Int64, 4))), list(zeros(fuzzedSpec))
	check(t, pushPull(stores[0], 0, zeros(fuzzedSpec)).refusal)
	check(t, began(stores[0].PushRows(keys(1), ids, rows, 0)).wait())
	check(t, began(stores[0].PullRows(keys(1), ids, rows, 0)).refusal)
	return j, stores
}

// deliver returns once the receiver has handled the frames, or the link has broken.
func deliver(t *testing.T, from *core.Node, to int, frames []wire.Frame) {
	handled := false
	from.Engine.Do(func() {
		peer := from.Engine.Peer(to)
		for i := range frames {
			peer.Post(&frames[i])
		}
		engine.Fence([]*engine.Peer{peer}, func() { handled = true })
	})
	eventually(t, "the frames were handled", func() (done bool) {
		from.Engine.Do(func() { done = handled })
		return done || from.Done.Wait(0)
	})
}

func fuzzHandler(f *testing.F, service wire.Service, kinds int, metas []wire.Fields, route func(*job, []*kvstore.Store) (*core.Node, int)) {
	for kind := range kinds {
		meta := metas[kind%len(metas)]
		f.Add([]byte(append(scripted(kind, kind%2, meta, 0), scripted(kind, 1-kind%2, meta, fuzzedSpec.Bytes())...)))
	}
	f.Fuzz(func(t *testing.T, script []byte) {
		j, stores := busyJob(t)
		from, to := route(j, stores)
		deliver(t, from, to, readScript(script, service, stores[0].Group))
		var failures []error
		for _, store := range stores {
			store.Node.Engine.Do(func() { failures = append(failures, store.Usable()) })
			store.Abort("the script has ended")
		}
		j.stop()
		for _, failure := range append(failures, j.dedicated[0].Done.Result()) {
			if failure != nil && strings.Contains(failure.Error(), "please report it") {
				t.Fatal(failure)
			}
		}
	})
}

func FuzzServerFrames(f *testing.F) {
	layout := protocol.Layout{Name: "2", ID: 2, Spec: fuzzedSpec, Parts: protocol.PlaceTable(1)}
	metas := make([]wire.Fields, protocol.Forget+1)
	metas[protocol.Greet] = protocol.Greeting{Members: []int{0, 1}, Servers: []int{2}}.Append(nil)
	metas[protocol.Declare] = protocol.AppendForm(wire.Fields(nil).Text("2"), fuzzedSpec, nil)
	metas[protocol.Create] = layout.Append(nil)
	metas[protocol.Commit] = wire.Fields(nil).Text("2")
	metas[protocol.Forfeit] = wire.Fields(nil).Failure(status.Errorf(status.Mismatch, "no"))
	metas[protocol.Export] = wire.Fields(nil).Int(fuzzedSpec.Bytes()).Text("adam")
	metas[protocol.Reset] = protocol.State{Class: "adam", Steps: 1}.Append(nil)
	fuzzHandler(f, wire.ServiceKeyServer, len(metas)+2, metas, func(j *job, stores []*kvstore.Store) (*core.Node, int) {
		return stores[1].Node, j.dedicated[0].ID
	})
}

func FuzzWorkerFrames(f *testing.F) {
	layout := protocol.Layout{Name: "0", Spec: fuzzedSpec, Parts: protocol.PlaceTable(1)}
	failure := wire.Fields(nil).Failure(status.Errorf(status.Mismatch, "no"))
	metas := []wire.Fields{layout.Append(nil), nil, nil, failure, failure, wire.Fields(nil).Ints([]int{1}), failure, failure}
	fuzzHandler(f, wire.ServiceKeyWorker, len(metas)+1, metas, func(j *job, _ []*kvstore.Store) (*core.Node, int) {
		return j.dedicated[0], 0
	})
}

func FuzzCollectiveFrames(f *testing.F) {
	metas := []wire.Fields{wire.Fields(nil).Text("").Int(1).Int(0).Int(0).Spec(fuzzedSpec), wire.Fields(nil).Text("").Spec(fuzzedSpec)}
	fuzzHandler(f, wire.ServiceCollective, 10, metas, func(j *job, stores []*kvstore.Store) (*core.Node, int) {
		check(j.t, startAllReduce(stores[0], "").refusal)
		return stores[1].Node, 0
	})
}
