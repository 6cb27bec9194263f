package collective

import (
	"cmp"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective/schedule"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/wire"
)

// One core cannot send, seal, open and fold what a fast card carries. So a large transfer between hosts is spread over
// lanes: loop k of each node runs the same plan on its own part of every segment, with loop k of the others.
//
// Loop 0 starts and stops the other lanes under their locks, which it may take outside a frame's handler. They may not
// take its lock, so each reports its end in a frame. Loop 0's transfer counts that frame among those that it waits for.

// laneService is the collectives of a loop other than the first.
type laneService struct {
	site    *node.Site
	service *Service
	lanes   map[uint64]*lane // by group
}

// Spread implements node.Spreader.
func (s *Service) Spread(site *node.Site) node.Service {
	other := &laneService{site: site, service: s, lanes: map[uint64]*lane{}}
	s.others = append(s.others, other)
	site.Loop.Handle(wire.ServiceCollective, other.handle)
	return other
}

func (s *laneService) lane(id uint64) *lane {
	if s.lanes[id] == nil {
		made := s.service.newLane(s.site, id)
		made.failed = func(cause error) {
			made.abandoned = true
			made.reportEnd(0, cause)
		}
		s.lanes[id] = &made
	}
	return s.lanes[id]
}

func (s *laneService) handle(from *loop.Peer, frame *wire.Frame) error {
	switch {
	case !isData(frame):
		return wire.Malformed("a collective's frame of kind %d came to loop %d", frame.Kind, s.site.Loop.Index)
	case s.site.IsDissolved(frame.Group):
		return nil
	}
	return s.lane(frame.Group).takeData(from, frame)
}

// Departed implements node.Service. Loop 0 decides what a departure means.
func (s *laneService) Departed(uint64) {}

// Dissolved implements node.Service. Loop 0 hears first, and has stopped the lane if it ever started it.
func (s *laneService) Dissolved(id uint64) { delete(s.lanes, id) }

// run has the transfer follow a plan, with the other loops if they are to take part.
func (g *Group) run(t *transfer, plan *schedule.Plan, inputs, outputs []tensor.Tensor) {
	steps, lanes := plan.Steps(g.peers.self), plan.Lanes(g.peers.loops)
	t.climbs, t.aheadBytes = plan.Climbs, aheadBytes/lanes
	for index := 1; index < lanes; index++ {
		parts := plan.Lane(steps, index, lanes)
		if len(parts) == 0 {
			continue
		}
		t.unfinished++
		g.node.Loop.Defer(func() {
			if !g.abandoned {
				g.lanesUsed = max(g.lanesUsed, index)
				other := g.service.others[index-1]
				other.site.Loop.Do(func() { other.lane(g.id).share(t, parts, g.peers.nodes, inputs, outputs) })
			}
		})
	}
	t.follow(plan.Lane(steps, 0, lanes), g.peers.nodes, inputs, outputs)
}

// share starts this lane's part of a transfer. It needs loop 0's lock too.
func (l *lane) share(whole *transfer, parts []schedule.Step, nodes []int, inputs, outputs []tensor.Tensor) {
	if l.abandoned {
		return // Its report of a failure is on its way.
	}
	ticket := whole.header.Ticket
	t := &transfer{lane: l, terms: whole.terms, routes: map[int]*route{}}
	t.finished = func() {
		delete(l.running, ticket)
		l.reportEnd(ticket, nil)
	}
	l.running[ticket] = t
	whole.shares = append(whole.shares, t)
	t.follow(parts, nodes, inputs, outputs)
	t.progress(0)
	l.replayEarly(l.takeData)
}

func (l *lane) reportEnd(ticket uint64, failure error) {
	own := l.site.Loop
	own.Peer(own.Node).Post(&wire.Frame{Header: l.header(kindLaneEnded, ticket), Meta: wire.Fields(nil).Failure(failure)})
}

func (g *Group) takeLaneEnd(from *loop.Peer, frame *wire.Frame) error {
	reader := wire.Read(frame.Meta)
	switch failure := cmp.Or(reader.Failure(), reader.Err()); {
	case from.ID != g.node.ID || failure == nil && g.running[frame.Ticket] == nil:
		return wire.Malformed("the end of a lane that was never started")
	case failure != nil:
		g.fail(failure)
	default:
		g.running[frame.Ticket].progress(1)
	}
	return nil
}

// stopLanes takes the caller's memory back from the other loops and their links. A frame's handler must not call it.
func (g *Group) stopLanes() {
	for _, other := range g.service.others[:g.lanesUsed] {
		other.site.Loop.Do(func() {
			other.lane(g.id).stop()
			other.site.Loop.Reclaim()
		})
	}
	g.lanesUsed = 0
}
