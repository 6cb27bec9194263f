package sim

import (
	"maps"
	"slices"
	"time"

	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/scheduler/quorum"
)

// seat is one voter, and the sessions that it serves while it leads.
type seat struct {
	*process
	all     *voters
	voter   *quorum.Voter
	founder bool
	slowest time.Duration // of its packets

	tookOffice int // the event
	served     map[quorum.ID]*served
	opening    map[quorum.ID]*client
	flushDue   bool
}

// served is a session at one leader.
type served struct {
	// proposed counts the session's messages that the leader has, and given those that it has for the session.
	proposed, given int
	silence         int // in ticks
}

func (v *voters) newSeat(p *process, voter *quorum.Voter) *seat {
	s := &seat{process: p, all: v, voter: voter, slowest: pick(v.world, time.Millisecond, 5*time.Millisecond, 20*time.Millisecond),
		served: map[quorum.ID]*served{}, opening: map[quorum.ID]*client{}}
	v.seats = append(v.seats, s)
	return s
}

// step gives the voter an input, and performs its effects.
func (s *seat) step(input func()) {
	if s.frozen {
		s.postponed = append(s.postponed, func() { s.step(input) })
	}
	if s.frozen || s.exited {
		return
	}
	input()
	for _, effect := range s.voter.Drain() {
		s.perform(effect)
	}
	if s.voter.Serving() && s.voter.Scheduler().HasNews() && !s.flushDue && !s.all.over() {
		s.flushDue = true
		s.schedule(s.upTo(2*s.slowest), func() {
			s.step(func() {
				s.flushDue = false
				s.voter.Flush()
			})
		})
	}
}

func (s *seat) perform(effect quorum.Effect) {
	switch effect := effect.(type) {
	case quorum.Packet:
		s.all.carry(s, effect)
	case quorum.Reconfigured:
		if effect.Membership.Version > s.all.membership.Version {
			s.log("the voters are now %v", effect.Membership.Members)
			s.all.membership = effect.Membership
			s.assess()
		}
	case quorum.Serving:
		s.takeOffice(effect.Sessions)
	case quorum.Deposed:
		s.log("%v leads no more", s)
		s.abandonSessions()
	case quorum.Opened:
		s.opened(effect.Session)
	case quorum.Confirmed:
		if c := s.all.byID[effect.Session]; c != nil {
			c.confirmed = max(c.confirmed, int(effect.Count))
		}
	case quorum.Output:
		for _, id := range effect.To {
			s.give(id, effect.Body)
		}
	case quorum.Ended:
		delete(s.served, effect.Session)
		if c := s.all.byID[effect.Session]; c != nil && c.at == s {
			c.news.hangUp(false, func() { c.drop(effect.Cause) })
		}
	}
}

func (s *seat) takeOffice(sessions []quorum.Inherited) {
	s.log("%v leads the scheduler", s)
	s.tookOffice = s.events
	for other := range s.severed { // Changes of leader can let a voter outlive its own outage.
		other.suspect = true
	}
	for _, each := range sessions {
		s.served[each.ID] = &served{proposed: int(each.Received), given: int(each.Acknowledged), silence: each.Silent}
		if c := s.all.byID[each.ID]; c != nil {
			s.require(int(each.Received) >= c.confirmed || s.all.over(), "%v has lost messages of %v that had taken effect", s, c)
			c.confirmed = max(c.confirmed, int(each.Received))
		}
	}
	// A newcomer's welcome must be seen before a map that names it.
	for _, each := range slices.Backward(sessions) {
		for _, body := range each.Outbox {
			s.give(each.ID, body)
		}
	}
	if !s.all.over() {
		s.tally["scheduler has a new leader"]++
	}
}

func (s *seat) abandonSessions() {
	for _, c := range s.all.clients {
		if c.at == s {
			line := c.line
			c.news.hangUp(s.crashed, func() { c.detach(line) })
		}
	}
	clear(s.served)
	clear(s.opening)
}

func (s *seat) open(c *client) {
	s.step(func() {
		if id := s.voter.Open(); id != 0 {
			s.opening[id] = c
		}
	})
}

func (s *seat) opened(id quorum.ID) {
	s.served[id] = new(served)
	c := s.opening[id]
	delete(s.opening, id)
	if c == nil || c.id != 0 {
		return // its process has tried elsewhere, so the next tick ends it
	}
	c.id = id
	s.all.byID[id] = c
	if s.founder && c.process == s.process {
		s.voter.Seat(id, c.address())
	} else if c.role == config.Scheduler {
		s.all.newSeat(c.process, quorum.NewRecruit(id, s.all.segmentBytes))
	}
	c.attach(s)
}

func (s *seat) give(id quorum.ID, body []byte) {
	c, session := s.all.byID[id], s.served[id]
	if c == nil || session == nil {
		return
	}
	c.record(session.given, body)
	if c.at == s {
		c.pass(session.given)
	}
	session.given++
}

// receive takes the client's next message, unless an earlier connection brought it.
func (s *seat) receive(c *client, number int) {
	if session := s.served[c.id]; session != nil && session.proposed == number {
		session.proposed++
		s.step(func() { s.voter.Receive(c.id, uint64(number), c.sent[number]) })
	}
}

func (s *seat) tick() {
	s.step(func() {
		s.voter.Tick()
		for _, id := range slices.Sorted(maps.Keys(s.served)) {
			s.watch(id)
		}
	})
}

func (s *seat) watch(id quorum.ID) {
	c, session := s.all.byID[id], s.served[id]
	session.silence++
	switch {
	case c == nil, c.closed && c.at != s && s.reaches(c.process):
		s.voter.End(id, "its process ended")
	case c.at == s && !c.frozen && !c.exited && s.reaches(c.process):
		session.silence = 0
		s.voter.Acknowledge(id, uint64(min(c.received, session.given)))
	case session.silence >= silentTicks:
		s.voter.End(id, "it was silent")
	}
}

func (p *process) reaches(other *process) bool { return !p.cutFrom[other] && !p.severed[other] }
