package server

import (
	"maps"
	"slices"

	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/replica"
	"github.com/gradwire/gradwire/kvstore/server/directory"
	"github.com/gradwire/gradwire/kvstore/shard"
)

// phase is how far a loop has got with an epoch.
type phase int

const (
	// gathering waits for the logs, and for each member that the map lists to resume or depart.
	gathering phase = iota
	// resolving waits for the shards to settle what earlier epochs left undecided.
	resolving
	// serving takes the members' messages.
	serving
)

// epoch is a loop's service of a replicated group while no primary changes. Failover, joining and draining all end it,
// and the next is built from what is committed and from what the members send again.
type epoch struct {
	copies *copies
	number uint32
	routes Routes
	led    []int // the partitions whose primary this loop is
	phase  phase
	// group is nil while it is gathering, and once it has ended.
	group *group

	// These are by node ID. The listed members that have yet to resume, and to finish their replay.
	unresumed, replaying map[int]bool
	resumed              map[int]resumption
	// early has the work for the other parts' messages, until there are shards.
	early []func()
	// unresolved counts shards.
	unresolved int
	// afterReplay is the work that must see every push that was sent in earlier epochs.
	afterReplay []func()
}

type resumption struct {
	peer *loop.Peer
	*protocol.Resume
}

func newEpoch(c *copies, m *scheduler.Map) *epoch {
	e := &epoch{copies: c, number: m.Epoch, routes: RoutesOf(m), unresumed: map[int]bool{}, resumed: map[int]resumption{}}
	site := c.server.site
	for number, primary := range e.routes.Primaries {
		if primary == (scheduler.Copy{Node: site.Node.ID, Loop: site.Loop.Index}) {
			e.led = append(e.led, number)
		}
	}
	for _, member := range m.Members {
		e.unresumed[member] = true
	}
	e.replaying = maps.Clone(e.unresumed)
	e.forgetDeparted()
	return e
}

// end may be called on nil.
func (e *epoch) end() {
	if e != nil && e.group != nil {
		e.group.free()
		e.group = nil
	}
}

func (e *epoch) receive(from *loop.Peer, address protocol.Address, message protocol.Message) error {
	if resume, resumes := message.(*protocol.Resume); resumes {
		return e.resume(from, protocol.Clone(resume).(*protocol.Resume))
	}
	if e.group != nil {
		return e.group.receive(from, address, message)
	}
	if isFromPart(message) {
		message = protocol.Clone(message)
		e.early = append(e.early, func() { _ = e.group.receive(from, address, message) })
	}
	return nil
}

func (e *epoch) resume(from *loop.Peer, resume *protocol.Resume) error {
	site := e.copies.server.site
	if err := checkSpec(site, &resume.GroupSpec); err != nil {
		return err
	}
	if !slices.Contains(resume.Members, from.ID) {
		return wire.Malformed("a greeting came from outside its group")
	}
	switch {
	case site.Vacated(e.copies.id, from.ID):
	case e.phase == serving:
		return e.admit(resumption{from, resume})
	default:
		e.resumed[from.ID] = resumption{from, resume}
		delete(e.unresumed, from.ID)
		e.advance()
	}
	return nil
}

func (e *epoch) forgetDeparted() {
	departed := func(member int) bool { return e.copies.server.site.Vacated(e.copies.id, member) }
	maps.DeleteFunc(e.unresumed, func(member int, _ bool) bool { return departed(member) })
	maps.DeleteFunc(e.replaying, func(member int, _ bool) bool { return departed(member) })
	for _, own := range e.resumptions() {
		if !departed(own.peer.ID) {
			continue
		}
		delete(e.resumed, own.peer.ID)
		// It may be replaced before the loop serves, and looks for departures.
		if g := e.group; g != nil && g.Elastic && g.directory != nil {
			g.perform(g.directory.Forget(g.positions[own.peer.ID]))
		}
	}
}

func (e *epoch) departed() {
	e.forgetDeparted()
	if e.phase == serving {
		e.group.findDeparted()
	}
	e.advance()
}

// advance goes on to each phase whose wait is over. It must not be called during a shard's step.
func (e *epoch) advance() {
	unready := func(number int) bool { return !e.copies.log.IsReady(number) }
	if e.phase == gathering && len(e.unresumed) == 0 && len(e.resumed) > 0 && !slices.ContainsFunc(e.led, unready) {
		e.rebuild()
	}
	if e.phase == resolving && e.group != nil && (e.unresolved == 0 || e.group.failure != nil) {
		e.serve()
	}
	for len(e.replaying) == 0 && len(e.afterReplay) > 0 && e.group != nil {
		work := e.afterReplay[0]
		e.afterReplay = e.afterReplay[1:]
		work()
	}
}

func (e *epoch) resumptions() (all []resumption) {
	for _, member := range slices.Sorted(maps.Keys(e.resumed)) {
		all = append(all, e.resumed[member])
	}
	return all
}

// rebuild makes a shard of every part that this loop leads.
func (e *epoch) rebuild() {
	c, all := e.copies, e.resumptions()
	g := newGroup(c.server, c.id, all[0].GroupSpec, e.routes)
	e.group, e.phase = g, resolving
	g.epoch, g.failure = e, c.failure
	g.Epoch, g.Resumed = e.number, map[protocol.Session]bool{}
	for _, own := range all {
		g.Resumed[protocol.Session{Member: g.positions[own.peer.ID], Incarnation: own.Incarnation}] = true
	}
	for _, number := range e.led {
		for key, part := range c.partition(number).parts {
			g.shards[idOf(key, number)] = &hosted{group: g, partition: number, copy: part, shard: shard.Lead(g.Group, part), unresolved: true}
		}
	}
	e.unresolved = len(g.shards)
	g.notifyAll(0, shard.Recover{})
	if g.owns(protocol.DirectoryPartition) {
		e.restoreDirectory()
	}
	for _, work := range e.early {
		work()
	}
	e.early = nil
}

