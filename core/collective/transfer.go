package collective

import (
	"slices"

	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/base/tensor"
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
	lane *lane
	terms
	// shares are the same transfer on the node's other loops, each under its own loop's lock.
	shares []*transfer

	routes  map[int]*route // by node ID
	distant []*loop.Peer   // those of the routes to other hosts
	// unfinished counts the frames that have yet to arrive, to be sent, or to be given back by a link.
	// A fence counts as one, and so does each share.
	unfinished int
	finished   func()
	span       *trace.Span // of a dedicated server's part, which has no request
	stopped    bool
}

// terms are the same on each loop that has a share of a transfer.
type terms struct {
	// header is what its frames have in common.
	header                 wire.Header
	reduction              reduce.Reduction
	climbs                 bool
	chunkBytes, aheadBytes int
	// outputsOverlap says that one result may overwrite another, so those that are passed on must be copies.
	outputsOverlap bool
}

// route is a transfer's traffic with one other node.
type route struct {
	transfer     *transfer
	peer         *loop.Peer
	sharesMemory bool
	stream       loop.Stream
	edges        map[uint64]*edge // by edgeKey
	// The edges that may have a frame, in turn. Results go first: they are hot in cache, and they are the other node's credit.
	descending, climbing fifo.Queue[*edge]
	// pending counts the frames that have yet to arrive or to be sent.
	pending int
	// unsent counts the latter alone, and lent the frames and fences that the link has yet to give back.
	unsent, lent int

	// Data that only descends has no credit, so the receiver of much says when it has begun.
	inBytes, outBytes, sentBytes int
	gated                        bool
}

func (g *Group) newTransfer(ticket uint64, priority int32, chunkBytes int) *transfer {
	t := &transfer{lane: &g.lane, terms: terms{header: g.header(0, ticket), chunkBytes: chunkBytes}, routes: map[int]*route{}}
	t.header.Priority = priority
	return t
}

// follow opens a flow for each step. It takes the node ID of each of the schedule's nodes.
func (t *transfer) follow(steps []schedule.Step, nodes []int, inputs, outputs []tensor.Tensor) {
	flows := make([]flow, len(steps))
	for i := range steps {
		step := &steps[i]
		var input, output []byte
		if step.Input != schedule.None {
			input = inputs[step.Input].Data[step.Start:step.End]
		}
		if step.Output != schedule.None {
			output = outputs[step.Output].Data[step.Start:step.End]
		}
		flows[i].open(t, step, nodes, input, output)
	}
	for _, way := range t.routes {
		if t.fences() && way.unsent > 0 {
			t.unfinished++
		}
		if way.inBytes > t.aheadBytes {
			frame := wire.Frame{Header: t.header}
			frame.Kind = kindBegun
			way.peer.Post(&frame)
		}
		if way.gated = way.outBytes > t.aheadBytes; way.gated {
			way.expect(1)
		}
	}
}

// fences reports whether the transfer ends only once its neighbors have taken all that it sent. A customer that closes
// makes sure of that for loop 0's links alone.
func (t *transfer) fences() bool { return t.lane.site.Loop.Index > 0 }

func (t *transfer) route(node int) *route {
	way := t.routes[node]
	if way == nil {
		own, local := t.lane.site.Loop, t.lane.site.Node
		way = &route{transfer: t, peer: own.PeerAt(node, own.Index), edges: map[uint64]*edge{}}
		way.stream.Open(way.peer, way, t.header.Priority)
		t.routes[node] = way
		if other := &local.Roster.Contacts[node]; other.HostID != local.Roster.Contacts[local.ID].HostID {
			t.distant = append(t.distant, way.peer)
		} else {
			way.sharesMemory = other.Unix != ""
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
	if w.transfer.stopped || w.transfer.lane.abandoned || w.gated && w.sentBytes >= w.transfer.aheadBytes {
		return nil, false
	}
	for _, turns := range [...]*fifo.Queue[*edge]{&w.descending, &w.climbing} {
		for turns.Len() > 0 {
			next := turns.Pop()
			if next.queued = next.hasFrame(); next.queued {
				turns.Push(next)
				w.pending--
				lender := next.send(frame)
				w.sent(frame)
				return lender, true
			}
		}
	}
	return nil, false
}

func (w *route) sent(frame *wire.Frame) {
	w.sentBytes += len(frame.Payload)
	w.unsent--
	if w.unsent == 0 && w.transfer.fences() {
		w.lent++
		loop.Fence([]*loop.Peer{w.peer}, w.Release) // It is posted, and so follows the frame.
	}
}

// Release implements transport.Lender.
func (w *route) Release() {
	w.lent--
	w.transfer.progress(1)
}

func (t *transfer) progress(frames int) {
	t.unfinished -= frames
	if t.unfinished == 0 && !t.stopped && !t.lane.abandoned {
		t.stopped = true
		t.span.End(nil)
		t.finished()
	}
}

func (t *transfer) take(from *loop.Peer, frame *wire.Frame) error {
	way, key := t.routes[from.ID], edgeKey(frame.Key, frame.Kind == kindResult)
	switch {
	case way == nil:
		return errOutOfTurn
	case frame.Kind == kindBegun && way.gated:
		way.gated = false
		way.stream.Wake()
	case frame.Kind == kindBegun || way.edges[key] == nil:
		return errOutOfTurn
	default:
		if err := way.edges[key].take(frame); err != nil {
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

// needsPeers reports whether frames have yet to come or to go. The latter count too: a link to a node that has gone will never take them.
func (t *transfer) needsPeers() bool {
	for _, way := range t.routes {
		if way.pending > 0 {
			return true
		}
	}
	return false
}

// neighbors lists the nodes that any of its lanes waits for. It takes their locks, so a frame's handler must not call it.
func (t *transfer) neighbors() (nodes []int) {
	for node, way := range t.routes {
		if way.pending+way.lent > 0 {
			nodes = append(nodes, node)
		}
	}
	for _, share := range t.shares {
		share.lane.site.Loop.Do(func() { nodes = append(nodes, share.neighbors()...) })
	}
	slices.Sort(nodes)
	return slices.Compact(nodes)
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
