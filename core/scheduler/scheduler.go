package scheduler

import (
	"cmp"
	"slices"

	"github.com/gradwire/gradwire/core/base/status"
)

// Session identifies one control connection. It is never reused.
type Session int

// Delivery is a message that the scheduler wants sent to each of some sessions.
type Delivery struct {
	To      []Session
	Message Message
}

type state uint8

const (
	active   state = iota
	finished       // makes no more calls, and serves while it is needed
	gone
	lost
	unfilled // a rank that the job may grow to
)

// nodeRecord is what the scheduler knows of a node that has joined.
type nodeRecord struct {
	session    Session
	state      state
	everOpened bool
	failed     bool // it left a group after a failure
	draining   bool // its copies are to move to other nodes
	loss       *status.Error
	cutFrom    []int // the nodes to which its links have broken
}

// vacant reports whether a newcomer may have the node's ID.
func (r nodeRecord) vacant() bool { return r.state >= gone }

// Scheduler is one job's membership. It is not safe for concurrent use.
type Scheduler struct {
	// Encryption is what every Application must have. It is set before the first event.
	Encryption string

	roster Roster
	// host is the node that embeds this scheduler, or negative. It leaves last, unless it drains.
	host int

	applicants applicants
	spansHosts bool
	nodes      []nodeRecord // by node ID, once the job has formed
	cores      []Cores      // likewise
	nodeOf     map[Session]int
	groups     map[uint64]*group

	elastic     bool            // some group has been elastic
	keyed       bool            // some group has had keys
	replicated  bool            // some group has had a map
	programmed  bool            // some server has a custom handler
	stateLost   bool            // with a server, so that the job has failed
	anyFinished bool            // some worker has finished without a failure
	dissolved   map[uint64]bool // the elastic groups that have ended, which a late replacement must not open again

	ended   bool
	failure error
	outbox  []Delivery
	news    news
}

// NewScheduler makes the scheduler of a job. host is the ID of the node that embeds it, or negative.
func NewScheduler(size Size, host int) *Scheduler {
	return &Scheduler{roster: Roster{Size: size}, host: host, nodeOf: map[Session]int{}, groups: map[uint64]*group{},
		dissolved: map[uint64]bool{}, applicants: newApplicants(size)}
}

// Drain returns the messages to send, in order.
func (s *Scheduler) Drain() []Delivery {
	deliveries := s.outbox
	s.outbox = nil
	return deliveries
}

// Formed reports whether every node has joined.
func (s *Scheduler) Formed() bool { return s.nodes != nil }

// Replicated reports whether the job has formed, and is one that keeps several copies of some state. It then stays so.
func (s *Scheduler) Replicated() bool { return s.Formed() && (s.replicated || s.roster.Replicas > 1) }

// Outcome reports whether the job has ended, and its first failure.
func (s *Scheduler) Outcome() (ended bool, failure error) { return s.ended, s.failure }

// Receive takes a node's message.
func (s *Scheduler) Receive(from Session, message Message) {
	if s.relaySurvey(from, message) {
		return
	}
	node, joined := s.nodeOf[from]
	if !joined {
		if message.Kind == Join && message.Application != nil {
			s.apply(applicant{from, *message.Application})
		}
		return
	}
	switch {
	case s.ended || !s.Live(node):
	case message.Kind == Filled:
		s.filled(node, message)
	case message.Kind == Drain:
		s.drain(node)
	case message.Kind == Cut:
		s.cut(node, message)
	case message.Kind == Unreachable:
		s.accuse(node, message)
	case message.Kind == Answered:
		if s.cut(node, message) {
			s.judgeCut(message.Node, node, message.Text)
		}
	case s.nodes[node].state == active:
		s.receiveFromWorker(node, message)
	}
}

