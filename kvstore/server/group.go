package server

import (
	"fmt"

	"github.com/gradwire/gradwire/core/engine"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/round"
)

// group is one store's state on this server.
type group struct {
	protocol.Greeting
	server    *Server
	id        uint64
	members   []member
	positions map[int]int // of each member's node ID
	departed  []int       // members, unless the group is elastic
	roll      *round.Roll
	shards    map[uint32]*shard
	tables    []*shard
	active    []*shard // that the end of a step may let advance
	settings  decoded[optim.Settings]
	codecs    decoded[compress.Settings]
	directory directory
	failure   error
}

type member struct {
	peer *engine.Peer // nil until it has greeted this server
	// owed waits for the greeting: until then the member may have no store to take it.
	owed    []wire.Waiting
	backlog wire.Backlog
	// gone is set in an elastic group from a member's departure until its replacement's greeting.
	gone bool
}

func (m *member) dropOwed() {
	for i := range m.owed {
		m.owed[i].Drop()
	}
	m.owed = nil
}

func (g *group) create(frame *wire.Frame) error {
	if frame.Chunk == 0 && g.shards[frame.Key] == nil {
		layout, err := protocol.ReadLayout(frame.Meta, len(g.Servers))
		if err != nil {
			return err
		}
		for _, part := range layout.Parts {
			if g.Servers[part.Server] == g.server.node.ID {
				g.shards[frame.Key] = newShard(g, layout, part)
			}
		}
	}
	if shard := g.shards[frame.Key]; shard != nil {
		return shard.create(frame)
	}
	return wire.Malformed("key %d has no part on this server", frame.Key)
}

func (g *group) endStep(member int, ended uint32) {
	g.roll.End(member, ended)
	active := g.active
	g.active = nil
	for _, shard := range active {
		shard.active = false
		shard.advance()
	}
}

func (g *group) reply(to int, request wire.Header, fields wire.Fields, payload []byte) {
	frame := wire.Frame{Header: g.replyHeader(request), Meta: append(wire.Fields(nil).Failure(nil), fields...), Payload: payload}
	g.post(to, &frame)
}

func (g *group) refuse(to int, request wire.Header, reason string) {
	node := g.server.node
	g.postFailure(to, g.replyHeader(request), status.Errorf(status.Argument, "%s refused command %d: %s", node.Roster.Name(node.ID), int32(request.Key), reason))
}

func (g *group) replyHeader(request wire.Header) wire.Header {
	header := g.header(protocol.Reply, request.Key)
	header.Ticket, header.Chunk = request.Ticket, request.Chunk
	return header
}

func (g *group) header(kind uint8, key uint32) wire.Header {
	return wire.Header{Service: wire.ServiceKeyWorker, Kind: kind, Group: g.id, Key: key}
}

func (g *group) post(to int, frame *wire.Frame) {
	if receiver := &g.members[to]; receiver.peer != nil {
		receiver.peer.Post(frame)
	} else if g.roll.Present(to) {
		receiver.owed = append(receiver.owed, receiver.backlog.Hold(frame))
		if receiver.backlog.Bytes > wire.MaxBacklogBytes {
			receiver.dropOwed()
			g.fail(status.Errorf(status.Resource, "it holds more than the limit of %d bytes for rank %d, which has yet to use store %d; "+
				"make the same calls on every worker", wire.MaxBacklogBytes, g.Members[to], g.CustomerID))
		}
	}
}

func (g *group) postFailure(to int, header wire.Header, failure error) {
	g.post(to, &wire.Frame{Header: header, Meta: wire.Fields(nil).Failure(failure)})
}

// fail ends a group whose values this server can no longer vouch for.
func (g *group) fail(cause error) {
	if g.failure != nil {
		return
	}
	node := g.server.node
	g.failure = fmt.Errorf("the server on %s failed: %w", node.Roster.Describe(node.ID), cause)
	for member := range g.members {
		g.postFailure(member, g.header(protocol.Failure, 0), g.failure)
	}
}

// departure is nil unless the group is stranded without the member.
func (g *group) departure(member int) error {
	if g.Elastic {
		return nil
	}
	return g.server.node.Departure(g.id, g.Members[member])
}

func (g *group) findDeparted() (changed bool) {
	if g.Elastic {
		return g.dropVacated()
	}
	before := len(g.departed)
	g.departed = g.departed[:0]
	for member := range g.members {
		if g.departure(member) != nil {
			g.departed = append(g.departed, member)
		}
	}
	return len(g.departed) != before
}
