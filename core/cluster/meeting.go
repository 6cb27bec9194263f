package cluster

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

// party lists whom the oldest arrivals meet. In an elastic group that is who remains, and had joined by the
// earliest step that any of them is in.
func (s *Scheduler) party(g *group, at meeting) []int {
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
	g := s.joined(node, arrival.Group)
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
	if g.latestStep = max(g.latestStep, arrival.Step); g.Elastic || len(at) == len(g.Members) {
		s.pass(arrival.Group, arrival.Text)
	}
}

// pass ends the meetings of one name for which everyone has come.
func (s *Scheduler) pass(id uint64, name string) {
	g := s.groups[id]
	at := g.meetings[name]
	maps.DeleteFunc(at, func(member int, _ []Message) bool { return g.Elastic && !s.remains(g, member) })
	for len(at) > 0 {
		party := s.party(g, at)
		if len(party) == 0 || slices.ContainsFunc(party, func(member int) bool { return len(at[member]) == 0 }) {
			return
		}
		passed := Message{Kind: Passed, Group: id, Text: name}
		for _, member := range party {
			if g.Elastic {
				passed.Nodes, passed.Shares = append(passed.Nodes, member), append(passed.Shares, at[member][0].Share)
			}
			if at[member] = at[member][1:]; len(at[member]) == 0 {
				delete(at, member)
			}
		}
		for _, member := range party {
			s.send(member, passed)
		}
	}
	delete(g.meetings, name)
}

// passAll follows a change in who takes part.
func (s *Scheduler) passAll(id uint64) {
	if g := s.groups[id]; g.Elastic {
		for _, name := range slices.Sorted(maps.Keys(g.meetings)) {
			s.pass(id, name)
		}
	}
}

func (s *Scheduler) inquire(node int, id uint64, name string) {
	if g := s.joined(node, id); g != nil {
		at := g.meetings[name]
		awaited := slices.DeleteFunc(slices.Clone(s.party(g, at)), func(member int) bool { return len(at[member]) > 0 })
		s.send(node, Message{Kind: Awaited, Group: id, Text: name, Nodes: awaited})
	}
}

// reserve is the scheduler's part in the first phase of a replacement's joining, as round.Roll describes it.
func (s *Scheduler) reserve(node int, id uint64) {
	if g := s.joined(node, id); g != nil && g.from[node] == never {
		g.from[node] = g.latestStep + 1
		s.send(node, Message{Kind: Reserved, Group: id, Step: g.from[node]})
	}
}

func (s *Scheduler) admit(node int, id uint64, step uint32) {
	if g := s.joined(node, id); g != nil && g.from[node] != never {
		g.from[node] = step
		s.passAll(id)
	}
}
