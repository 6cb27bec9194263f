package server

import (
	"fmt"
	"maps"
	"slices"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/published"
	"github.com/gradwire/gradwire/kvstore/server/directory"
	"github.com/gradwire/gradwire/kvstore/shard"
)

// group is one store's state on one loop. A replicated store has a new one in each epoch.
type group struct {
	*shard.Group
	server    *Server
	id        uint64
	routes    Routes
	epoch     *epoch // nil unless it is replicated
	members   []member
	positions map[int]int // of each member's node ID

	shards map[shardID]*hosted
	active []*hosted // that the end of a step may let advance
	// fences wait for departures. A member has one at most.
	fences []fence
	// directory is nil unless this loop owns its partition.
	directory *directory.Directory
	// published has the versions of a group with one copy, by partition. The fates of orphans have been asked for.
	published map[int]*published.Part
	orphans   map[orphan]bool
	failure   error
}

// shardID has a key's ID in its high half, and a partition in its low.
type shardID uint64

func idOf(key uint32, partition int) shardID { return shardID(key)<<32 | shardID(partition) }

func checkSpec(site *node.Site, spec *protocol.GroupSpec) error {
	nodes := site.Nodes()
	if len(spec.Members) == 0 || len(spec.Servers) == 0 || slices.Max(slices.Concat(spec.Members, spec.Servers)) >= nodes {
		return wire.Malformed("a greeting names no nodes, or some that the job lacks")
	}
	return nil
}

// newGroup has every member present.
func newGroup(s *Server, id uint64, spec protocol.GroupSpec, routes Routes) *group {
	g := &group{
		Group: shard.NewGroup(spec, &s.site.Loop.Pool), server: s, id: id, routes: routes,
		members: make([]member, len(spec.Members)), positions: map[int]int{}, shards: map[shardID]*hosted{},
		published: map[int]*published.Part{}, orphans: map[orphan]bool{},
	}
	g.Server = s.site.Name(s.site.Node.ID)
	g.Programmed = s.program.takes(UpdateEvent)
	g.Trace = s.site.Node.Trace
	g.Disk = &s.disk
	for position, node := range spec.Members {
		g.positions[node] = position
	}
	return g
}

// newStaticGroup makes a group with one copy.
func newStaticGroup(s *Server, id uint64, spec protocol.GroupSpec) (*group, error) {
	if err := checkSpec(s.site, &spec); err != nil {
		return nil, err
	}
	if !slices.Contains(spec.Servers, s.site.Node.ID) {
		return nil, wire.Malformed("a greeting leaves out its receiver")
	}
	g := newGroup(s, id, spec, StaticRoutes(s.site, spec.Servers))
	g.dropReplacements()
	if g.owns(protocol.DirectoryPartition) {
		g.directory = directory.New(staticMap(s.site, spec.Servers), g, g.Async)
	}
	g.findDeparted()
	return g, nil
}

// dropReplacements makes them absent until they join.
func (g *group) dropReplacements() {
	for position, node := range g.Members {
		if g.Elastic && g.server.site.IsReplacement(node) {
			g.Membership.Drop(position)
		}
	}
}

func (g *group) owns(partition int) bool {
	site, primaries := g.server.site, g.routes.Primaries
	return partition < len(primaries) && primaries[partition] == scheduler.Copy{Node: site.Node.ID, Loop: site.Loop.Index}
}

func (g *group) session(member int) protocol.Session {
	return protocol.Session{Member: member, Incarnation: g.Incarnations[member]}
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
	if address.Epoch != g.routes.Epoch {
		return wire.Malformed("a message is for epoch %d of the partition map, which is at epoch %d", address.Epoch, g.routes.Epoch)
	}
	if isFromPart(message) {
		return g.receiveFromPart(address, message)
	}
	sender, isMember := g.positions[from.ID]
	switch {
	case isMember && g.members[sender].gone:
		return nil
	case !isMember || g.members[sender].peer == nil:
		return wire.Malformed("a store's frame came from outside its group")
	}
	if g.epoch != nil && g.epoch.receiveFromMember(sender, address, message) {
		return nil
	}
	return g.receiveFromMember(sender, address, message)
}

func isFromPart(message protocol.Message) bool {
	switch message.(type) {
	case *protocol.Received, *protocol.Certified, *protocol.Ballot, *protocol.Outcome, *protocol.Drop,
		*protocol.Doubt, *protocol.Poll, *protocol.Standing, *protocol.Resolution, *protocol.Orphaned, *protocol.Fate:
		return true
	}
	return false
}

