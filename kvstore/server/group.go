package server

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/server/directory"
	"github.com/gradwire/gradwire/kvstore/shard"
)

// group is one store's state on one loop.
type group struct {
	*shard.Group
	server     *Server
	id         uint64
	partitions placement.Map
	members    []member
	positions  map[int]int // of each member's node ID

	shards map[shardID]*hosted
	active []*hosted // that the end of a step may let advance
	// directory is nil unless this loop owns its partition.
	directory *directory.Directory
	failure   error
}

// shardID has a key's ID in its high half, and a partition in its low.
type shardID uint64

func idOf(key uint32, partition int) shardID { return shardID(key)<<32 | shardID(partition) }

func newGroup(s *Server, id uint64, spec protocol.GroupSpec) (*group, error) {
	self := s.site.Node
	nodes := s.site.Nodes()
	if len(spec.Members) == 0 || !slices.Contains(spec.Servers, self.ID) || slices.Max(slices.Concat(spec.Members, spec.Servers)) >= nodes {
		return nil, wire.Malformed("a greeting leaves out its receiver, or names nodes that the job lacks")
	}
	g := &group{
		Group: shard.NewGroup(spec, &s.site.Loop.Pool), server: s, id: id, partitions: PartitionMap(s.site, spec.Servers),
		members: make([]member, len(spec.Members)), positions: map[int]int{}, shards: map[shardID]*hosted{},
	}
	g.Server = s.site.Name(self.ID)
	g.Programmed = s.program.takes(UpdateEvent)
	g.Trace = self.Trace
	for position, node := range spec.Members {
		g.positions[node] = position
		if g.Elastic && s.site.IsReplacement(node) {
			g.Membership.Drop(position)
		}
	}
	if g.owns(protocol.DirectoryPartition) {
		g.directory = directory.New(g.partitions, g, g.Async)
	}
	g.findDeparted()
	return g, nil
}

func (g *group) owns(partition int) bool {
	site, owners := g.server.site, g.partitions.Owners
	return partition < len(owners) && g.Servers[owners[partition].Server] == site.Node.ID && owners[partition].Loop == site.Loop.Index
}

func (g *group) greet(from *loop.Peer, greeting *protocol.Greet) error {
	site := g.server.site
	position, isMember := g.positions[from.ID]
	switch {
	case !isMember:
		return wire.Malformed("a greeting came from outside its group")
	case greeting.Async != g.Async && site.IsReplacement(from.ID):
		g.members[position].gone = true // The scheduler is refusing it.
		return nil
	case greeting.Async != g.Async:
		g.fail(status.Errorf(status.Mismatch, "workers disagree on whether store %d is dist_sync or dist_async; create it alike on every member", g.CustomerID))
	case g.members[position].gone && site.Vacated(g.id, from.ID):
		return nil
	}
	g.Incarnations[position] = greeting.Incarnation
	g.members[position].greeted(from)
	if g.failure != nil {
		g.post(position, protocol.Address{}, &protocol.Failure{Cause: g.failure})
	}
	return nil
}

func (g *group) receive(from *loop.Peer, address protocol.Address, message protocol.Message) error {
	if g.failure != nil {
		return nil
	}
	if address.Epoch != g.partitions.Epoch {
		return wire.Malformed("a message is for epoch %d of the partition map, which is at epoch %d", address.Epoch, g.partitions.Epoch)
	}
	switch message.(type) {
	case *protocol.Received, *protocol.Certified, *protocol.Ballot, *protocol.Outcome, *protocol.Drop:
		return g.receiveFromPart(address, message)
	}
	sender, isMember := g.positions[from.ID]
	switch {
	case isMember && g.members[sender].gone:
		return nil
	case !isMember || g.members[sender].peer == nil:
		return wire.Malformed("a store's frame came from outside its group")
	}
	return g.receiveFromMember(sender, address, message)
}

// receiveFromPart ignores what is for a part that a departed creator never made.
func (g *group) receiveFromPart(address protocol.Address, message protocol.Message) error {
	id := idOf(address.Key, address.Partition)
	h := g.shards[id]
	if h == nil {
		return nil
	}
	if _, drops := message.(*protocol.Drop); drops {
		h.free()
		delete(g.shards, id)
		return nil
	}
	return h.step(shard.Event{Body: message})
}

func (g *group) receiveFromMember(sender int, address protocol.Address, message protocol.Message) error {
	switch message := message.(type) {
	case *protocol.Declare, *protocol.Commit, *protocol.Release:
		return g.stepDirectory(sender, message)
	case *protocol.Create:
		return g.create(address.Partition, message.Layout)
	case *protocol.EndStep:
		g.endStep(sender, message.Step)
	case *protocol.Reserve, *protocol.Admit:
		return g.join(sender, address.Ticket, message)
	case *protocol.Command:
		g.server.program.command(g, sender, address.Ticket, message)
	case *protocol.Failure:
		g.fail(message.Cause)
	default:
		if h := g.shards[idOf(address.Key, address.Partition)]; h != nil {
			return h.step(shard.Event{Member: sender, Ticket: address.Ticket, Body: message})
		}
		// An Inquire may overtake a key's Create, and a Drop may overtake a Detach, or a lost creator's Fill.
		switch message.(type) {
		case *protocol.Inquire, *protocol.Detach, *protocol.Fill:
		default:
			return wire.Malformed("a frame is for key %d, which partition %d does not hold", address.Key, address.Partition)
		}
	}
	return nil
}

