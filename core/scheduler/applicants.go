package scheduler

import (
	"fmt"
	"iter"
)

// applicant is a process that has asked to join.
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

// comesLater reports whether it asks for a place that the job forms without.
func (a applicant) comesLater() bool { return a.Joins || !a.Server && a.Size.startsVacant(a.Rank) }

// idRange is the range of node IDs that the job forms with, of the applicant's role.
func (a applicant) idRange() (first, end int) {
	if a.Server {
		return a.Size.Workers, a.Size.Workers + a.Size.Servers
	}
	return 0, a.Size.Workers - a.Size.Vacant
}

func (a applicant) String() string {
	if a.Rank < 0 {
		return fmt.Sprintf("a process with no rank (%v)", a.Contact)
	}
	return fmt.Sprintf("%s (%v)", a.Size.Name(a.node()), a.Contact)
}

// applicants are those that the scheduler has accepted.
type applicants struct {
	all       []*applicant // in the order in which they came
	bySession map[Session]*applicant
	claims    []*applicant // by the node ID that each asks for
	// These are by role: true for servers.
	unranked map[bool][]*applicant
	counts   map[bool]int
}

func newApplicants(size Size) applicants {
	return applicants{bySession: map[Session]*applicant{}, claims: make([]*applicant, size.Workers+size.Servers),
		unranked: map[bool][]*applicant{}, counts: map[bool]int{}}
}

// add takes an applicant that has no conflict.
func (a *applicants) add(newcomer applicant) {
	a.all = append(a.all, &newcomer)
	a.bySession[newcomer.session] = &newcomer
	a.counts[newcomer.Server]++
	if newcomer.Rank >= 0 {
		a.claims[newcomer.node()] = &newcomer
	} else {
		a.unranked[newcomer.Server] = append(a.unranked[newcomer.Server], &newcomer)
	}
}

func (a *applicants) sessions() (sessions []Session) {
	for _, waiting := range a.all {
		sessions = append(sessions, waiting.session)
	}
	return sessions
}

// byID yields each node ID with the applicant that has asked for it, or else the next of its role that asked for none, or nil.
func (a *applicants) byID(size Size) iter.Seq2[int, *applicant] {
	return func(yield func(int, *applicant) bool) {
		unranked := a.unranked[false]
		for node, holder := range a.claims {
			if node == size.Workers {
				unranked = a.unranked[true]
			}
			if holder == nil && len(unranked) > 0 && !size.startsVacant(node) {
				holder, unranked = unranked[0], unranked[1:]
			}
			if !yield(node, holder) {
				return
			}
		}
	}
}
