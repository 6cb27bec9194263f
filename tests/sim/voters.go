package sim

import (
	"slices"
	"strconv"
	"time"

	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/scheduler/quorum"
)

const (
	tick = time.Second / quorum.ElectionTicks
	// silentTicks is the peer timeout.
	silentTicks = int(peerTimeout / tick)
)

// voters is the control plane of a job whose scheduler is replicated. Each voter is a quorum.Voter.
type voters struct {
	*world
	seats      []*seat
	clients    []*client
	byID       map[quorum.ID]*client
	membership quorum.Membership // the latest that any has applied
	decoded    map[*byte]scheduler.Message
	// segmentBytes is small in some jobs, so that a voter which falls behind needs a snapshot.
	segmentBytes int

	// Ticks and heartbeats would never let a job rest, so they stop once they have been all that happens for a while.
	ticking       bool
	packets, calm int
}

func newVoters(host *process, logic *scheduler.Scheduler) *voters {
	v := &voters{world: host.world, byID: map[quorum.ID]*client{}, decoded: map[*byte]scheduler.Message{}}
	v.segmentBytes = pick(v.world, 1<<10, quorum.SegmentBytes)
	founder := v.newSeat(host, quorum.NewFounder(logic, v.segmentBytes))
	founder.founder = true
	if host.role == config.Scheduler {
		v.standBy(host)
	}
	v.wake()
	return v
}

// standBy connects a process that is a scheduler and no node.
func (v *voters) standBy(p *process) {
	p.session = &session{process: p}
	if !v.connect(p.session) {
		p.exit()
		return
	}
	c := v.clientOf(p)
	c.sendNote(quorum.Note{Kind: quorum.Standby, Host: strconv.Itoa(p.host)})
}

func (v *voters) connect(s *session) bool {
	if v.over() || v.doomed {
		return false
	}
	c := &client{session: s, all: v}
	s.channel = c
	v.clients = append(v.clients, c)
	c.search()
	return true
}

// restart starts another scheduler in the place of a dedicated one.
func (v *voters) restart() { v.standBy(v.newProcess(config.Scheduler, config.Unset)) }

// clientOf is the process's latest, or nil.
func (v *voters) clientOf(p *process) *client {
	for _, c := range slices.Backward(v.clients) {
		if c.process == p {
			return c
		}
	}
	return nil
}

func (v *voters) seatOf(p *process) *seat {
	if at := slices.IndexFunc(v.seats, func(s *seat) bool { return s.process == p }); at >= 0 {
		return v.seats[at]
	}
	return nil
}

func (v *voters) logic() *scheduler.Scheduler {
	for _, s := range v.seats {
		if ended, _ := s.voter.Scheduler().Outcome(); ended {
			return s.voter.Scheduler()
		}
	}
	return v.seats[0].voter.Scheduler()
}

func (v *voters) over() bool {
	ended, _ := v.logic().Outcome()
	return ended
}

// leader is the one that took office last, if it still holds it.
func (v *voters) leader() *process {
	last := slices.MaxFunc(v.seats, func(a, b *seat) int { return a.tookOffice - b.tookOffice })
	if last.exited || !last.voter.Serving() {
		return nil
	}
	return last.process
}

// needsAnyOf asks for a majority by the account of each voter, since they learn of a change at different times.
func (v *voters) needsAnyOf(gone func(*process) bool) bool {
	lacksMajority := func(membership quorum.Membership) bool {
		balance := 0
		for _, member := range membership.Members {
			if member.Votes && gone(v.byID[member.ID].process) {
				balance--
			} else if member.Votes {
				balance++
			}
		}
		return membership.Version > 0 && balance <= 0
	}
	if v.membership.Version == 0 {
		return gone(v.seats[0].process)
	}
	return lacksMajority(v.membership) || slices.ContainsFunc(v.membership.Members, func(member quorum.Member) bool {
		s := v.seatOf(v.byID[member.ID].process)
		return member.Votes && !s.exited && !gone(s.process) && lacksMajority(s.voter.Membership())
	})
}

// letsGo has a voter wait for its successor, or at the job's end for the others to have their last messages.
func (v *voters) letsGo(p *process) bool {
	s, c := v.seatOf(p), v.clientOf(p)
	if s == nil || c.ended {
		return true
	}
	if !c.retiring {
		c.retiring = true
		c.sendNote(quorum.Note{Kind: quorum.Retire})
	}
	if v.over() {
		return c.waited > 2*silentTicks || !slices.ContainsFunc(v.clients, func(other *client) bool { return other.isLive() && !other.retiring })
	}
	_, member := c.membership.Find(c.id)
	return !member && !s.voter.Serving() || s.voter.Indispensable() || c.waited > 2*silentTicks
}

func (v *voters) processEnded(p *process) {
	if c := v.clientOf(p); c != nil {
		c.Close()
	}
	if s := v.seatOf(p); s != nil {
		s.abandonSessions()
	}
}

func (v *voters) wake() {
	v.calm = 0
	if !v.ticking {
		v.ticking = true
		v.schedule(tick, v.tick)
	}
}

func (v *voters) tick() {
	const calmTicks = 6
	v.calm++
	if len(v.heap) > v.packets || !v.isSettled() {
		v.calm = 0
	}
	v.ticking = v.calm < calmTicks
	if !v.ticking {
		return
	}
	for _, s := range v.seats {
		if !s.exited && !s.frozen {
			s.tick()
		}
	}
	for _, c := range v.clients {
		if c.isLive() {
			c.tick()
		}
	}
	v.schedule(tick, v.tick)
}

// isSettled reports whether every live process is up to date with one leader, which has nobody left to drop or replace.
func (v *voters) isSettled() bool {
	if !slices.ContainsFunc(v.clients, (*client).isLive) {
		return true
	}
	leader := v.seatOf(v.leader())
	if leader == nil || leader.frozen {
		return false
	}
	unsettled := func(c *client) bool {
		if !c.isLive() {
			return leader.served[c.id] != nil
		}
		return c.at != leader || c.silence > 0 || c.retiring || c.received < len(c.given) || c.confirmed < len(c.sent)
	}
	return !slices.ContainsFunc(v.clients, unsettled) &&
		!slices.ContainsFunc(v.membership.Members, func(member quorum.Member) bool { return !member.Votes || !v.byID[member.ID].isLive() })
}

// carry loses, repeats and reorders packets, as connections that come and go can.
func (v *voters) carry(from *seat, sent quorum.Packet) {
	to := v.seatOf(v.byID[sent.To].process)
	copies := pick(v.world, 0, 2)
	if !v.oneIn(16) {
		copies = 1
	}
	for range copies {
		v.packets++
		v.schedule(v.upTo(from.slowest), func() {
			v.packets--
			switch {
			case to.cutFrom[from.process]:
			case to.exited:
				from.step(func() { from.voter.Refused(sent.To) })
			default:
				to.step(func() {
					err := to.voter.Step(sent.Body)
					v.require(err == nil, "%v refuses a packet: %v", to, err)
				})
			}
		})
	}
}
