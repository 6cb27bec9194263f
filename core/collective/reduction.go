package collective

import (
	"github.com/gradwire/gradwire/core/engine"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/trace"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

const (
	// Within a host, a chunk is reduced and sent back while it is still in cache.
	hostChunkBytes = 128 << 10
	// Between hosts, the first and the last chunk cross the wire with nothing to overlap them.
	networkChunkBytes = 32 << 10
	minChunkBytes     = 16 << 10
	segmentAlignment  = 64
)

// reduction is one node's work in a large call that reduces. The data is cut into segments. Each flows a chunk
// at a time up a tree to its owner, who folds it, and the result flows back down.
type reduction struct {
	group      *Group
	ticket     uint64
	op         reduce.Op
	dtype      tensor.DType
	members    int
	priority   int32
	chunkBytes int
	// returns is false if only owners want the result. An empty frame then goes down in its place, as credit.
	returns bool
	// spread is the whole tensor's bytes over this host's members, or 0 if the reduction stays within a host.
	spread int

	segments []segment
	routes   map[int]*route // by node ID
	distant  []*engine.Peer // those of the routes to other hosts
	// unfinished counts the frames that have yet to arrive, to be sent, or to be given back by a link.
	unfinished int
	finished   func()
	span       *trace.Span // of a dedicated server's part, which has no request
	stopped    bool
}

// route is a reduction's traffic with one other node.
type route struct {
	reduction *reduction
	peer      *engine.Peer
	stream    engine.Stream
	ups       []*segment // of which the other node is this one's parent
	downs     []*child
	awaited   int // frames
}

// divide cuts an all-reduce of the given size by its plan. A server has no input or output.
func (r *reduction) divide(where topology, bytes int, input, output []byte) {
	// An integer mean is exact only if one node sees every member's value.
	trees := r.group.plan(where, r.op != reduce.Mean || r.dtype.IsFloat())
	r.returns, r.chunkBytes = true, hostChunkBytes
	if len(where.workerHosts) > 1 {
		r.chunkBytes, r.spread = networkChunkBytes, bytes/max(1, r.group.localMembers)
	}
	r.shrinkChunks(bytes / len(trees))
	total, sum, start := 0, 0, 0
	for _, place := range trees {
		total += place.weight
	}
	r.segments = make([]segment, len(trees))
	for i, place := range trees {
		sum += place.weight
		end := min(bytes, int(float64(bytes)*float64(sum)/float64(total)+segmentAlignment-1)&-segmentAlignment)
		if input == nil {
			r.open(i, place, end-start, nil, nil)
		} else {
			r.open(i, place, end-start, input[start:end], output[start:end])
		}
		start = end
	}
}

// shrinkChunks lets the hops of a medium segment overlap.
func (r *reduction) shrinkChunks(segmentBytes int) {
	for r.chunkBytes > minChunkBytes && segmentBytes < 4*r.chunkBytes {
		r.chunkBytes /= 2
	}
}

func (r *reduction) open(index int, place tree, bytes int, input, output []byte) {
	s := &r.segments[index]
	*s = segment{reduction: r, index: index, input: input, output: output, bytes: bytes, chunks: (bytes + r.chunkBytes - 1) / r.chunkBytes}
	if s.chunks == 0 {
		return
	}
	connect := func(node int) *route {
		way := r.route(node)
		way.awaited += s.chunks
		r.unfinished += 2 * s.chunks
		return way
	}
	if place.parent != noParent {
		s.parent = connect(place.parent)
		s.parent.ups = append(s.parent.ups, s)
	}
	s.children = make([]child, len(place.sources))
	for i, from := range place.sources {
		c := &s.children[i]
		if c.segment, c.merged = s, from.merged; from.node != r.group.node.ID {
			c.route = connect(from.node)
			c.route.downs = append(c.route.downs, c)
		}
	}
}

func (r *reduction) route(node int) *route {
	way := r.routes[node]
	if way == nil {
		way = &route{reduction: r, peer: r.group.node.Engine.Peer(node)}
		way.stream.Open(way.peer, way, r.priority)
		way.stream.Wake()
		r.routes[node] = way
		if contacts := r.group.node.Roster.Contacts; contacts[node].HostID != contacts[r.group.node.ID].HostID {
			r.distant = append(r.distant, way.peer)
		}
	}
	return way
}

// Next implements engine.Source. Results go first: they are hot in cache, and they are the other node's credit.
func (w *route) Next(frame *wire.Frame) (transport.Lender, bool) {
	if w.reduction.stopped || w.reduction.group.abandoned {
		return nil, false
	}
	for _, down := range w.downs {
		if down.returned < down.segment.resolved {
			return down.sendResult(frame), true
		}
	}
	var behind *segment
	for _, up := range w.ups {
		if up.mayContribute() && (behind == nil || up.sent < behind.sent) {
			behind = up
		}
	}
	if behind == nil {
		return nil, false
	}
	return behind.contribute(frame), true
}

// Release implements transport.Lender.
func (r *reduction) Release() { r.progress(1) }

func (r *reduction) progress(frames int) {
	if r.unfinished -= frames; r.unfinished == 0 && !r.stopped && !r.group.abandoned {
		r.stopped = true
		delete(r.group.running, r.ticket)
		r.span.End(nil)
		r.finished()
	}
}

func (r *reduction) take(from *engine.Peer, frame *wire.Frame) (err error) {
	way := r.routes[from.ID]
	switch {
	case way == nil || int(frame.Key) >= len(r.segments):
		err = errOutOfTurn
	case frame.Kind == kindResult:
		err = r.segments[frame.Key].takeResult(way, frame)
	default:
		err = r.segments[frame.Key].takeContribution(way, frame)
	}
	if err == nil {
		way.awaited--
		r.progress(1)
	}
	return err
}

// networkWindowBytes stays well under the windows of the links to other hosts. If those were the limit, a link would
// sit idle whenever its acknowledgements queued behind data going the other way.
func (r *reduction) networkWindowBytes() (bytes int) {
	for _, peer := range r.distant {
		bytes += peer.WindowBytes() * 3 / 5
	}
	return bytes
}

func (r *reduction) awaited() (nodes []int) {
	for node, way := range r.routes {
		if way.awaited > 0 {
			nodes = append(nodes, node)
		}
	}
	return nodes
}

func (r *reduction) release() {
	r.stopped = true
	for i := range r.segments {
		r.segments[i].release()
	}
}
