package cluster

import (
	"slices"

	"github.com/gradwire/gradwire/core/status"
)

// Session identifies one control connection. It is never reused.
type Session int

// Delivery is a message that the scheduler wants sent.
type Delivery struct {
	To      Session
	Message Message
}

type state uint8

const (
	active   state = iota
	finished       // makes no more calls, and serves while it is needed
	gone
	lost
)

type seat struct {
	session    Session
	state      state
	everOpened bool
	failed     bool // it left a group after a failure
	loss       *status.Error
}

// Scheduler is one job's membership. It is not safe for concurrent use.
type Scheduler struct {
	roster Roster
	// host is the node that embeds this scheduler, and so leaves last, or negative.
	host int

	applicants []applicant // until the job has formed
	spansHosts bool
	seats      []seat // by node ID, once it has
	nodes      map[Session]int
	groups     map[uint64]*group

	// elastic is set once any group has been.
	elastic, serverLost, anyFinished bool
	dissolved                        map[uint64]bool // the elastic groups

	ended   bool
	failure error
	outbox  []Delivery
}

// NewScheduler makes the scheduler of a job. host is the ID of the node that embeds it, or negative.
func NewScheduler(size Size, host int) *Scheduler {
	return &Scheduler{roster: Roster{Size: size}, host: host, nodes: map[Session]int{}, groups: map[uint64]*group{},
		dissolved: map[uint64]bool{}}
}

// Drain returns the messages to send, in order.
func (s *Scheduler) Drain() []Delivery {
	deliveries := s.outbox
	s.outbox = nil
	return deliveries
}

// Formed reports whether every node has joined.
func (s *Scheduler) Formed() bool { return s.seats != nil }

// Outcome reports whether the job has ended, and its first failure.
func (s *Scheduler) Outcome() (ended bool, failure error) { return s.ended, s.failure }

// Receive takes a node's message.
func (s *Scheduler) Receive(from Session, message Message) {
	if s.relaySurvey(from, message) {
		return
	}
	node, seated := s.nodes[from]
	if !seated {
		if message.Kind == Join && message.Application != nil {
			s.apply(applicant{from, *message.Application})
		}
		return
	}
	if s.seats[node].state != active || s.ended {
		return
	}
	switch message.Kind {
	case Open:
		s.open(node, message.Group, message.Charter)
	case Leave:
		s.leave(node, message.Group, message.Failure)
	case Arrive:
		s.arrive(node, message)
	case Inquire:
		s.inquire(node, message.Group, message.Text)
	case Reserve:
		s.reserve(node, message.Group)
	case Admit:
		s.admit(node, message.Group, message.Step)
	case Finish:
		s.seats[node].state, s.anyFinished = finished, s.anyFinished || !s.seats[node].failed
		s.broadcast(Message{Kind: Finished, Node: node})
		s.settle()
	}
}

// Disconnected takes the end of a session. cause completes "rank 1 was lost: ...".
func (s *Scheduler) Disconnected(session Session, cause string) {
	node, seated := s.nodes[session]
	if !seated {
		s.withdraw(session, cause)
		return
	}
	delete(s.nodes, session)
	seat := &s.seats[node]
	switch {
	case seat.state == gone || s.ended:
		return
	case node < s.roster.Workers && (seat.everOpened || seat.state == finished) && !s.needed(node):
		// It closed every store and skipped its exit hooks, which harms nobody.
		seat.state, s.anyFinished = gone, s.anyFinished || !seat.failed
		s.broadcast(Message{Kind: Gone, Node: node})
	default:
		failure := status.Errorf(status.PeerLost, "%s was lost: %s", s.roster.Describe(node), cause)
		if s.failure == nil {
			s.failure = failure
		}
		seat.loss, s.serverLost = status.From(failure), s.serverLost || node >= s.roster.Workers
		s.broadcast(Message{Kind: Lost, Node: node, Failure: seat.loss})
		seat.state = lost // after the broadcast, which a frozen node reads if it wakes
	}
	s.settle()
}

// needed reports whether a group has the node as a server, or as a member that has opened it and not left.
func (s *Scheduler) needed(node int) bool {
	for _, group := range s.groups {
		if slices.Contains(group.Servers, node) || group.standing[node] == present && s.seats[node].state == active {
			return true
		}
	}
	return false
}

// settle dissolves the groups that have no member left, then releases the nodes that nobody needs.
func (s *Scheduler) settle() {
	s.settleGroups()
	workers := s.seats[:s.roster.Workers]
	if !slices.ContainsFunc(workers, func(seat seat) bool { return seat.state == active }) {
		if s.ended = true; s.survived() {
			s.failure = nil
		}
		s.broadcast(Message{Kind: Released, Failure: status.From(s.failure)})
		return
	}
	for node := range workers {
		if workers[node].state == finished && node != s.host && !s.needed(node) {
			s.send(node, Message{Kind: Released})
			workers[node].state = gone
			s.broadcast(Message{Kind: Gone, Node: node})
		}
	}
}

func (s *Scheduler) send(node int, message Message) {
	if seat := s.seats[node]; seat.state <= finished {
		s.outbox = append(s.outbox, Delivery{seat.session, message})
	}
}

func (s *Scheduler) broadcast(message Message) {
	for node := range s.seats {
		s.send(node, message)
	}
}