func (s *Scheduler) receiveFromWorker(node int, message Message) {
	switch message.Kind {
	case Stalled:
		s.stalled(node, message.Group, Stall(message.Text))
	case Open:
		s.open(node, message.Group, message.Spec)
	case Leave:
		s.leave(node, message)
	case Arrive:
		s.arrive(node, message)
	case Inquire:
		s.inquire(node, message.Group, message.Text)
	case Reserve:
		s.reserve(node, message.Group)
	case Resume:
		s.resume(node, message.Group)
	case Admit:
		s.admit(node, message.Group, message.Step)
	case Finish:
		s.nodes[node].state = finished
		s.anyFinished = s.anyFinished || !s.nodes[node].failed
		s.news.add(topic{kind: Finished}, node)
		s.settle()
	}
}

// Disconnected takes the end of a session. cause completes "rank 1 was lost: ...".
func (s *Scheduler) Disconnected(session Session, cause string) {
	node, joined := s.nodeOf[session]
	if !joined {
		s.withdraw(session, cause)
		return
	}
	delete(s.nodeOf, session)
	record := &s.nodes[node]
	switch {
	case record.vacant() || s.ended:
		return
	case node < s.roster.Workers && (record.everOpened || record.state == finished) && !s.needed(node):
		// It closed every store and skipped its exit hooks, which harms nobody.
		record.state = gone
		s.anyFinished = s.anyFinished || !record.failed
		s.news.add(topic{kind: Gone}, node)
	default:
		s.lose(node, cause)
	}
	s.settle()
}

// lose ends a node's part in the job, whether or not its process still runs. The caller then settles.
func (s *Scheduler) lose(node int, cause string) {
	failure := status.Errorf(status.PeerLost, "%s was lost: %s", s.roster.Describe(node), cause)
	switch {
	case node < s.roster.Workers:
		s.failure = cmp.Or(s.failure, failure)
	case !s.Replicated() || s.servesUnreplicated(node):
		s.loseState(failure)
	}
	record := &s.nodes[node]
	record.loss = status.From(failure)
	s.broadcast(Message{Kind: Lost, Node: node, Failure: record.loss})
	record.state = lost // after the broadcast, which a frozen node reads if it wakes
}

// needed reports whether a group has the node as a server, or as a member that has opened it and not left.
func (s *Scheduler) needed(node int) bool {
	for _, group := range s.groups {
		if group.serving[node] || group.states[node] == present && s.nodes[node].state == active {
			return true
		}
	}
	return false
}

// settle dissolves the groups that have no member left, updates the others' maps, then releases the nodes that nobody needs.
func (s *Scheduler) settle() {
	s.settleGroups()
	workers := s.nodes[:s.roster.Workers]
	if !slices.ContainsFunc(workers, func(record nodeRecord) bool { return record.state == active }) {
		s.ended = true
		if s.survived() {
			s.failure = nil
		}
		s.broadcast(Message{Kind: Released, Failure: status.From(s.failure)})
		return
	}
	if s.settleDrains() || s.dropHung() {
		s.settle()
		return
	}
	for node := range workers {
		if workers[node].state == finished && (node != s.host || workers[node].draining) && !s.needed(node) {
			// It is about to stop, so it needs none of the news that is held.
			s.reply(workers[node].session, Message{Kind: Released})
			workers[node].state = gone
			s.news.add(topic{kind: Gone}, node)
		}
	}
}

func (s *Scheduler) post(to []Session, message Message) {
	if len(to) > 0 {
		s.outbox = append(s.outbox, Delivery{to, message})
	}
}

func (s *Scheduler) reply(to Session, message Message) { s.post([]Session{to}, message) }

// send skips the nodes that are gone or lost.
func (s *Scheduler) send(message Message, nodes ...int) {
	s.flushDepartures()
	sessions := make([]Session, 0, len(nodes))
	for _, node := range nodes {
		if record := &s.nodes[node]; record.state <= finished {
			sessions = append(sessions, record.session)
		}
	}
	s.post(sessions, message)
}

func (s *Scheduler) broadcast(message Message) { s.send(message, s.everyone()...) }

func (s *Scheduler) everyone() []int {
	nodes := make([]int, len(s.nodes))
	for node := range nodes {
		nodes[node] = node
	}
	return nodes
}
