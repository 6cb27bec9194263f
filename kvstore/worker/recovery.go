package worker

import (
	"maps"
	"slices"

	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/server"
)

// phase is how far a store has got with an epoch. One that has a single copy is always live.
type phase int

const (
	live phase = iota
	// resuming sends nothing, until every loop has rebuilt its shards.
	resuming
	// replaying sends again what is not committed. The end of a step and roll calls wait, since they would overtake that.
	replaying
)

// recovery is what lets a replicated store go on in a new epoch, whose loops know only what is committed.
type recovery struct {
	phase phase
	// unready counts the loops that are still rebuilding, and unsent the channels that are still replaying.
	unready, unsent int
	// from is the step at which a replacement joined.
	from    uint32
	servers []int

	// requests has every kept request, by ticket.
	requests  map[uint64]*kept
	keptBytes int
	// uncommitted has those that will commit with no help from other members: all but declarations and pushes to rounds.
	uncommitted tally
	closing     closing
}

// Remapped implements node.MapWatcher.
func (c attachment) Remapped(uint64) {
	if c.abandoned || c.recovery.closing.finished {
		return
	}
	current := c.Node.Map(c.Group)
	c.recovery.servers = current.Servers()
	if c.links.routes.Epoch != protocol.EpochOnWire(current.Epoch) && (c.links.routed() || slices.Contains(current.Members, c.Node.ID)) {
		c.beginEpoch()
	}
}

func (s *Store) eachChannel(visit func(*channel)) {
	for _, id := range slices.Sorted(maps.Keys(s.placed)) {
		for key, i := s.placed[id], 0; i < len(key.channels); i++ {
			visit(&key.channels[i])
		}
	}
}

func (s *Store) beginEpoch() {
	r, current := &s.recovery, s.Node.Map(s.Group)
	r.phase = resuming
	r.servers = current.Servers()
	r.closing.attempt++
	s.links.route(server.RoutesOf(current), &protocol.Resume{Greet: s.links.greet(), Joined: !s.observing(), From: r.from, Step: s.step})
	r.unready = len(s.links.everyLoop())
	s.eachChannel(func(c *channel) {
		c.dropResent()
		c.stream.Close()
		c.bind()
	})
}

// loopReady takes a Replay.
func (s *Store) loopReady() error {
	r := &s.recovery
	if r.phase != resuming {
		return wire.Malformed("a server asked for a replay out of turn")
	}
	r.unready--
	if r.unready > 0 {
		return nil
	}
	r.phase = replaying
	for _, ticket := range slices.Sorted(maps.Keys(r.requests)) {
		if request := r.requests[ticket]; request.channel == nil {
			s.postToDirectory(request)
		}
	}
	r.unsent = 1
	s.eachChannel((*channel).replay)
	s.publisher.sender.replay()
	s.reopenWindows()
	s.replayed()
	return nil
}

// replayed follows the last frame that a channel sends again.
func (s *Store) replayed() {
	r, epoch := &s.recovery, s.links.routes.Epoch
	r.unsent--
	if r.unsent > 0 {
		return
	}
	s.Node.Loop.Defer(func() {
		if s.abandoned || s.links.routes.Epoch != epoch {
			return
		}
		r.phase = live
		s.links.postToEveryLoop(protocol.Address{}, &protocol.Replayed{EndStep: protocol.EndStep{Step: s.EndedSteps}})
		for _, call := range s.rollCalls {
			s.askEveryLoop(call)
		}
		if r.closing.done != nil {
			s.handOver()
		}
	})
}

// closing is a replicated store's last words. A member that has left can send nothing again, and it cannot wait for
// the others to close its rounds. So it has the servers commit its open pushes, and then its last step.
type closing struct {
	done func()
	// attempt is the one that counts. Each epoch drops the deposits of a member that resumes, so it makes them again.
	attempt  int
	finished bool
}

func (s *Store) handOver() {
	r := &s.recovery
	r.closing.attempt++
	attempt := r.closing.attempt
	current := func(next func()) func() {
		return func() {
			if r.closing.attempt == attempt && !r.closing.finished && !s.abandoned {
				next()
			}
		}
	}
	finish := current(func() {
		r.closing.finished = true
		r.closing.done()
	})
	leave := current(func() {
		if s.Elastic || s.EndedSteps == 0 {
			finish()
		} else {
			s.callRoll(&rollCall{message: &protocol.Leave{EndStep: protocol.EndStep{Step: s.EndedSteps}}, done: finish})
		}
	})
	r.uncommitted.after(current(func() {
		open := false
		s.eachChannel(func(c *channel) { open = open || slices.ContainsFunc(c.kept, (*kept).isOpen) })
		if open && r.phase != live {
			return
		}
		s.eachChannel((*channel).deposit)
		r.uncommitted.after(leave)
	}))
}

// ReplayBytes is the size of the data that a replicated store keeps until it is committed.
func (s *Store) ReplayBytes() (bytes int) {
	s.Node.Loop.Do(func() { bytes = s.recovery.keptBytes })
	return bytes
}
