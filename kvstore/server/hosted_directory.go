package server

import (
	"errors"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/replica"
	"github.com/gradwire/gradwire/kvstore/server/directory"
)

func (g *group) stepDirectory(sender int, ticket uint64, message protocol.Message) error {
	if g.directory == nil {
		return wire.Malformed("a message for the directory came to another loop")
	}
	effects, err := g.directory.Step(sender, message)
	if errors.Is(err, directory.ErrFull) {
		g.fail(status.Errorf(status.Resource, "its workers made more than the limit of %d keys in store %d; "+
			"init the same keys on every worker", protocol.MaxKeys, g.CustomerID))
		return nil
	}
	if g.epoch == nil {
		g.deliver(effects)
	} else {
		g.commit(effects, g.replier(sender, ticket), g.session(sender))
	}
	return err
}

// perform takes the effects of anything but a member's message to the directory.
func (g *group) perform(effects directory.Effects) {
	if g.epoch == nil {
		g.deliver(effects)
	} else {
		g.commit(effects, func() {})
	}
}

// commit holds a replicated directory's effects back until its changes are committed. Some receiver may be replaced by then.
func (g *group) commit(effects directory.Effects, then func(), senders ...protocol.Session) {
	peers := make([]*loop.Peer, len(effects.Sends))
	for i, send := range effects.Sends {
		peers[i] = g.members[send.To].peer
	}
	record := replica.Record{Object: catalogObject, Meta: g.directory.Record(senders...)}
	listed := g.directory.Listed()
	g.epoch.copies.log.Propose(protocol.DirectoryPartition, record, func() {
		g.directory.Reveal(listed)
		for i, send := range effects.Sends {
			if g.members[send.To].peer == peers[i] {
				g.post(send.To, protocol.Address{}, send.Message)
			}
		}
		g.deliver(directory.Effects{Drops: effects.Drops})
		then()
	})
}

// replier returns a function that sends a Done, unless no ticket asks for one or the member has departed.
func (g *group) replier(to int, ticket uint64) func() {
	peer := g.members[to].peer
	return func() {
		if ticket != 0 && g.members[to].peer == peer {
			g.post(to, protocol.Address{Ticket: ticket}, new(protocol.Done))
		}
	}
}

func (g *group) deliver(effects directory.Effects) {
	for _, send := range effects.Sends {
		g.post(send.To, protocol.Address{}, send.Message)
	}
	for _, layout := range effects.Drops {
		for part := range layout.Parts {
			g.postToPart(layout, part, new(protocol.Drop))
		}
	}
}

// Senior implements directory.Members.
func (g *group) Senior() int { return g.Membership.Senior() }

// Departure implements directory.Members.
func (g *group) Departure(member int) error { return g.Departures[member] }
