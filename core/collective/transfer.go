package collective

import (
	"slices"

	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/collective/schedule"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/observe/trace"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

// aheadBytes is what a node may send to one that has yet to hear that all have agreed, and so must hold it.
const aheadBytes = 16 << 20

var errOutOfTurn = wire.Malformed("a collective got a chunk out of turn, or of the wrong size")

// transfer executes one node's steps of a schedule. Every call and message whose data goes in frames has one.
// Each step is a flow, and the flows share a route to each neighbor.
type transfer struct {
	group *Group
	// header is what its frames have in common.
	header     wire.Header
	reduction  reduce.Reduction
	climbs     bool
	chunkBytes int
	// outputsOverlap says that one result may overwrite another, so those that are passed on must be copies.
	outputsOverlap bool

	routes  map[int]*route // by node ID
	distant []*loop.Peer   // those of the routes to other hosts
	// unfinished counts the frames that have yet to arrive, to be sent, or to be given back by a link.
	unfinished int
	finished   func()
	span       *trace.Span // of a dedicated server's part, which has no request
	stopped    bool
}

// route is a transfer's traffic with one other node.
type route struct {
	transfer *transfer
	peer     *loop.Peer
	stream   loop.Stream
	edges    map[uint32]*edge // by segment
	// The edges that may have a frame, in turn. Results go first: they are hot in cache, and they are the other node's credit.
	descending, climbing fifo.Queue[*edge]
	// pending counts the frames that have yet to arrive or to be sent.
	pending int

	// Data that only descends has no credit, so the receiver of much says when it has begun.
	inBytes, outBytes, sentBytes int
	gated                        bool
}

func (g *Group) newTransfer(ticket uint64, priority int32, chunkBytes int) *transfer {
	t := &transfer{group: g, header: g.header(0, ticket), chunkBytes: chunkBytes, routes: map[int]*route{}}
	t.header.Priority = priority
	return t
}

// follow opens a flow for each of a plan's steps. tensors has the memory of a step's input and output.
func (t *transfer) follow(plan *schedule.Plan, tensors func(*schedule.Step) (input, output []byte)) {
	peers := t.group.peers
	t.climbs = plan.Climbs
	steps := plan.Steps(peers.self)
	flows := make([]flow, len(steps))
	for i := range steps {
		input, output := tensors(&steps[i])
		flows[i].open(t, &steps[i], peers.nodes, input, output)
	}
	for _, way := range t.routes {
		if way.inBytes > aheadBytes {
			frame := wire.Frame{Header: t.header}
			frame.Kind = kindBegun
			way.peer.Post(&frame)
		}
		if way.gated = way.outBytes > aheadBytes; way.gated {
			way.expect(1)
		}
	}
}

func (t *transfer) route(node int) *route {
	way := t.routes[node]
	if way == nil {
		local := t.group.node
		way = &route{transfer: t, peer: local.Loop.Peer(node), edges: map[uint32]*edge{}}
		way.stream.Open(way.peer, way, t.header.Priority)
		t.routes[node] = way
		if contacts := local.Roster.Contacts; contacts[node].HostID != contacts[local.ID].HostID {
			t.distant = append(t.distant, way.peer)
		}
	}
	return way
}

func (w *route) expect(frames int) {
	w.pending += frames
	w.transfer.unfinished += frames
}

// Next implements loop.Source.
func (w *route) Next(frame *wire.Frame) (transport.Lender, bool) {
	if w.transfer.stopped || w.transfer.group.abandoned || w.gated && w.sentBytes >= aheadBytes {
		return nil, false
	}
	for _, turns := range [...]*fifo.Queue[*edge]{&w.descending, &w.climbing} {
		for turns.Len() > 0 {
			next := turns.Pop()
			if next.queued = next.hasFrame(); next.queued {
				turns.Push(next)
				w.pending--
				lender := next.send(frame)
				w.sentBytes += len(frame.Payload)
				return lender, true
			}
		}
	}
	return nil, false
}

// Release implements transport.Lender.
func (t *transfer) Release() { t.progress(1) }

func (t *transfer) progress(frames int) {
	t.unfinished -= frames
	if t.unfinished == 0 && !t.stopped && !t.group.abandoned {
		t.stopped = true
		t.span.End(nil)
		t.finished()
	}
}

func (t *transfer) take(from *loop.Peer, frame *wire.Frame) error {
	way := t.routes[from.ID]
	switch {
	case way == nil:
		return errOutOfTurn
	case frame.Kind == kindBegun && way.gated:
		way.gated = false
		way.stream.Wake()
	case way.edges[frame.Key] == nil:
		return errOutOfTurn
	default:
		if err := way.edges[frame.Key].take(frame); err != nil {
			return err
		}
	}
	way.pending--
	t.progress(1)
	return nil
}

// networkWindowBytes stays well under the windows of the links to other hosts. If those were the limit, a link would
// sit idle whenever its acknowledgements queued behind data going the other way.
func (t *transfer) networkWindowBytes() (bytes int) {
	if len(t.distant) == 0 {
		return hostWindowBytes
	}
	for _, peer := range t.distant {
		bytes += peer.WindowBytes() * 3 / 5
	}
	return bytes
}

// awaited lists the nodes with frames yet to come or to go. The latter count too: a link to a node that has gone will never take them.
func (t *transfer) awaited() (nodes []int) {
	for node, way := range t.routes {
		if way.pending > 0 {
			nodes = append(nodes, node)
		}
	}
	slices.Sort(nodes)
	return nodes
}

// release frees the buffers of a transfer that will not finish.
func (t *transfer) release() {
	t.stopped = true
	for _, way := range t.routes {
		for _, held := range way.edges {
			held.release()
		}
	}
}
