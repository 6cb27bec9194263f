package cluster

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gradwire/gradwire/core/status"
)

type applicant struct {
	session Session
	Application
}

// node is the ID that the applicant asks for, or negative.
func (a applicant) node() int {
	if a.Server && a.Rank >= 0 {
		return a.Size.Workers + a.Rank
	}
	return a.Rank
}

// span is the range of node IDs of the applicant's role.
func (a applicant) span() (first, end int) {
	if a.Server {
		return a.Size.Workers, a.Size.Workers + a.Size.Servers
	}
	return 0, a.Size.Workers
}

func (a applicant) String() string {
	if a.Rank < 0 {
		return fmt.Sprintf("a process with no rank (%v)", a.Contact)
	}
	return fmt.Sprintf("%s (%v)", a.Size.Name(a.node()), a.Contact)
}

func (s *Scheduler) reply(to Session, message Message) {
	s.outbox = append(s.outbox, Delivery{to, message})
}

func (s *Scheduler) apply(newcomer applicant) {
	if s.Formed() {
		if !s.replace(newcomer) {
			s.reply(newcomer.session, s.turnAway(newcomer))
		}
		return
	}
	if s.ended {
		s.reply(newcomer.session, Message{Kind: Refused, Failure: status.From(s.failure)})
		return
	}
	if slices.ContainsFunc(s.applicants, func(a applicant) bool { return a.session == newcomer.session }) {
		return
	}
	if s.spansHosts && strings.HasPrefix(newcomer.Contact.TCP, "127.") {
		s.reply(newcomer.session, Message{Kind: Stale})
		return
	}
	conflict := s.conflict(newcomer)
	s.applicants = append(s.applicants, newcomer)
	switch {
	case conflict != nil:
		// Nobody can tell which of the two is right, so the job does not start.
		s.Abort(conflict)
	case len(s.applicants) == s.roster.Workers+s.roster.Servers:
		s.form()
	default:
		missing := Message{Kind: Missing, Text: s.Missing()}
		for _, waiting := range s.applicants {
			s.reply(waiting.session, missing)
		}
	}
}

// SpanHosts makes those who offer a loopback address, so far or from now on, apply again.
func (s *Scheduler) SpanHosts() {
	if s.ended || s.Formed() {
		return
	}
	earlier := s.applicants
	s.applicants, s.spansHosts = nil, true
	for _, waiting := range earlier {
		s.apply(waiting)
	}
}

// turnAway answers a process that applies to a running job, which it must not disturb.
func (s *Scheduler) turnAway(newcomer applicant) Message {
	node := newcomer.node()
	known := node >= 0 && node < len(s.seats)
	if s.ended || s.failure != nil || known && s.seats[node].state != active {
		return Message{Kind: Stale}
	}
	conflict := s.conflict(newcomer)
	return Message{Kind: Refused, Failure: status.From(conflict)}
}

func (s *Scheduler) conflict(newcomer applicant) error {
	const otherJob = "if these are two jobs, give each its own GRADWIRE_RENDEZVOUS"
	if newcomer.Size != s.roster.Size {
		return status.Errorf(status.Config, "%v expects %v, but the scheduler expects %v; "+
			"give every process the same num_workers and num_servers; %s", newcomer, newcomer.Size, s.roster.Size, otherJob)
	}
	first, end := newcomer.span()
	if newcomer.Rank >= end-first {
		return status.Errorf(status.Config, "%v has no place in a job of %v", newcomer, s.roster.Size)
	}
	sameRole := 0
	for _, other := range s.applicants {
		if other.Server != newcomer.Server {
			continue
		}
		if sameRole++; newcomer.Rank >= 0 && other.Rank == newcomer.Rank {
			return status.Errorf(status.Config, "two processes claim %s: %v and %v; give each its own rank; %s",
				s.roster.Name(newcomer.node()), other.Contact, newcomer.Contact, otherJob)
		}
	}
	if sameRole == end-first {
		return status.Errorf(status.Config, "%v is one too many for a job of %v; %s", newcomer, s.roster.Size, otherJob)
	}
	return nil
}

// seating gives each applicant its node ID: the one it asked for, or else the lowest that is free.
func (s *Scheduler) seating() map[int]*applicant {
	seated := map[int]*applicant{}
	for i := range s.applicants {
		if a := &s.applicants[i]; a.Rank >= 0 {
			seated[a.node()] = a
		}
	}
	for i := range s.applicants {
		if a := &s.applicants[i]; a.Rank < 0 {
			node, _ := a.span()
			for seated[node] != nil {
				node++
			}
			seated[node] = a
		}
	}
	return seated
}

// Missing names the nodes that have yet to join.
func (s *Scheduler) Missing() string {
	seated := s.seating()
	var missing []int
	for node := range s.roster.Workers + s.roster.Servers {
		if seated[node] == nil {
			missing = append(missing, node)
		}
	}
	return s.roster.Names(missing)
}

func (s *Scheduler) form() {
	seated := s.seating()
	for node := range len(seated) {
		a := seated[node]
		first, _ := a.span()
		a.Rank = node - first
		s.seats = append(s.seats, seat{session: a.session})
		s.roster.Contacts = append(s.roster.Contacts, a.Contact)
		s.nodes[a.session] = node
	}
	roster := Roster{s.roster.Size, slices.Clone(s.roster.Contacts)} // which no replacement changes
	for node := range s.seats {
		s.send(node, Message{Kind: Welcome, Node: node, Roster: &roster})
	}
}

func (s *Scheduler) withdraw(session Session, cause string) {
	index := slices.IndexFunc(s.applicants, func(a applicant) bool { return a.session == session })
	if index >= 0 && !s.Formed() {
		s.Abort(status.Errorf(status.PeerLost, "%v was lost while the job waited for %s to join: %s",
			s.applicants[index], s.Missing(), cause))
	}
}

// Abort ends a job that has not formed, and tells those who wait.
func (s *Scheduler) Abort(failure error) {
	if s.ended || s.Formed() {
		return
	}
	s.ended, s.failure = true, failure
	for _, waiting := range s.applicants {
		s.reply(waiting.session, Message{Kind: Refused, Failure: status.From(failure)})
	}
}
