package cluster

import (
	"maps"
	"slices"

	"github.com/gradwire/gradwire/core/status"
)

// standing is where a member is in its group's life.
type standing uint8

const (
	expected standing = iota
	present
	left
)

type group struct {
	Charter
	founder  int
	standing map[int]standing
	dispute  *status.Error

	meetings map[string]meeting
	// from is the first step of each member, and latestStep the last that any has arrived in.
	from       map[int]uint32
	latestStep uint32
}

func (s *Scheduler) validCharter(node int, charter *Charter) bool {
	outside := func(id int) bool { return id < 0 || id >= len(s.seats) }
	return charter != nil && slices.Contains(charter.Members, node) &&
		!slices.ContainsFunc(charter.Members, outside) && !slices.ContainsFunc(charter.Servers, outside)
}

func (s *Scheduler) open(node int, id uint64, charter *Charter) {
	if !s.validCharter(node, charter) {
		return
	}
	if refusal := s.refuseReplacement(node, id, charter); refusal != nil {
		s.send(node, Message{Kind: Disputed, Group: id, Failure: status.From(refusal)})
		return
	}
	opened := s.groups[id]
	if s.elastic = s.elastic || charter.Elastic; opened == nil {
		opened = &group{Charter: *charter, founder: node, standing: map[int]standing{}, meetings: map[string]meeting{}, from: map[int]uint32{}}
		for _, member := range charter.Members {
			if s.isReplacement(member) {
				opened.from[member] = never
			}
		}
		s.groups[id] = opened
	}
	opened.standing[node], s.seats[node].everOpened = present, true
	switch {
	case opened.dispute != nil:
		s.send(node, Message{Kind: Disputed, Group: id, Failure: opened.dispute})
	case charter.Terms != opened.Terms:
		s.dispute(id, status.Errorf(status.Mismatch, "%s is %s on rank %d but %s on rank %d; create it alike on every member",
			opened.Label, opened.Terms, opened.founder, charter.Terms, node))
	default:
		s.disputeRivals(node, id)
	}
}

// disputeRivals finds two workers that each wait for the other in a group of the same label. The members
// are part of a group's ID, so nothing else would tell them that they listed different ones.
func (s *Scheduler) disputeRivals(node int, id uint64) {
	opened := s.groups[id]
	for _, rivalID := range s.groupIDs() {
		rival := s.groups[rivalID]
		if rival.Label != opened.Label || slices.Equal(rival.Members, opened.Members) || !rival.expects(node) {
			continue
		}
		for _, other := range rival.Members {
			if rival.standing[other] == present && opened.expects(other) {
				failure := status.Errorf(status.Mismatch, "%s has ranks %v on rank %d but %v on rank %d; pass every member the same ranks",
					opened.Label, rival.Members, other, opened.Members, node)
				s.dispute(id, failure)
				s.dispute(rivalID, failure)
				return
			}
		}
	}
}

func (g *group) expects(node int) bool {
	return g.standing[node] == expected && slices.Contains(g.Members, node)
}

func (s *Scheduler) dispute(id uint64, failure error) {
	disputed := s.groups[id]
	disputed.dispute = status.From(failure)
	for _, member := range disputed.Members {
		if disputed.standing[member] == present {
			s.send(member, Message{Kind: Disputed, Group: id, Failure: disputed.dispute})
		}
	}
}

// groupIDs is sorted, so that the same input always gives the same output.
func (s *Scheduler) groupIDs() []uint64 { return slices.Sorted(maps.Keys(s.groups)) }

// tell sends to every node that may hold state of the group, whether or not it has opened it yet.
func (s *Scheduler) tell(about *group, message Message) {
	nodes := slices.Concat(about.Members, about.Servers)
	slices.Sort(nodes)
	for _, node := range slices.Compact(nodes) {
		s.send(node, message)
	}
}

func (s *Scheduler) joined(node int, id uint64) *group {
	if joined := s.groups[id]; joined != nil && joined.standing[node] == present {
		return joined
	}
	return nil
}

func (s *Scheduler) leave(node int, id uint64, failure *status.Error) {
	if joined := s.joined(node, id); joined != nil {
		joined.standing[node] = left
		s.seats[node].failed = s.seats[node].failed || failure != nil
		s.tell(joined, Message{Kind: Left, Group: id, Node: node, Failure: failure})
		s.settle()
	}
}

func (s *Scheduler) remains(g *group, member int) bool {
	return g.standing[member] != left && s.seats[member].state == active
}

// settleGroups dissolves those that have no member left, and lets the others' meetings pass without the departed.
func (s *Scheduler) settleGroups() {
	for _, id := range s.groupIDs() {
		group := s.groups[id]
		if slices.ContainsFunc(group.Members, func(member int) bool { return s.remains(group, member) }) {
			s.passAll(id)
			continue
		}
		s.tell(group, Message{Kind: Dissolved, Group: id})
		if delete(s.groups, id); group.Elastic {
			s.dissolved[id] = true
		}
	}
}
