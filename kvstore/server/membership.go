package server

import (
	"math"

	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// This file is how an elastic group goes on without a member, and takes in its replacement.

// dropVacated reports whether it dropped anyone.
func (g *group) dropVacated() (dropped bool) {
	for position, node := range g.Members {
		if g.members[position].gone || !g.server.node.Vacated(g.id, node) {
			continue
		}
		for _, shard := range g.shards {
			shard.forgetMember(position)
		}
		g.members[position].dropOwed()
		g.members[position], dropped = member{gone: true}, true
		g.roll.Drop(position)
	}
	return dropped
}

// forgetMember leaves the member's old client to the updates that still name it.
func (s *shard) forgetMember(member int) {
	s.clients[member].retire()
	s.ledger.Forget(member)
	s.clients[member] = &client{shard: s, member: member}
}

func (g *group) handleJoin(sender int, frame *wire.Frame) error {
	switch reserving := frame.Kind == protocol.Reserve; {
	case !g.Elastic || reserving == g.roll.Present(sender):
		return wire.Malformed("a member joined out of turn")
	case reserving:
		for _, shard := range g.shards {
			shard.clients[sender].head = shard.fewestPushes()
		}
		g.reply(sender, frame.Header, wire.Fields(nil).Int(int(g.roll.Reserve(sender))), nil)
	default:
		g.roll.Admit(sender, frame.Step)
	}
	g.advanceAll()
	return nil
}

// fewestPushes is those of the slowest member, where an asynchronous replacement starts.
func (s *shard) fewestPushes() int {
	fewest := math.MaxInt
	for member, c := range s.clients {
		if s.async && s.group.roll.Present(member) {
			fewest = min(fewest, c.head+int(c.closed)/s.part.Chunks)
		}
	}
	return fewest % math.MaxInt
}

func (g *group) advanceAll() {
	g.directory.reconsider(g)
	for _, shard := range g.shards {
		if shard.created() {
			shard.advance()
		}
	}
}
