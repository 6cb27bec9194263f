package collective

import (
	"github.com/gradwire/gradwire/core/buffer"
	"github.com/gradwire/gradwire/core/engine"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

const blockBytes = wire.MaxPayloadBytes

// copying is a transfer that moves bytes from one node's memory to another's, with no credit but the link's:
// it begins only once the receiver has a place for them.
type copying struct {
	group *Group
	// Blocks go out under ticket and kind.
	ticket uint64
	kind   uint8
	lanes  map[int]*lane // by node ID
	// unfinished counts the blocks that have yet to arrive, to be sent, or to be given back by a link.
	unfinished int
	finished   func()
}

// lane holds what has yet to be copied to and from one node.
type lane struct {
	copying            *copying
	stream             engine.Stream
	outgoing, incoming []byte
	staged             *buffer.Buffer // behind incoming, if that is not the caller's memory
}

func blocksIn(data []byte) int { return (len(data) + blockBytes - 1) / blockBytes }

func (c *copying) open(peer *engine.Peer, priority int32, outgoing, incoming []byte) *lane {
	opened := &lane{copying: c, outgoing: outgoing, incoming: incoming}
	c.lanes[peer.ID] = opened
	c.unfinished += blocksIn(outgoing) + blocksIn(incoming)
	if opened.stream.Open(peer, opened, priority); len(outgoing) > 0 {
		opened.stream.Wake()
	}
	return opened
}

// Next implements engine.Source.
func (l *lane) Next(frame *wire.Frame) (transport.Lender, bool) {
	c, size := l.copying, min(len(l.outgoing), blockBytes)
	if size == 0 || c.group.abandoned {
		return nil, false
	}
	frame.Header, frame.Payload, l.outgoing = c.group.header(c.kind, c.ticket), l.outgoing[:size], l.outgoing[size:]
	return c, true
}

// Release implements transport.Lender.
func (c *copying) Release() { c.progress(1) }

func (c *copying) progress(blocks int) {
	if c.unfinished -= blocks; c.unfinished == 0 && !c.group.abandoned {
		c.finished()
	}
}

func (c *copying) take(from *engine.Peer, frame *wire.Frame) error {
	l := c.lanes[from.ID]
	if l == nil || frame.Kind != c.kind || len(l.incoming) == 0 || len(frame.Payload) != min(len(l.incoming), blockBytes) {
		return errOutOfTurn
	}
	l.incoming = l.incoming[copy(l.incoming, frame.Payload):]
	c.progress(1)
	return nil
}

// awaited counts unsent blocks too: a link to a member that has gone will never take them.
func (c *copying) awaited() (nodes []int) {
	for node, l := range c.lanes {
		if len(l.incoming)+len(l.outgoing) > 0 {
			nodes = append(nodes, node)
		}
	}
	return nodes
}

func (c *copying) release() {
	for _, l := range c.lanes {
		l.staged.Release()
		l.staged = nil
	}
}
