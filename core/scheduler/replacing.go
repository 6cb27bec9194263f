package scheduler

import (
	"slices"
	"strings"

	"github.com/gradwire/gradwire/core/base/status"
)

// replace gives a vacant rank of an elastic job to a newcomer. It reports whether the newcomer was answered.
func (s *Scheduler) replace(newcomer applicant) bool {
	if !s.elastic || s.ended || newcomer.Rank >= s.roster.Workers || s.disagreement(newcomer) != nil {
		return false
	}
	node := newcomer.Rank
	if node < 0 {
		node = slices.IndexFunc(s.nodes[:s.roster.Workers], nodeRecord.vacant)
	}
	// The answer is to try again: the worker that has the ID may be dead, and not yet known to be.
	if node < 0 || !s.nodes[node].vacant() || s.stateLost || s.spansHosts && strings.HasPrefix(newcomer.Contact.TCP, "127.") {
		s.reply(newcomer.session, Message{Kind: Stale, Text: "its rank is still held by a running worker, or the job is ending"})
		return true
	}
	s.seat(node, newcomer)
	return true
}

// seat gives a newcomer a vacant ID, or the one after the last.
func (s *Scheduler) seat(node int, newcomer applicant) {
	if node == len(s.nodes) {
		s.nodes = append(s.nodes, nodeRecord{state: unfilled})
		s.roster.Contacts = append(s.roster.Contacts, Contact{})
		s.cores = append(s.cores, Cores{})
		for _, g := range s.groups {
			g.serving = append(g.serving, false)
		}
	}
	contact := newcomer.Contact
	contact.Incarnation = s.roster.Contacts[node].Incarnation + 1
	s.roster.Contacts[node] = contact
	s.cores[node] = newcomer.Cores
	s.roster.shareCores(node, s.cores, byMachine(s.cores)[newcomer.Cores.Machine])
	contact = s.roster.Contacts[node]
	if s.nodes[node].state != unfilled {
		delete(s.nodeOf, s.nodes[node].session)
	}
	s.forgetCuts(node)
	for _, id := range s.groupIDs() {
		s.unlist(id, node)
	}
	s.broadcast(Message{Kind: Replaced, Node: node, Contact: &contact})
	s.nodes[node] = nodeRecord{session: newcomer.session}
	s.nodeOf[newcomer.session] = node
	for _, g := range s.groups {
		delete(g.stalls, node)
		g.from[node] = never
		g.states[node] = left
		if g.Elastic {
			g.states[node] = expected
		}
	}
	s.welcome([]int{node})
	s.replayDepartures(node)
	s.replayMaps(node)
	s.settle()
}

// replayDepartures tells a replacement of those that it missed.
func (s *Scheduler) replayDepartures(to int) {
	departed := map[state][]int{}
	for node, record := range s.nodes {
		departed[record.state] = append(departed[record.state], node)
	}
	replay := func(message Message) {
		if len(message.Nodes) > 0 {
			s.send(message, to)
		}
	}
	replay(Message{Kind: Finished, Nodes: departed[finished]})
	replay(Message{Kind: Gone, Nodes: departed[gone]})
	for _, node := range departed[lost] {
		s.send(Message{Kind: Lost, Node: node, Failure: s.nodes[node].loss}, to)
	}
	for _, id := range s.groupIDs() {
		if g := s.groups[id]; g.Elastic || g.replicated && to >= s.roster.Workers {
			stays := func(member int) bool { return g.states[member] != left }
			replay(Message{Kind: Left, Group: id, Nodes: slices.DeleteFunc(slices.Clone(g.Members), stays)})
		}
	}
}

// refuseReplacement keeps a replacement's mistake, or its lateness, from harming the others.
func (s *Scheduler) refuseReplacement(node int, id uint64, spec *GroupSpec) error {
	switch running, who := s.groups[id], s.roster.Name(node); {
	case !s.isReplacement(node):
		return nil
	case !spec.Elastic:
		return status.Errorf(status.Config, "%s is a replacement, and %s is not elastic; a replacement can open only stores with elastic=True", who, spec.Label)
	case s.dissolved[id]:
		return status.Errorf(status.PeerLost, "%s is a replacement, and came too late: the others have finished with %s", who, spec.Label)
	case running != nil && running.Settings != spec.Settings:
		return status.Errorf(status.Mismatch, "%s is %s, but its replacement for %s has %s; create it alike on every member",
			spec.Label, running.Settings, who, spec.Settings)
	}
	return nil
}

func (s *Scheduler) isReplacement(node int) bool { return s.roster.Contacts[node].Incarnation > 0 }

// survived reports whether the job's losses were only of workers that it could do without.
func (s *Scheduler) survived() bool { return s.elastic && !s.stateLost && s.anyFinished }
