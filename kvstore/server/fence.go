package server

import (
	"slices"

	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// fence is a protocol.Fence that waits for the loop to act on departures which its sender has heard of.
type fence struct {
	sender  int
	without []protocol.Session
	pass    func()
}

func (g *group) fence(sender int, ticket uint64, message *protocol.Fence) error {
	if slices.ContainsFunc(message.Without, func(gone protocol.Session) bool { return gone.Member >= len(g.Members) }) {
		return wire.Malformed("a fence names a member that its group lacks")
	}
	reply := g.replier(sender, ticket)
	pass := reply
	if e := g.epoch; e != nil && message.Settle {
		pass = func() { e.onceReplayed(func() { e.settle(reply) }) }
	}
	if len(message.Without) == 0 {
		pass()
		return nil
	}
	g.fences = slices.DeleteFunc(g.fences, func(earlier fence) bool { return earlier.sender == sender })
	g.fences = append(g.fences, fence{sender, message.Without, pass})
	g.passFences()
	return nil
}

// passFences must not be called during a shard's step.
func (g *group) passFences() {
	for {
		at := slices.IndexFunc(g.fences, func(waiting fence) bool { return g.isDoneWith(waiting.without) })
		if at < 0 {
			return
		}
		pass := g.fences[at].pass
		g.fences = slices.Delete(g.fences, at, at+1)
		pass()
	}
}

// isDoneWith reports whether the shards have queued every update that follows from the processes' departures.
func (g *group) isDoneWith(departed []protocol.Session) bool {
	for _, gone := range departed {
		if !g.server.site.HasDeparted(g.id, g.Members[gone.Member], gone.Incarnation) {
			return false
		}
	}
	if !g.Async {
		return true // A round that has closed waits in the queue for its pushes' fates.
	}
	among := func(id protocol.Session) bool {
		return slices.ContainsFunc(departed, func(gone protocol.Session) bool {
			return gone.Member == id.Member && gone.Incarnation >= id.Incarnation
		})
	}
	for _, h := range g.shards {
		if h.shard.Undecided(among) {
			return false
		}
	}
	return true
}
