package collective

import (
	"slices"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective/schedule"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

const (
	// minWindowChunks keeps a link busy while the answer to one chunk is on its way.
	minWindowChunks = 2
	// Through shared memory, a result comes soon enough to find the memory that it overwrites still in cache.
	nearWindowBytes = 512 << 10
	hostWindowBytes = 2 << 20
	// A result for this many neighbors goes in one buffer that they all read, and is not staged for each.
	minReaders = 3
)

// flow is one step of a schedule, a chunk at a time. A leaf sends its input up. Any other node folds its children's
// chunks, and either sends that up or, as the root, has the result. Each result that comes back down, or an empty frame in
// its place, lets a leaf send one more chunk. That bounds what every node of the tree holds.
type flow struct {
	transfer      *transfer
	segment       uint32
	input, output []byte // nil on a node that only passes data on
	bytes, chunks int
	window        float64

	parent   edge   // It has no route at the root.
	children []edge // in the order of folding
	// Where the result circles, it comes by before and goes on by after. Otherwise they have no route.
	before, after edge
	// keeps says that results are passed on from buffers, and not from the output.
	keeps bool
	// Chunks that have been folded here, and whose result or credit is here.
	folded, resolved int
}

// edge is a flow's traffic with one neighbor. A child with no route is the node's own input.
type edge struct {
	flow  *flow
	route *route
	// up says that it leads towards the root. ascents and descents count the frames that go each way.
	up                bool
	ascents, descents int
	// result says that results descend it, and partial that what climbs it is a partial result.
	result, partial bool
	queued          bool

	taken, sent int
	held        fifo.Queue[*buffer.Buffer] // a child's chunks that wait for another's
	outgoing    fifo.Queue[*buffer.Buffer] // what it has yet to send that is not in the caller's memory
}

// open takes the node ID of each of the schedule's nodes.
func (f *flow) open(t *transfer, step *schedule.Step, nodes []int, input, output []byte) {
	bytes := step.End - step.Start
	*f = flow{
		transfer: t, segment: uint32(step.Segment), input: input, output: output,
		bytes: bytes, chunks: (bytes + t.chunkBytes - 1) / t.chunkBytes, window: step.Window, children: make([]edge, len(step.Children)),
	}
	readers := 0
	for i, child := range step.Children {
		f.children[i].open(f, child, nodes, false, t.climbs)
		if child.Result && f.children[i].route.sharesMemory {
			readers++
		}
	}
	// Where data climbs, the children's windows bound those buffers.
	f.keeps = output == nil || t.outputsOverlap || t.climbs && readers >= minReaders
	f.parent.open(f, step.Parent, nodes, true, t.climbs)
	if step.Circles {
		f.before.open(f, schedule.Edge{Node: step.Before, Result: true}, nodes, true, false)
		f.after.open(f, schedule.Edge{Node: step.After, Result: true}, nodes, false, false)
	}
	switch {
	case f.parent.route != nil:
		// Links open side by side, and not each when the first chunk gets that far.
		f.parent.route.peer.Connect()
		f.parent.wake()
	case !t.climbs || f.isLeaf():
		copyUnlessSame(output, input)
		f.resolved = f.chunks
		f.wakeChildren()
	}
}

func (e *edge) open(f *flow, to schedule.Edge, nodes []int, up, climbed bool) {
	*e = edge{flow: f, up: up, result: to.Result}
	if to.Node < 0 {
		return
	}
	if climbed {
		e.ascents = f.chunks
	}
	if e.result {
		e.descents = f.chunks
	} else if !to.OneWay {
		e.descents = max(0, f.chunks-minWindowChunks) // A leaf's last chunks need no credit to follow them.
	}
	e.route = f.transfer.route(nodes[to.Node])
	e.route.edges[edgeKey(f.segment, up)] = e
	e.route.expect(e.ascents + e.descents)
	if up {
		e.route.unsent += e.ascents
	} else {
		e.route.unsent += e.descents
	}
	switch {
	case f.transfer.climbs:
	case e.up:
		e.route.inBytes += f.bytes
	default:
		e.route.outBytes += f.bytes
	}
}

func copyUnlessSame(output, input []byte) {
	if !tensor.Same(output, input) {
		copy(output, input)
	}
}

// edgeKey tells apart a route's edges. A ring gives it two of one segment.
func edgeKey(segment uint32, up bool) uint64 {
	if up {
		return uint64(segment) | 1<<32
	}
	return uint64(segment)
}

func (f *flow) isLeaf() bool { return len(f.children) == 1 && f.children[0].route == nil }

func (f *flow) size(chunk int, partial bool) int {
	t := f.transfer
	bytes := min(t.chunkBytes, f.bytes-chunk*t.chunkBytes)
	if partial {
		return bytes * t.reduction.Widening()
	}
	return bytes
}

func (f *flow) slice(of []byte, chunk int) []byte {
	return of[chunk*f.transfer.chunkBytes:][:f.size(chunk, false)]
}

func (f *flow) windowChunks() int {
	t, bytes := f.transfer, hostWindowBytes
	if f.window > 0 {
		bytes = int(float64(t.networkWindowBytes()) * f.window)
	} else if f.parent.route.peer.Near() {
		bytes = nearWindowBytes
	}
	return max(minWindowChunks, (bytes+t.chunkBytes/2)/t.chunkBytes)
}

func (e *edge) hasFrame() bool {
	switch f := e.flow; {
	case !e.up:
		return e.sent < min(f.resolved, e.descents)
	case f.isLeaf():
		return e.sent < f.chunks && e.sent-f.resolved < f.windowChunks()
	}
	return e.outgoing.Len() > 0
}

// wake gives the edge a turn on its route, if it has a frame.
func (e *edge) wake() {
	if e.route == nil || e.queued || !e.hasFrame() {
		return
	}
	e.queued = true
	if e.up {
		e.route.climbing.Push(e)
	} else {
		e.route.descending.Push(e)
	}
	e.route.stream.Wake()
}

func (f *flow) wakeChildren() {
	for i := range f.children {
		f.children[i].wake()
	}
	f.after.wake()
}

func (e *edge) send(frame *wire.Frame) transport.Lender {
	f, chunk := e.flow, e.sent
	e.sent++
	frame.Header = f.transfer.header
	frame.Kind, frame.Key, frame.Chunk = kindResult, f.segment, uint32(chunk)
	if e.up {
		frame.Kind = kindContribution
		if e.partial {
			frame.Flags |= flagPartial
		}
	}
	switch {
	case e.outgoing.Len() > 0:
		// This is not the caller's memory, so the transfer need not wait to have it back.
		data := e.outgoing.Pop()
		frame.Payload = data.Data
		f.transfer.progress(1)
		return data
	case e.up || e.result && f.parent.route == nil && !f.transfer.climbs:
		frame.Payload = f.slice(f.input, chunk)
	case e.result:
		frame.Payload = f.slice(f.output, chunk)
	}
	e.route.lent++
	return e.route
}

func (e *edge) take(frame *wire.Frame) (err error) {
	f := e.flow
	switch {
	case int(frame.Chunk) != e.taken:
		return errOutOfTurn
	case e.up:
		if e.taken == e.descents || f.transfer.climbs && e.taken == f.parent.sent ||
			e.result && len(frame.Payload) != f.size(e.taken, false) {
			return errOutOfTurn
		}
		e.taken++
		err = f.takeResult(frame.Payload)
	default:
		e.partial = frame.Flags&flagPartial != 0
		if e.taken == e.ascents || len(frame.Payload) != f.size(e.taken, e.partial) {
			return errOutOfTurn
		}
		e.taken++
		err = f.takeContribution(e, frame.Payload)
	}
	if err != nil {
		f.transfer.lane.failed(err) // Memory has run out, which is no fault of the sender's.
	}
	return nil
}

func (f *flow) pool() *buffer.Pool { return &f.transfer.lane.site.Loop.Pool }

func (f *flow) takeResult(payload []byte) error {
	var kept *buffer.Buffer
	if f.output != nil {
		buffer.Copy(f.slice(f.output, f.resolved), payload)
	}
	if f.keeps && len(payload) > 0 {
		var err error
		if kept, err = f.pool().Copy(payload); err != nil {
			return err
		}
	}
	f.resolve(kept)
	f.parent.wake()
	return nil
}

// resolve passes the next result down. It takes over kept, which has the result if the flow keeps that.
func (f *flow) resolve(kept *buffer.Buffer) {
	for i := 0; kept != nil && i < len(f.children); i++ {
		if child := &f.children[i]; child.result {
			child.outgoing.Push(kept.Retain())
		}
	}
	kept.Release()
	f.resolved++
	f.wakeChildren()
}

// takeContribution folds a chunk once the last child's has come, and reads that one where it arrived.
func (f *flow) takeContribution(from *edge, payload []byte) error {
	if slices.ContainsFunc(f.children, func(other edge) bool { return other.route != nil && other.taken < from.taken }) {
		held, err := f.pool().Copy(payload)
		if err == nil {
			from.held.Push(held)
		}
		return err
	}
	l := f.transfer.lane
	operands := l.operands[:0]
	for i := range f.children {
		switch child := &f.children[i]; {
		case child == from:
			operands = append(operands, reduce.Operand{Data: payload, Partial: child.partial})
		case child.route == nil:
			operands = append(operands, reduce.Operand{Data: f.slice(f.input, f.folded)})
		default:
			operands = append(operands, reduce.Operand{Data: (*child.held.At(0)).Data, Partial: child.partial})
		}
	}
	l.operands = operands
	err := f.fold(operands)
	clear(operands)
	f.folded++
	for i := range f.children {
		if child := &f.children[i]; child != from && child.route != nil {
			child.held.Pop().Release()
		}
	}
	return err
}

func (f *flow) fold(operands []reduce.Operand) error {
	t, isRoot := f.transfer, f.parent.route == nil
	if isRoot && !f.keeps {
		t.lane.stage(t.reduction, reduce.Operand{Data: f.slice(f.output, f.folded)}, operands)
		f.resolve(nil)
		return nil
	}
	f.parent.partial = !isRoot && t.reduction.Count > 1
	folded, err := f.pool().Get(f.size(f.folded, f.parent.partial))
	if err != nil {
		return err
	}
	t.lane.stage(t.reduction, reduce.Operand{Data: folded.Data, Partial: f.parent.partial}, operands)
	if isRoot {
		if f.output != nil {
			buffer.Copy(f.slice(f.output, f.folded), folded.Data)
		}
		f.resolve(folded)
	} else {
		f.parent.outgoing.Push(folded)
		f.parent.wake()
	}
	return nil
}

func (l *lane) stage(reduction reduce.Reduction, into reduce.Operand, operands []reduce.Operand) {
	l.sources = slices.Grow(l.sources[:0], len(operands))
	reduction.Stage(into, operands, l.sources)
}

func (e *edge) release() {
	for _, queue := range [...]*fifo.Queue[*buffer.Buffer]{&e.held, &e.outgoing} {
		for queue.Len() > 0 {
			queue.Pop().Release()
		}
	}
}
