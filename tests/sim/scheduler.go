package sim

import (
	"encoding/json"
	"errors"

	"github.com/gradwire/gradwire/core/cluster"
)

// scheduler drives the real one, as package control does. A process's session is its pid.
type scheduler struct {
	*process
	logic *cluster.Scheduler
	nodes map[cluster.Session]*node
	// closed has the sessions that have ended, and departed those that have left the store in any way.
	closed, departed map[cluster.Session]bool
	dissolved        bool
}

// control prints a message.
type control cluster.Message

func (c control) String() string {
	c.Roster, c.Charter, c.Group = nil, nil, 0
	text, _ := json.Marshal(c)
	return string(text)
}

func (w *world) startScheduler() {
	s := &scheduler{process: w.spawn("scheduler"), logic: cluster.NewScheduler(w.size, -1),
		nodes: map[cluster.Session]*node{}, closed: map[cluster.Session]bool{}, departed: map[cluster.Session]bool{}}
	w.scheduler, s.linkBroken = s, s.disconnect
	s.after(joinTimeout, func() {
		s.logic.Abort(errors.New("not everyone joined"))
		s.flush()
	})
}

func (s *scheduler) disconnect(peer *process) {
	if session := cluster.Session(peer.pid); !s.closed[session] {
		s.closed[session], s.departed[session] = true, true
		s.logic.Disconnected(session, "its connection ended")
		s.flush()
	}
}

func (s *scheduler) receive(from *node, message cluster.Message) {
	session := cluster.Session(from.pid)
	// Whoever came after the store had dissolved would begin another, which is a different run.
	if message.Kind == cluster.Join && (s.closed[session] || s.dissolved) {
		return
	}
	s.nodes[session] = from
	s.departed[session] = s.departed[session] || message.Kind == cluster.Leave
	if s.logic.Receive(session, message); s.closed[session] {
		s.tally["scheduler hears from a fenced node"]++
		s.require(len(s.logic.Drain()) == 0, "the scheduler acted on a message from %v, which it had dropped", from)
	}
	s.flush()
}

func (s *scheduler) flush() {
	for _, delivery := range s.logic.Drain() {
		to, message := s.nodes[delivery.To], delivery.Message
		switch message.Kind {
		case cluster.Welcome:
			to.node, to.incarnation = message.Node, message.Roster.Contacts[message.Node].Incarnation
			s.checkSeat(to)
		case cluster.Passed:
			s.checkAttendance(message)
		case cluster.Dissolved:
			s.dissolved = true
		}
		s.send(to.process, control(message), func() { to.hear(message) })
	}
}
