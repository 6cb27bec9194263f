package scheduler

import (
	"maps"
	"math"
	"slices"
)

// never is the first step of a replacement that has yet to join.
const never = math.MaxUint32

// meeting holds the arrivals under one name, each member's in order. The n-th of each go together.
// A barrier has no name.
type meeting map[int][]Message

// participants lists the members that the oldest arrivals wait for. In an elastic group those are the ones that
// remain, and that had joined by the earliest step that any arrival is in.
func (s *Scheduler) participants(g *group, at meeting) []int {
	if !g.Elastic {
		return g.Members
	}
	earliest := Message{Step: never}
	for _, member := range g.Members {
		if queue := at[member]; len(queue) > 0 && s.remains(g, member) && queue[0].Step < earliest.Step {
			earliest = queue[0]
		}
	}
	return slices.DeleteFunc(slices.Clone(g.Members), func(member int) bool {
		invited := earliest.Nodes == nil || slices.Contains(earliest.Nodes, member)
		return !invited || !s.remains(g, member) || g.from[member] == never || g.from[member] > earliest.Step
	})
}

func (s *Scheduler) arrive(node int, arrival Message) {
	g := s.openedBy(node, arrival.Group)
	if g == nil || g.from[node] == never {
		return
	}
	at := g.meetings[arrival.Text]
	if at == nil {
		at = meeting{}
		g.meetings[arrival.Text] = at
	}
	// A member is in one barrier at a time.
	if arrival.Text != "" || len(at[node]) == 0 {
		at[node] = append(at[node], arrival)
	}
	g.latestStep = max(g.latestStep, arrival.Step)
	if g.Elastic || len(at) == len(g.Members) {
		s.pass(arrival.Group, arrival.Text)
	}
}

// pass ends the meetings of one name for which everyone has come.
func (s *Scheduler) pass(id uint64, name string) {
	g := s.groups[id]
	at := g.meetings[name]
	maps.DeleteFunc(at, func(member int, _ []Message) bool { return g.Elastic && !s.remains(g, member) })
	for len(at) > 0 {
		participants := s.participants(g, at)
		if len(participants) == 0 || slices.ContainsFunc(participants, func(member int) bool { return len(at[member]) == 0 }) {
			return
		}
		passed := Message{Kind: Passed, Group: id, Text: name}
		for _, member := range participants {
			if g.Elastic || len(at[member][0].Share) > 0 {
				passed.Nodes = append(passed.Nodes, member)
				passed.Shares = append(passed.Shares, at[member][0].Share)
			}
			if at[member][0].Exclusive && !slices.Contains(g.excluding, member) {
				g.excluding = append(g.excluding, member)
			}
			at[member] = at[member][1:]
			if len(at[member]) == 0 {
				delete(at, member)
			}
		}
		s.send(passed, participants...)
	}
	delete(g.meetings, name)
}

// passAll checks every meeting of an elastic group again, after a member has come or gone.
func (s *Scheduler) passAll(id uint64) {
	if g := s.groups[id]; g.Elastic {
		for _, name := range slices.Sorted(maps.Keys(g.meetings)) {
			s.pass(id, name)
		}
		s.confirmAdmissions(id)
	}
}

func (s *Scheduler) resume(node int, id uint64) {
	if g := s.openedBy(node, id); g != nil {
		g.excluding = slices.DeleteFunc(g.excluding, func(member int) bool { return member == node })
		s.confirmAdmissions(id)
	}
}

// confirmAdmissions lets replacements push once no save or load is in progress. In an asynchronous store nothing else
// would keep their pushes out of it.
func (s *Scheduler) confirmAdmissions(id uint64) {
	g := s.groups[id]
	departed := func(member int) bool { return !s.remains(g, member) }
	g.excluding = slices.DeleteFunc(g.excluding, departed)
	g.joining = slices.DeleteFunc(g.joining, departed)
	if len(g.excluding) > 0 {
		return
	}
	for _, member := range g.joining {
		s.send(Message{Kind: Admitted, Group: id}, member)
	}
	g.joining = nil
}

func (s *Scheduler) inquire(node int, id uint64, name string) {
	if g := s.openedBy(node, id); g != nil {
		at := g.meetings[name]
		awaited := slices.DeleteFunc(slices.Clone(s.participants(g, at)), func(member int) bool { return len(at[member]) > 0 })
		s.send(Message{Kind: Awaited, Group: id, Text: name, Nodes: awaited}, node)
	}
}

// reserve is the scheduler's part in the first phase of a replacement's joining. It names a step that no member
// has reached here, and from then on holds that step's meetings for the replacement.
func (s *Scheduler) reserve(node int, id uint64) {
	if g := s.openedBy(node, id); g != nil && g.from[node] == never {
		g.from[node] = g.latestStep + 1
		s.send(Message{Kind: Reserved, Group: id, Step: g.from[node]}, node)
	}
}

func (s *Scheduler) admit(node int, id uint64, step uint32) {
	if g := s.openedBy(node, id); g != nil && g.from[node] != never {
		g.from[node] = step
		g.joining = append(g.joining, node)
		s.passAll(id)
	}
}