// receiveFromPart ignores what is for a part that a departed creator never made.
func (g *group) receiveFromPart(address protocol.Address, message protocol.Message) error {
	switch message := message.(type) {
	case *protocol.Orphaned:
		return g.decideOrphan(address.Partition, *message)
	case *protocol.Fate:
		return g.settleOrphan(address.Partition, message.Numbered)
	}
	id := idOf(address.Key, address.Partition)
	h := g.shards[id]
	if h == nil {
		if g.epoch != nil {
			g.epoch.answerForMissing(address.Key, message)
		}
		return nil
	}
	if _, drops := message.(*protocol.Drop); drops {
		h.drop()
		delete(g.shards, id)
		return nil
	}
	defer g.passFences()
	return h.step(shard.Event{Body: message})
}

func (g *group) receiveFromMember(sender int, address protocol.Address, message protocol.Message) error {
	switch message := message.(type) {
	case *protocol.Declare, *protocol.Commit, *protocol.Release:
		return g.stepDirectory(sender, address.Ticket, message)
	case *protocol.Create:
		return g.create(address.Partition, message.Layout)
	case *protocol.PutBlock, *protocol.Publish, *protocol.Numbered:
		return g.receiveFromPublisher(sender, address, message)
	case *protocol.EndStep:
		g.endStep(sender, message.Step)
	case *protocol.Fence:
		return g.fence(sender, address.Ticket, message)
	case *protocol.Reserve, *protocol.Admit:
		return g.join(sender, address.Ticket, message)
	case *protocol.Command:
		g.server.program.command(g, sender, address.Ticket, message)
	case *protocol.Failure:
		g.fail(message.Cause)
	default:
		if h := g.shards[idOf(address.Key, address.Partition)]; h != nil {
			return h.receive(sender, address.Ticket, message)
		}
		// An Inquire may overtake a key's Create. A Drop may overtake a member's last words, or a lost creator's.
		switch message.(type) {
		case *protocol.Inquire, *protocol.Detach, *protocol.Taken, *protocol.Fill, *protocol.Confirm:
		default:
			return wire.Malformed("a frame is for key %d, which partition %d does not hold", address.Key, address.Partition)
		}
	}
	return nil
}

func (g *group) create(partition int, layout *protocol.Layout) error {
	id, index := idOf(layout.ID, partition), layout.PartIn(partition)
	unknown := func(part placement.Part) bool { return part.Partition >= len(g.routes.Primaries) }
	h := &hosted{group: g, partition: partition}
	switch {
	case g.shards[id] != nil && g.epoch != nil:
		return nil // An earlier epoch made it.
	case index < 0 || !g.owns(partition) || g.shards[id] != nil || slices.ContainsFunc(layout.Parts, unknown):
		return wire.Malformed("key %s has no new part in partition %d here", layout.Name, partition)
	case g.epoch == nil:
		h.shard = shard.New(g.Group, layout, index)
	default:
		h.copy = shard.NewCopy(g.epoch.copies.workspace, layout, index)
		h.shard = shard.Lead(g.Group, h.copy)
		g.epoch.proposeMessage(h, &protocol.Create{Layout: layout})
	}
	g.shards[id] = h
	return nil
}

// pruneActive drops the idle shards that come before the first busy ones. Only the end of a step empties the list, so
// in a program that has no steps it would come to hold every key.
func (g *group) pruneActive() {
	busy := 0
	g.active = slices.DeleteFunc(g.active, func(h *hosted) bool {
		if busy < mostInspected {
			h.active = h.shard.Active()
		}
		if h.active {
			busy++
		}
		return !h.active
	})
}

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
		if loss := site.Loop.Banned(server); loss != nil && g.epoch == nil {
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
	g.findOrphans()
	g.passFences()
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
	g.postToPartition(key.ID, key.Parts[part].Partition, message)
}

func (g *group) postToPartition(key uint32, partition int, message protocol.Message) {
	primary := g.routes.Primaries[partition]
	var frame wire.Frame
	g.server.posts.Encode(&frame, wire.ServiceKeyServer, g.address(protocol.Address{Key: key, Partition: partition}), message)
	g.server.site.Loop.PeerAt(primary.Node, primary.Loop).Post(&frame)
}

func (g *group) address(within protocol.Address) protocol.Address {
	within.Group, within.Epoch = g.id, g.routes.Epoch
	return within
}

// fail ends a group whose values this loop can no longer vouch for.
func (g *group) fail(cause error) {
	if g.epoch != nil {
		g.epoch.copies.fail(cause)
	} else if g.failure == nil {
		g.announceFailure(failureOn(g.server.site, cause))
	}
}

func failureOn(site *node.Site, cause error) error {
	return fmt.Errorf("the server on %s failed: %w", site.Describe(site.Node.ID), cause)
}

func (g *group) announceFailure(failure error) {
	g.failure = failure
	for member := range g.members {
		g.post(member, protocol.Address{}, &protocol.Failure{Cause: g.failure})
	}
}

func (g *group) free() {
	g.active = nil
	for _, h := range g.shards {
		h.free()
	}
	for _, part := range g.published {
		part.Free()
	}
	for i := range g.members {
		g.members[i].departed()
	}
}
