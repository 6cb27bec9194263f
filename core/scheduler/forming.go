package scheduler

import (
	"cmp"
	"strconv"
	"strings"

	"github.com/gradwire/gradwire/core/base/status"
)

func (s *Scheduler) apply(newcomer applicant) {
	if s.Formed() {
		admit := s.replace
		if newcomer.Server {
			admit = s.addServer
		}
		if !admit(newcomer) {
			s.reply(newcomer.session, s.rejection(newcomer))
		}
		return
	}
	if s.ended {
		s.reply(newcomer.session, Message{Kind: Refused, Failure: status.From(s.failure)})
		return
	}
	if s.applicants.bySession[newcomer.session] != nil {
		return
	}
	if newcomer.comesLater() {
		s.reply(newcomer.session, Message{Kind: Stale, Text: "the job has yet to form"})
		return
	}
	if s.spansHosts && strings.HasPrefix(newcomer.Contact.TCP, "127.") {
		s.reply(newcomer.session, Message{Kind: Stale})
		return
	}
	if conflict := s.conflict(newcomer); conflict != nil {
		// Nobody can tell which of the two is right, so the job does not start.
		s.Abort(conflict)
		s.reply(newcomer.session, Message{Kind: Refused, Failure: status.From(conflict)})
		return
	}
	s.applicants.add(newcomer)
	if len(s.applicants.all) == s.roster.founders() {
		s.form()
		return
	}
	s.reply(newcomer.session, Message{Kind: Missing, Text: s.Missing()})
	s.news.applied = len(s.applicants.all) > 1
}

// SpanHosts makes those who offer a loopback address, so far or from now on, apply again.
func (s *Scheduler) SpanHosts() {
	if s.ended || s.Formed() {
		return
	}
	earlier := s.applicants.all
	s.applicants = newApplicants(s.roster.Size)
	s.spansHosts = true
	for _, waiting := range earlier {
		s.apply(*waiting)
	}
}

// rejection answers a process that applies to a running job, which it must not disturb.
func (s *Scheduler) rejection(newcomer applicant) Message {
	node := newcomer.node()
	known := node >= 0 && node < len(s.nodes)
	// Waiting would not help a replacement whose settings differ.
	if disagrees := s.elastic && s.disagreement(newcomer) != nil; s.ended ||
		!disagrees && (s.failure != nil || known && s.nodes[node].state != active) {
		return Message{Kind: Stale}
	}
	conflict := s.conflict(newcomer)
	return Message{Kind: Refused, Failure: status.From(conflict)}
}

func (s *Scheduler) ownName() string {
	if s.host < 0 {
		return "the scheduler"
	}
	return s.roster.Name(s.host) + ", which runs the scheduler,"
}

const otherJob = "if these are two jobs, give each its own GRADWIRE_RENDEZVOUS"

// disagreement names a setting in which a process differs from its job.
func (s *Scheduler) disagreement(newcomer applicant) error {
	differ := func(variable string, theirs, ours any) error {
		return status.Errorf(status.Config, "%v has %s=%v, but %s has %v; give every process of the job the same", newcomer, variable, theirs, s.ownName(), ours)
	}
	orUnset := func(replicas int) string {
		if replicas == 0 {
			return "(unset)"
		}
		return strconv.Itoa(replicas)
	}
	switch theirs, ours := newcomer.Size, s.roster.Size; {
	case theirs.Servers != ours.Servers || theirs.founders() != ours.founders():
		return status.Errorf(status.Config, "%v expects %v, but the scheduler expects %v; "+
			"give every process the same num_workers and num_servers; %s", newcomer, theirs, ours, otherJob)
	case theirs.Workers != ours.Workers:
		return differ("GRADWIRE_MAX_WORKERS", theirs.Workers, ours.Workers)
	case theirs.Replicas != ours.Replicas:
		return differ("GRADWIRE_REPLICAS", orUnset(theirs.Replicas), orUnset(ours.Replicas))
	case newcomer.Encryption != s.Encryption:
		return differ("GRADWIRE_ENCRYPTION", cmp.Or(newcomer.Encryption, "auto"), cmp.Or(s.Encryption, "auto"))
	case newcomer.Program && ours.Replicas > 1:
		return status.Errorf(status.Config, "%v has a custom handler, whose state cannot be copied, but GRADWIRE_REPLICAS is %d; "+
			"run the job with --replicas 1, or use a built-in optimizer", newcomer, ours.Replicas)
	}
	return nil
}

func (s *Scheduler) conflict(newcomer applicant) error {
	if disagreement := s.disagreement(newcomer); disagreement != nil {
		return disagreement
	}
	first, end := newcomer.idRange()
	if newcomer.Rank >= end-first && !newcomer.comesLater() {
		return status.Errorf(status.Config, "%v has no place in a job of %v", newcomer, s.roster.Size)
	}
	if newcomer.Rank >= 0 && s.applicants.claims[newcomer.node()] != nil {
		return status.Errorf(status.Config, "two processes claim %s: %v and %v; give each its own rank; %s",
			s.roster.Name(newcomer.node()), s.applicants.claims[newcomer.node()].Contact, newcomer.Contact, otherJob)
	}
	if s.applicants.counts[newcomer.Server] == end-first {
		return status.Errorf(status.Config, "%v is one too many for a job of %v; %s", newcomer, s.roster.Size, otherJob)
	}
	return nil
}

// Missing names the nodes that have yet to join.
func (s *Scheduler) Missing() string {
	var first []int
	for node, holder := range s.applicants.byID(s.roster.Size) {
		if holder == nil && !s.roster.startsVacant(node) {
			first = append(first, node)
		}
		if len(first) == mostNames {
			break
		}
	}
	return s.roster.namesOf(first, s.roster.founders()-len(s.applicants.all))
}

func (s *Scheduler) form() {
	for node, holder := range s.applicants.byID(s.roster.Size) {
		if holder == nil {
			s.nodes = append(s.nodes, nodeRecord{state: unfilled})
			s.roster.Contacts = append(s.roster.Contacts, Contact{})
			s.cores = append(s.cores, Cores{})
			continue
		}
		s.programmed = s.programmed || holder.Program
		// A latecomer's refusal names whoever has its rank.
		s.applicants.claims[node] = holder
		s.nodes = append(s.nodes, nodeRecord{session: holder.session})
		s.roster.Contacts = append(s.roster.Contacts, holder.Contact)
		s.cores = append(s.cores, holder.Cores)
		s.nodeOf[holder.session] = node
	}
	machines := byMachine(s.cores)
	for node := range s.nodes {
		if s.Live(node) {
			s.roster.shareCores(node, s.cores, machines[s.cores[node].Machine])
		}
	}
	s.welcome(s.everyone())
}

// welcome sends nodes the roster, and then their IDs.
func (s *Scheduler) welcome(nodes []int) {
	for _, page := range s.roster.pages() {
		s.send(Message{Kind: Listed, Page: page}, nodes...)
	}
	for _, node := range nodes {
		s.send(Message{Kind: Welcome, Node: node}, node)
	}
}

func (s *Scheduler) withdraw(session Session, cause string) {
	if waiting := s.applicants.bySession[session]; waiting != nil && !s.Formed() {
		s.Abort(status.Errorf(status.PeerLost, "%v was lost while the job waited for %s to join: %s", waiting, s.Missing(), cause))
	}
}

// Abort ends a job that has not formed, and tells those who wait.
func (s *Scheduler) Abort(failure error) {
	if s.ended || s.Formed() {
		return
	}
	s.ended = true
	s.failure = failure
	s.post(s.applicants.sessions(), Message{Kind: Refused, Failure: status.From(failure)})
}
