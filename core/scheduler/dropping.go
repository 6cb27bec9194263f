package scheduler

import (
	"fmt"
	"slices"
)

// The scheduler drops a node that still speaks to it for two reasons: another node cannot reach it, or its program hangs.

// Stall is how a member of an elastic group has spent the last step timeout.
type Stall string

// The stalls. A member that has done anything else has none.
const (
	Waiting Stall = "waiting" // in one call
	Idle    Stall = "idle"    // in no call, of any group
)

// cut records that a link between two live nodes has broken, and reports whether it is between their present processes.
func (s *Scheduler) cut(reporter int, report Message) bool {
	peer := report.Node
	if !s.Live(peer) || peer == reporter || int(report.Step) != s.roster.Contacts[peer].Incarnation {
		return false
	}
	if !slices.Contains(s.nodes[reporter].cutFrom, peer) {
		s.nodes[reporter].cutFrom = append(s.nodes[reporter].cutFrom, peer)
		s.nodes[peer].cutFrom = append(s.nodes[peer].cutFrom, reporter)
	}
	return true
}

// accuse first asks the other end to answer. One that is frozen does not, and is lost by its own silence, so the
// reporter is never dropped in its place.
func (s *Scheduler) accuse(reporter int, report Message) {
	if s.cut(reporter, report) {
		s.send(Message{Kind: Accused, Node: reporter, Step: uint32(s.roster.Contacts[reporter].Incarnation), Text: report.Text}, report.Node)
	}
}

// forgetCuts is for a node whose process has ended.
func (s *Scheduler) forgetCuts(node int) {
	for _, peer := range s.nodes[node].cutFrom {
		s.nodes[peer].cutFrom = slices.DeleteFunc(s.nodes[peer].cutFrom, func(other int) bool { return other == node })
	}
	s.nodes[node].cutFrom = nil
}

// judgeCut drops one end of a broken link: the one that the job can do without, or else that is cut off from more nodes,
// or else that holds less. Between equals it drops the accused.
func (s *Scheduler) judgeCut(reporter, accused int, cause string) {
	blame := func(node int) []int {
		cuts := 0
		for _, peer := range s.nodes[node].cutFrom {
			cuts += weight(s.Live(peer))
		}
		return []int{weight(s.dispensable(node)), cuts, weight(s.nodes[node].draining), weight(node < s.roster.Workers), weight(node != s.host)}
	}
	dropped := accused
	if slices.Compare(blame(reporter), blame(accused)) > 0 {
		dropped = reporter
	}
	s.lose(dropped, fmt.Sprintf("the link from %s to %s failed: %s", s.roster.Name(reporter), s.roster.Name(accused), cause))
	s.settle()
}

func weight(holds bool) int {
	if holds {
		return 1
	}
	return 0
}

func (s *Scheduler) stalled(node int, id uint64, stall Stall) {
	if g := s.openedBy(node, id); g != nil && g.Elastic {
		g.stalls[node] = stall
		if stall == "" {
			delete(g.stalls, node)
		}
		s.settle()
	}
}

// dropHung drops one idle member of a group in which at least half are waiting, and reports whether there was one.
// So members that are all slow stay, and so does one that is busy in a call, or in a save, or that has a last copy.
func (s *Scheduler) dropHung() bool {
	for _, id := range s.groupIDs() {
		g := s.groups[id]
		if len(g.stalls) < 2 || len(g.excluding) > 0 {
			continue
		}
		stalls, members := map[Stall][]int{}, 0
		for _, member := range g.Members {
			if s.remains(g, member) && g.from[member] != never {
				stalls[g.stalls[member]] = append(stalls[g.stalls[member]], member)
				members++
			}
		}
		if 2*len(stalls[Waiting]) < members {
			continue
		}
		if at := slices.IndexFunc(stalls[Idle], s.canDoWithout); at >= 0 {
			s.lose(stalls[Idle][at], fmt.Sprintf("its program seems to hang: it made no call while %s waited in %s for the step timeout; "+
				"if it was only slow, raise GRADWIRE_STEP_TIMEOUT and GRADWIRE_TIMEOUT", s.roster.Names(stalls[Waiting]), g.Label))
			return true
		}
	}
	return false
}

// canDoWithout lets a hung worker take with it the groups that are not elastic: they would time out anyway.
func (s *Scheduler) canDoWithout(worker int) bool {
	return !s.holdsLastCopy(worker) && (worker != s.host || s.Replicated())
}