func (e *epoch) restoreDirectory() {
	g := e.group
	gone := func(session protocol.Session) bool { return g.Elastic && !g.Resumed[session] }
	catalog := &e.copies.partition(protocol.DirectoryPartition).catalog
	restored, effects, err := directory.Restore(catalog, placement.SpreadMap(len(e.routes.Primaries), len(g.Servers)), g, g.Async, gone)
	if err != nil {
		g.fail(err)
		return
	}
	g.directory = restored
	g.perform(effects)
}

// resolved follows the end of a shard's doubts, or of the shard.
func (e *epoch) resolved(h *hosted) {
	if !h.unresolved {
		return
	}
	h.unresolved = false
	e.unresolved--
	if e.unresolved == 0 {
		e.copies.server.site.Loop.Defer(e.advance)
	}
}

// serve rebuilds the membership, and lets the members replay.
func (e *epoch) serve() {
	g := e.group
	e.phase = serving
	g.dropReplacements()
	for _, own := range e.resumptions() {
		if err := e.admit(own); err != nil {
			own.peer.Break(err)
		}
	}
	clear(e.resumed)
	for _, number := range e.led {
		for member, step := range e.copies.partition(number).lastSteps {
			if g.members[member].peer == nil {
				g.Membership.End(member, step)
			}
		}
	}
	e.dropVacant()
	g.findDeparted()
	g.notifyAll(0, shard.Recovered{})
}

// dropVacant drops the members that had gone before this epoch. The new shards and directory hold nothing of theirs,
// so they are not told, which would take a step of every shard for each rank that a job may yet grow to.
func (e *epoch) dropVacant() {
	g := e.group
	for position, node := range g.Members {
		if g.Elastic && g.members[position].peer == nil && g.server.site.Vacated(g.id, node) {
			g.members[position].departed()
			g.Membership.Drop(position)
		}
	}
}

// admit is greet for a member that has resumed.
func (e *epoch) admit(own resumption) error {
	g := e.group
	if err := g.greet(own.peer, &own.Greet); err != nil {
		return err
	}
	position := g.positions[own.peer.ID]
	if g.members[position].peer != own.peer {
		return nil
	}
	if own.Joined && !g.Membership.Present(position) {
		g.Membership.Restore(position, own.From)
	}
	g.Membership.Begin(own.Step)
	g.post(position, protocol.Address{}, new(protocol.Replay))
	return nil
}

// receiveFromMember takes the messages that a group with one copy lacks, or treats otherwise.
func (e *epoch) receiveFromMember(sender int, address protocol.Address, message protocol.Message) (handled bool) {
	g := e.group
	switch message := message.(type) {
	case *protocol.Replayed:
		g.endStep(sender, message.Step)
		delete(e.replaying, g.Members[sender])
		e.advance()
	case *protocol.Leave:
		committed := countDown(len(e.led), g.replier(sender, address.Ticket))
		for _, number := range e.led {
			e.copies.log.Propose(number, replica.Record{Object: lastStepsObject, Meta: encodeLastSteps(map[int]uint32{sender: message.Step})}, committed)
		}
	case *protocol.Discard:
		discard, peer := *message, g.members[sender].peer
		e.onceReplayed(func() {
			if h := g.shards[idOf(address.Key, address.Partition)]; h != nil && g.members[sender].peer == peer {
				_ = h.step(shard.Event{Member: sender, Ticket: address.Ticket, Body: &discard})
			}
		})
	default:
		return false
	}
	return true
}

func (e *epoch) onceReplayed(work func()) {
	e.afterReplay = append(e.afterReplay, work)
	e.advance()
}

// settle calls then once every shard has committed what it has queued.
func (e *epoch) settle(then func()) {
	active := slices.Clone(e.group.active)
	settled := countDown(len(active)+1, then)
	for _, h := range active {
		h.settling.Push(settled)
		h.notify(0, shard.Settle{})
	}
	settled()
}

// countDown returns a function whose count-th call is one of then.
func countDown(count int, then func()) func() {
	return func() {
		count--
		if count == 0 {
			then()
		}
	}
}

// propose takes a shard's record. The shard hears of its commit if it is still there.
func (e *epoch) propose(h *hosted, record shard.Record) {
	object := firstKeyObject + uint64(h.shard.Layout().ID)
	e.copies.log.Propose(h.partition, replica.Record{Object: object, Meta: record.Meta, Payload: record.Payload}, h)
}

func (e *epoch) proposeMessage(h *hosted, message protocol.Message) {
	record, err := shard.NewRecord(e.group.Pool, message)
	if err != nil {
		e.group.fail(err)
		return
	}
	e.propose(h, record)
}

// answerForMissing speaks for a part that was never made, or has been dropped, so that no other waits for it.
func (e *epoch) answerForMissing(key uint32, message protocol.Message) {
	var asker int
	var answer protocol.Message
	switch message := message.(type) {
	case *protocol.Doubt:
		asker, answer = message.Partition, new(protocol.Resolution)
	case *protocol.Poll:
		asker, answer = message.Partition, new(protocol.Standing)
	default:
		return
	}
	if asker < len(e.routes.Primaries) {
		e.group.postToPartition(key, asker, answer)
	}
}
