package serve

import (
	"time"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/gateway"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/scheduler/control"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/reads"
	"github.com/gradwire/gradwire/kvstore/relay/tracker"
)

// group is that of the one store, which every customer ID finds.
const group = 1

var errReplaced = &gateway.NotHere{Reason: "a newer save has replaced the one that was being read"}

func (f *folder) answerAt(g *gateway.Gateway) {
	gateway.Handle(g, f.locate)
	gateway.Handle(g, f.listKeys)
	gateway.Handle(g, f.lookup)
	gateway.Handle(g, f.readRows)
	gateway.Handle(g, f.watch)
	gateway.Handle(g, f.readChunks)
	gateway.Handle(g, f.findLatest)
	gateway.Handle(g, f.plan)
	gateway.Handle(g, f.take)
	tracker.Install(g)
	gateway.Handle(g, func(*gateway.Session, *reads.Unpin, []byte) (gateway.Reply, error) { return gateway.Reply{}, nil })
}

func (s *save) isAt(at reads.At) bool { return at.Epoch == protocol.EpochOnWire(uint32(s.number)) }

// currentAt refuses an earlier save, so that every new call reads the newest.
func (f *folder) currentAt(session *gateway.Session, at reads.At) (*save, error) {
	if current, _, _ := f.latest(session); current.isAt(at) {
		return current, nil
	}
	return nil, errReplaced
}

// explain has the reader wait if a newer save is why a read failed. On NFS, another host's save removes files that are open here.
func (s *save) explain(failure error) error {
	if failure != nil && s.files.Successor() != "" {
		return errReplaced
	}
	return failure
}

func (s *save) key(id uint32) (*key, error) {
	if int(id) >= len(s.keys) {
		return nil, wire.Malformed("the checkpoint has no key %d", id)
	}
	return &s.keys[id], nil
}

func (f *folder) locate(session *gateway.Session, _ *control.Locate, _ []byte) (gateway.Reply, error) {
	current, _, _ := f.latest(session)
	only := scheduler.Map{Version: uint32(current.number), Epoch: uint32(current.number), Replicas: 1, Partitions: make([]scheduler.Partition, 1)}
	here := scheduler.Location{Group: group, Map: only.Whole(), Contacts: map[int]scheduler.Contact{0: {Loops: 1}}}
	return gateway.Reply{Fields: control.Located{Location: here}}, nil
}

func (f *folder) listKeys(session *gateway.Session, request *reads.ListKeys, _ []byte) (gateway.Reply, error) {
	current, err := f.currentAt(session, request.At)
	if err != nil {
		return gateway.Reply{}, err
	}
	var listed reads.Listed
	for next, bytes := max(request.Cursor, 0), 0; next < len(current.keys); next++ {
		name := current.keys[next].Label()
		if bytes += len(name) + reads.NameOverhead; bytes > reads.MostListedBytes && len(listed.Names) > 0 {
			listed.Next = next
			break
		}
		listed.Names = append(listed.Names, name)
	}
	return gateway.Reply{Fields: listed}, nil
}

func (f *folder) lookup(session *gateway.Session, request *reads.Lookup, _ []byte) (gateway.Reply, error) {
	current, err := f.currentAt(session, request.At)
	if err != nil {
		return gateway.Reply{}, err
	}
	var data []byte
	for i := 0; i < len(request.Names) && len(data) < gateway.MaxRequestBytes; i++ {
		var layout *protocol.Layout
		if id, known := current.byName[request.Names[i]]; known {
			layout = current.keys[id].layout(id)
		}
		data = reads.AppendLayout(data, layout)
	}
	return gateway.Reply{Data: [][]byte{data}}, nil
}

func (f *folder) readRows(session *gateway.Session, request *reads.ReadRows, data []byte) (reply gateway.Reply, err error) {
	if len(request.Parts) == 0 {
		return reply, nil
	}
	at := request.Parts[0].At
	from, err := f.currentAt(session, at)
	if err != nil && request.Continues {
		from = f.find(session, func(s *save) bool { return s.isAt(at) })
	}
	if from == nil {
		return reply, errReplaced
	}
	ids, bytes := tensor.View[int64](data[:len(data)&^7]), 0
	left := len(ids)
	for _, part := range request.Parts {
		of, err := from.key(part.Key)
		if left -= part.Count; err != nil || part.Count < 0 || left < 0 || !of.form().HasRows() {
			return reply, wire.Malformed("a read of rows does not fit the checkpoint's key %d", part.Key)
		}
		bytes += of.form().ValueFormat().Bytes(part.Count)
	}
	rest, err := session.Buffer(bytes)
	reply.Data = [][]byte{rest}
	for i := 0; err == nil && i < len(request.Parts); i++ {
		of, count := &from.keys[request.Parts[i].Key], request.Parts[i].Count
		size := of.form().ValueFormat().Bytes(count)
		err = from.explain(of.readRows(ids[:count], rest[:size]))
		ids, rest = ids[count:], rest[size:]
	}
	return reply, err
}

