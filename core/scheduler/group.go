package scheduler

import (
	"maps"
	"slices"

	"github.com/gradwire/gradwire/core/base/status"
)

// memberState is where a member is in its group's life.
type memberState uint8

const (
	expected memberState = iota
	present
	left
)

type group struct {
	GroupSpec
	firstOpener int
	serving     []bool // by node ID
	// placement is nil if the group has one copy, or has lost every copy of a partition. Only the second is replicated.
	placement  *placement
	replicated bool
	states     map[int]memberState
	dispute    *status.Error

	meetings map[string]meeting
	// from is the first step of each member, and latestStep the last that any has arrived or left in.
	from       map[int]uint32
	latestStep uint32
	// excluding are the members that are in a save or load. The replacements in joining wait until there is none.
	excluding []int
	joining   []int
	stalls    map[int]Stall
}

func (s *Scheduler) validSpec(node int, spec *GroupSpec) bool {
	outside := func(id int) bool { return id < 0 || id >= len(s.nodes) }
	return spec != nil && slices.Contains(spec.Members, node) &&
		!slices.ContainsFunc(spec.Members, outside) && !slices.ContainsFunc(spec.Servers, outside)
}

func (s *Scheduler) open(node int, id uint64, spec *GroupSpec) {
	if !s.validSpec(node, spec) {
		return
	}
	if refusal := s.refuseReplacement(node, id, spec); refusal != nil {
		s.send(Message{Kind: Disputed, Group: id, Failure: status.From(refusal)}, node)
		return
	}
	opened := s.groups[id]
	s.elastic = s.elastic || spec.Elastic
	s.keyed = s.keyed || spec.Keyed
	s.nodes[node].everOpened = true
	if opened == nil {
		opened = s.newGroup(node, id, spec)
	}
	opened.states[node] = present
	switch {
	case opened.dispute != nil:
		s.send(Message{Kind: Disputed, Group: id, Failure: opened.dispute}, node)
	case spec.Settings != opened.Settings:
		s.dispute(id, status.Errorf(status.Mismatch, "%s is %s on rank %d but %s on rank %d; create it alike on every member",
			opened.Label, opened.Settings, opened.firstOpener, spec.Settings, node))
	case !slices.Equal(spec.Servers, opened.Servers):
		s.dispute(id, status.Errorf(status.Config, "ranks %d and %d disagree on whether %s may use the dedicated servers; "+
			"give every worker the same GRADWIRE_ELASTIC", opened.firstOpener, node, opened.Label))
	default:
		s.disputeRivals(node, id)
	}
	if opened.dispute == nil && s.roster.Copies(spec) > 1 {
		s.send(Message{Kind: Opened, Group: id}, node)
		if s.isReplacement(node) {
			s.remap(id)
		}
	}
}

func (s *Scheduler) newGroup(opener int, id uint64, spec *GroupSpec) *group {
	g := &group{GroupSpec: *spec, firstOpener: opener, serving: make([]bool, len(s.nodes)), states: map[int]memberState{},
		meetings: map[string]meeting{}, from: map[int]uint32{}, stalls: map[int]Stall{}}
	for _, member := range spec.Members {
		if s.isReplacement(member) {
			g.from[member] = never
		}
	}
	s.groups[id] = g
	s.place(id)
	return g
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
			if rival.states[other] == present && opened.expects(other) {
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
	return g.states[node] == expected && slices.Contains(g.Members, node)
}

func (s *Scheduler) dispute(id uint64, failure error) {
	disputed := s.groups[id]
	disputed.dispute = status.From(failure)
	for _, member := range disputed.Members {
		if disputed.states[member] == present {
			s.send(Message{Kind: Disputed, Group: id, Failure: disputed.dispute}, member)
		}
	}
}

// groupIDs is sorted, so that the same input always gives the same output.
func (s *Scheduler) groupIDs() []uint64 { return slices.Sorted(maps.Keys(s.groups)) }

// tell sends to every node that may hold state of the group, whether or not it has opened it yet.
func (s *Scheduler) tell(about *group, message Message) {
	nodes := slices.Concat(about.Members, about.Servers)
	for added := s.roster.Workers + s.roster.Servers; about.replicated && added < len(s.nodes); added++ {
		nodes = append(nodes, added)
	}
	slices.Sort(nodes)
	s.send(message, slices.Compact(nodes)...)
}

// openedBy is the group, if the node has opened it and not left.
func (s *Scheduler) openedBy(node int, id uint64) *group {
	if g := s.groups[id]; g != nil && g.states[node] == present {
		return g
	}
	return nil
}

func (s *Scheduler) leave(node int, message Message) {
	id, failure := message.Group, message.Failure
	if g := s.openedBy(node, id); g != nil {
		g.states[node] = left
		s.nodes[node].failed = s.nodes[node].failed || failure != nil
		if message.Damage != nil && g.dispute == nil {
			s.dispute(id, message.Damage.Err())
		}
		// A new epoch's loops learn the step only from members that remain, and from the rounds that had pushes.
		g.latestStep = max(g.latestStep, message.Ended)
		about := topic{kind: Left, group: id, step: message.Step}
		if failure != nil {
			about.failure = *failure
		}
		s.news.add(about, node)
		s.settle()
	}
}

func (s *Scheduler) remains(g *group, member int) bool {
	return g.states[member] != left && s.nodes[member].state == active
}

// settleGroups dissolves those that have no member left, and lets the others' meetings pass without the departed.
func (s *Scheduler) settleGroups() {
	for _, id := range s.groupIDs() {
		group := s.groups[id]
		if slices.ContainsFunc(group.Members, func(member int) bool { return s.remains(group, member) }) {
			s.remap(id)
			s.passAll(id)
			continue
		}
		s.tell(group, Message{Kind: Dissolved, Group: id})
		delete(s.groups, id)
		if group.Elastic {
			s.dissolved[id] = true
		}
	}
}