func (g *group) create(partition int, layout *protocol.Layout) error {
	id := idOf(layout.ID, partition)
	index := slices.IndexFunc(layout.Parts, func(part placement.Part) bool { return part.Partition == partition })
	unknown := func(part placement.Part) bool { return part.Partition >= len(g.partitions.Owners) }
	if index < 0 || !g.owns(partition) || g.shards[id] != nil || slices.ContainsFunc(layout.Parts, unknown) {
		return wire.Malformed("key %s has no new part in partition %d here", layout.Name, partition)
	}
	g.shards[id] = &hosted{group: g, partition: partition, shard: shard.New(g.Group, layout, index)}
	return nil
}

func (g *group) stepDirectory(sender int, message protocol.Message) error {
	if g.directory == nil {
		return wire.Malformed("a message for the directory came to another loop")
	}
	effects, err := g.directory.Step(sender, message)
	if errors.Is(err, directory.ErrFull) {
		g.fail(status.Errorf(status.Resource, "its workers made more than the limit of %d keys in store %d; "+
			"init the same keys on every worker", protocol.MaxKeys, g.CustomerID))
		return nil
	}
	g.perform(effects)
	return err
}

func (g *group) perform(effects directory.Effects) {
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

func (g *group) endStep(member int, ended uint32) {
	g.Membership.End(member, ended)
	active := g.active
	g.active = nil
	for _, h := range active {
		h.active = false
		h.notify(member, shard.Changed{})
	}
}

// join takes either phase of a replacement's joining, which rounds.Membership describes.
func (g *group) join(sender int, ticket uint64, message protocol.Message) error {
	admit, admits := message.(*protocol.Admit)
	switch {
	case !g.Elastic || admits != g.Membership.Present(sender):
		return wire.Malformed("a member joined out of turn")
	case admits:
		g.Membership.Admit(sender, admit.Step)
	default:
		g.notifyAll(sender, shard.Joining{})
		g.post(sender, protocol.Address{Ticket: ticket}, &protocol.Reserved{Step: g.Membership.Reserve(sender)})
	}
	g.notifyAll(sender, shard.Changed{})
	if g.directory != nil {
		g.perform(g.directory.Changed())
	}
	return nil
}

// findDeparted acts on each member that has gone since the last call, and on a lost server.
func (g *group) findDeparted() {
	site := g.server.site
	for _, server := range g.Servers {
		// If only the path between two servers is cut, nobody else knows that their parts wait for each other in vain.
		if loss := site.Loop.Banned(server); loss != nil {
			g.fail(loss)
		}
	}
	for position, node := range g.Members {
		switch departure := site.Departure(g.id, node); {
		case g.Elastic && !g.members[position].gone && site.Vacated(g.id, node):
			g.members[position].departed()
			g.Membership.Drop(position)
			if g.directory != nil {
				g.perform(g.directory.Forget(position))
			}
		case !g.Elastic && g.Departures[position] == nil && departure != nil:
			g.Departures[position] = departure
		default:
			continue
		}
		g.notifyAll(position, shard.Departed{})
		if g.directory != nil {
			g.perform(g.directory.Changed())
		}
	}
}

// notifyAll goes in the order of the keys, so that a simulation repeats.
func (g *group) notifyAll(member int, event any) {
	for _, id := range slices.Sorted(maps.Keys(g.shards)) {
		g.shards[id].notify(member, event)
	}
}

// post drops a message for a replacement that has neither greeted nor joined.
func (g *group) post(to int, address protocol.Address, message protocol.Message) {
	receiver := &g.members[to]
	if receiver.peer == nil && !g.Membership.Present(to) {
		return
	}
	var frame wire.Frame
	g.server.posts.Encode(&frame, wire.ServiceKeyWorker, g.address(address), message)
	if !receiver.post(&frame) {
		g.fail(status.Errorf(status.Resource, "it holds more than the limit of %d bytes for rank %d, which has yet to use store %d; "+
			"make the same calls on every worker", wire.MaxBacklogBytes, g.Members[to], g.CustomerID))
	}
}

func (g *group) postToPart(key *protocol.Layout, part int, message protocol.Message) {
	partition := key.Parts[part].Partition
	owner := g.partitions.Owners[partition]
	var frame wire.Frame
	g.server.posts.Encode(&frame, wire.ServiceKeyServer, g.address(protocol.Address{Key: key.ID, Partition: partition}), message)
	g.server.site.Loop.PeerAt(g.Servers[owner.Server], owner.Loop).Post(&frame)
}

func (g *group) address(within protocol.Address) protocol.Address {
	within.Group, within.Epoch = g.id, g.partitions.Epoch
	return within
}

// fail ends a group whose values this loop can no longer vouch for.
func (g *group) fail(cause error) {
	if g.failure != nil {
		return
	}
	site := g.server.site
	g.failure = fmt.Errorf("the server on %s failed: %w", site.Describe(site.Node.ID), cause)
	for member := range g.members {
		g.post(member, protocol.Address{}, &protocol.Failure{Cause: g.failure})
	}
}

func (g *group) free() {
	g.active = nil
	for _, h := range g.shards {
		h.free()
	}
	for i := range g.members {
		g.members[i].departed()
	}
}