func (f *folder) watch(session *gateway.Session, request *reads.Watch, _ []byte) (reply gateway.Reply, err error) {
	if len(request.Parts) > 0 {
		_, err = f.currentAt(session, request.Parts[0].At)
	}
	return gateway.Reply{Fields: reads.Watched{Next: make([]protocol.Round, len(request.Parts))}}, err
}

// readChunks goes on with a save that was replaced since the Watch.
func (f *folder) readChunks(session *gateway.Session, request *reads.ReadChunks, _ []byte) (reply gateway.Reply, err error) {
	if len(request.Runs) == 0 {
		return reply, nil
	}
	from := f.find(session, func(s *save) bool { return s.isAt(request.Runs[0].At) })
	if from == nil {
		return reply, errReplaced
	}
	spans, bytes := make([][2]int, len(request.Runs)), 0
	for i, run := range request.Runs {
		of, err := from.key(run.Key)
		if err != nil || of.Table != nil {
			return reply, wire.Malformed("the checkpoint has no dense key %d", run.Key)
		}
		grid, size := of.layout(0).Grid, of.Spec.DType.Size()
		if run.First < 0 || run.Count < 1 || run.Count > grid.Chunks-run.First {
			return reply, wire.Malformed("key %s has no %d chunks from %d", of.Label(), run.Count, run.First)
		}
		first, _ := grid.Span(run.First)
		_, end := grid.Span(run.First + run.Count - 1)
		spans[i] = [2]int{first * size, (end - first) * size}
		bytes += spans[i][1]
	}
	rest, err := session.Buffer(bytes)
	reply.Data = [][]byte{rest}
	for i := 0; err == nil && i < len(spans); i++ {
		err = from.explain(from.keys[request.Runs[i].Key].readBytes(rest[:spans[i][1]], int64(spans[i][0])))
		rest = rest[spans[i][1]:]
	}
	return reply, err
}

func (f *folder) findLatest(session *gateway.Session, request *reads.Latest, _ []byte) (gateway.Reply, error) {
	for patience := time.After(request.Wait()); ; {
		current, changed, failure := f.latest(session)
		newest := current.version.Load()
		if failure != nil {
			return gateway.Reply{}, current.explain(failure)
		}
		if newest == nil {
			select {
			case f.wanted <- struct{}{}:
			default:
			}
		}
		if newest == nil || newest.Number <= request.NewerThan {
			select {
			case <-changed:
				continue
			case <-patience:
			case <-session.Context.Done():
			}
		}
		if newest == nil {
			return gateway.Reply{}, &gateway.NotHere{Reason: "the checkpoint's dense keys are still being read"}
		}
		return gateway.Reply{Fields: reads.Found{Head: newest.Head, Partitions: []int{0}}}, nil
	}
}

func (f *folder) withVersion(session *gateway.Session, id uint64) *save {
	return f.find(session, func(s *save) bool {
		own := s.version.Load()
		return own != nil && own.ID == id
	})
}

func (f *folder) plan(session *gateway.Session, request *reads.Plan, _ []byte) (gateway.Reply, error) {
	from := f.withVersion(session, request.Version)
	if from == nil {
		return gateway.Reply{Fields: reads.Planned{Gone: true}}, nil
	}
	var planned reads.Planned
	own := from.version.Load()
	for i, held := range request.Blocks {
		if held.Block < 0 || held.Block >= len(own.blocks) || i == reads.MostPlanned {
			return gateway.Reply{}, wire.Malformed("a plan names block %d, which the version lacks, or too many", held.Block)
		}
		planned.Recipes = append(planned.Recipes, own.recipe(held))
	}
	return gateway.Reply{Fields: planned}, nil
}

func (f *folder) take(session *gateway.Session, request *reads.Take, _ []byte) (reply gateway.Reply, err error) {
	gone := gateway.Reply{Fields: reads.Taken{Gone: true}}
	from := f.withVersion(session, request.Version)
	if from == nil {
		return gone, nil
	}
	own, bytes := from.version.Load(), 0
	for _, wanted := range request.Pieces {
		switch {
		case wanted.Block < 0 || wanted.Block >= len(own.blocks):
			return reply, wire.Malformed("the version has no block %d", wanted.Block)
		case wanted.Digest == own.blocks[wanted.Block].digest:
			bytes += own.BlockSize(wanted.Block)
		case own.delta(wanted) == nil:
			return gone, nil
		default:
			bytes += len(own.delta(wanted))
		}
	}
	rest, err := session.Buffer(bytes)
	reply = gateway.Reply{Fields: reads.Taken{}, Data: [][]byte{rest}}
	for i := 0; err == nil && i < len(request.Pieces); i++ {
		if wanted := request.Pieces[i]; wanted.Digest == own.blocks[wanted.Block].digest {
			size := own.BlockSize(wanted.Block)
			err = from.explain(own.read(wanted.Block, rest[:size]))
			rest = rest[size:]
		} else {
			rest = rest[copy(rest, own.delta(wanted)):]
		}
	}
	return reply, err
}
