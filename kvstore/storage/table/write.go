package table

import "math"

// Spec is the table's, with the first values that are in force.
func (t *Table) Spec() Spec { return t.spec }

// Initialize changes the value of every row that is not stored, to what from gives it.
func (t *Table) Initialize(from Spec) { t.spec = t.spec.WithFirstValues(from) }

// Count returns how many of the distinct ids have no row, and how many more rows Place would accept.
func (t *Table) Count(ids []int64) (absent, room int) {
	for _, id := range ids {
		if t.rows.find(id) == none {
			absent++
		}
	}
	room = t.spec.capacity(t.parts, t.state).rows
	if t.spec.Evict && room > 0 {
		return absent, math.MaxInt
	}
	return absent, max(0, room-t.rows.count)
}

// Place returns the row of an id, for its weights to be overwritten outside any round. A new row skips admission,
// and has its first value and fresh state. Either way the row counts as just pushed.
func (t *Table) Place(id int64) (slot int32, err error) {
	if found := t.rows.find(id); found != none {
		t.rows.touch([]int32{found}, t.clock)
		t.preserveRows(found)
		return found, nil
	}
	room := t.spec.capacity(t.parts, t.state).rows
	if t.rows.count >= room && (!t.spec.Evict || room == 0) {
		return none, t.overBudget(t.rows.count+1, t.state)
	}
	if err := t.reserve(min(t.rows.count+1, room), 0); err != nil {
		return none, err
	}
	t.evicted += t.rows.trim(room-1, t.clock)
	t.Delete(id) // It may have been a candidate.
	return t.addRow(id), nil
}

// Delete forgets an id's row and state, or its count towards admission.
func (t *Table) Delete(id int64) {
	t.rows.drop(id)
	t.candidates.drop(id)
}
