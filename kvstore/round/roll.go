package round

import "math"

const never = math.MaxUint32

// Roll says whom a server's rounds wait for. All the ledgers of a group share one. After any change its owner
// calls Advance on each.
//
// A replacement joins in two phases, since every server must count it from the same step. Each first reserves
// a step that nobody has begun there, which no round of can then close. The replacement takes the latest of those.
type Roll struct {
	ended  []uint32 // by member: the steps that it has ended
	from   []uint32 // by member: the first step in which it counts, or never
	latest uint32   // the last step that any member is known to have begun
}

// NewRoll has every member from step 0.
func NewRoll(members int) *Roll {
	return &Roll{ended: make([]uint32, members), from: make([]uint32, members)}
}

// Members includes those who are absent.
func (r *Roll) Members() int { return len(r.from) }

// End records that a member has ended so many steps.
func (r *Roll) End(member int, steps uint32) {
	r.ended[member], r.latest = max(r.ended[member], steps), max(r.latest, steps)
}

// Drop makes a member absent. Call Forget on every ledger first.
func (r *Roll) Drop(member int) { r.ended[member], r.from[member] = 0, never }

// Reserve makes an absent member present from a step that has not begun, and returns that.
func (r *Roll) Reserve(member int) uint32 {
	r.ended[member], r.from[member] = r.latest+1, r.latest+1
	return r.from[member]
}

// Admit moves a member that has reserved to the step that it joins at, which is no earlier.
func (r *Roll) Admit(member int, step uint32) {
	if r.Present(member) {
		r.ended[member], r.from[member] = max(r.ended[member], step), max(r.from[member], step)
		r.latest = max(r.latest, r.from[member]-1) // it may now read what the earlier steps left
	}
}

// Present reports whether a member counts in any step to come.
func (r *Roll) Present(member int) bool { return r.from[member] != never }

// Counts reports whether a member takes part in a step.
func (r *Roll) Counts(member int, step uint32) bool {
	return r.Present(member) && r.from[member] <= step
}

// Uneven reports whether some member has yet to begin a step that another has.
func (r *Roll) Uneven() bool {
	for member, ended := range r.ended {
		if r.Present(member) && ended < r.latest {
			return true
		}
	}
	return false
}

// Senior is the first of the members who have been present longest, or -1 if all are absent.
func (r *Roll) Senior() int {
	senior := -1
	for member, from := range r.from {
		if from != never && (senior < 0 || from < r.from[senior]) {
			senior = member
		}
	}
	return senior
}
