package table

import "github.com/gradwire/gradwire/core/base/status"

// maxRestoredAge keeps ages far from overflow.
const maxRestoredAge = 1 << 62

// Candidate is an id that has occurred Count times, too few to be admitted, and was last pushed Age rounds ago.
type Candidate struct{ ID, Count, Age int64 }

// Scan fills slots with the next live rows, in an order that holds until the next Round. Start from cursor 0,
// and stop when nothing is filled.
func (t *Table) Scan(cursor int, slots []int32) (filled, next int) {
	return t.rows.scan(cursor, len(slots), func(i int, slot int32) { slots[i] = slot })
}

// ID is the id of a row.
func (t *Table) ID(slot int32) int64 { return t.rows.record(slot).id }

// Age is the number of rounds since a row's last push.
func (t *Table) Age(slot int32) int64 { return t.clock - t.rows.record(slot).pushed }

func (t *Table) candidateAge(slot int32) int64 { return t.clock - t.candidates.records.at(slot).pushed }

// ScanCandidates is Scan for candidates.
func (t *Table) ScanCandidates(cursor int, into []Candidate) (filled, next int) {
	return t.candidates.scan(cursor, len(into), func(i int, slot int32) {
		into[i] = Candidate{t.candidates.records.at(slot).id, *t.occurrences.at(slot), t.candidateAge(slot)}
	})
}

// Restore adds a saved row, whose weights and Slots the caller must fill. Rows may come in any order, if Restored
// follows the last. It ignores the budget, so that a checkpoint loads whole on any number of servers.
func (t *Table) Restore(id, age int64) (slot int32, err error) {
	if err := t.checkSaved(id, age); err != nil {
		return none, err
	}
	if err := t.reserve(t.rows.count+1, 0); err != nil {
		return none, err
	}
	slot = t.rows.add(id, t.clock-age)
	t.renewRow(slot)
	return slot, nil
}

// RestoreCandidate is Restore for a candidate.
func (t *Table) RestoreCandidate(saved Candidate) error {
	if !t.spec.admits() || saved.Count < 0 || saved.Count > t.spec.AdmitAfter {
		return status.Errorf(status.Argument, "the saved id %d has a count of %d, which does not fit %v", saved.ID, saved.Count, t.spec)
	}
	if err := t.checkSaved(saved.ID, saved.Age); err != nil {
		return err
	}
	if err := t.reserve(0, t.candidates.count+1); err != nil {
		return err
	}
	slot := t.candidates.add(saved.ID, t.clock-saved.Age)
	t.occurrences.preserve(slot)
	*t.occurrences.at(slot) = saved.Count
	return nil
}

func (t *Table) checkSaved(id, age int64) error {
	if age < 0 || age > maxRestoredAge {
		return status.Errorf(status.Argument, "the saved id %d has an impossible age of %d rounds", id, age)
	}
	if t.rows.find(id) != none || t.candidates.find(id) != none {
		return status.Errorf(status.Argument, "the id %d was saved twice", id)
	}
	return nil
}

// Restored puts what was restored in order of age. It must come before the next Round.
func (t *Table) Restored() {
	t.rows.recency.sort(t.Age)
	t.candidates.recency.sort(t.candidateAge)
}
