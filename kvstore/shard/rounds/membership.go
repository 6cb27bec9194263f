package rounds

import "math"

const never = math.MaxUint32

// Membership says whom the rounds wait for. The trackers of a group's shards on one loop share it.
//
// A replacement joins in two phases, since every loop must count it from the same step. Each loop first reserves a step
// that nobody has begun there, and closes no round of it without the replacement, which then takes the latest of those.
type Membership struct {
	ended  []uint32 // by member: the steps that it has ended
	from   []uint32 // by member: the first step in which it counts, or never
	latest uint32   // the last step that any member is known to have begun
}

// NewMembership has every member from step 0.
func NewMembership(members int) *Membership {
	return &Membership{ended: make([]uint32, members), from: make([]uint32, members)}
}

// End records that a member has ended so many steps.
func (m *Membership) End(member int, steps uint32) {
	m.ended[member] = max(m.ended[member], steps)
	m.latest = max(m.latest, steps)
}

// Begin records that some member has begun a step.
func (m *Membership) Begin(step uint32) { m.latest = max(m.latest, step) }

// Restore makes a replacement present from the step at which it joined in an earlier epoch.
func (m *Membership) Restore(member int, from uint32) {
	m.from[member] = from
	m.ended[member] = from
}

// Drop makes a member absent.
func (m *Membership) Drop(member int) {
	m.ended[member] = 0
	m.from[member] = never
}

// Reserve makes an absent member present from a step that has not begun, and returns that.
func (m *Membership) Reserve(member int) uint32 {
	m.from[member] = m.latest + 1
	m.ended[member] = m.from[member]
	return m.from[member]
}

// Admit moves a member that has reserved to the step that it joins at, which is no earlier.
func (m *Membership) Admit(member int, step uint32) {
	m.ended[member] = max(m.ended[member], step)
	m.from[member] = max(m.from[member], step)
	m.latest = max(m.latest, m.from[member]-1) // It may now read what the earlier steps left.
}

// Present reports whether a member counts in any step to come.
func (m *Membership) Present(member int) bool { return m.from[member] != never }

// Counts reports whether a member takes part in a step.
func (m *Membership) Counts(member int, step uint32) bool {
	return m.Present(member) && m.from[member] <= step
}

// Senior is the first of the members who have been present longest, or -1 if all are absent.
func (m *Membership) Senior() int {
	senior := -1
	for member, from := range m.from {
		if from != never && (senior < 0 || from < m.from[senior]) {
			senior = member
		}
	}
	return senior
}
