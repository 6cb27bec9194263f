package table

import (
	"slices"

	"github.com/gradwire/gradwire/kvstore/rows"
)

// newcomers are the ids of a round that have no row. The slices are kept, so that later rounds allocate nothing.
type newcomers struct {
	ids       []int64
	positions []int // in the round's ids
	// With admission only:
	candidates  []int32 // each one's slot as a candidate, or none
	occurrences []int64 // with this round's, and at most AdmitAfter
}

// Round records one round of pushes to distinct ids, and sets slots[i] to the row of ids[i], or to -1 if it has none.
// With AdmitAfter above 1, counts[i] is how often ids[i] occurred.
//
// What has now gone MaxAge rounds without a push is dropped. At the budget, Evict drops the rows that were pushed
// longest ago, but never one of this round's: if those fill the share, the remaining new ids get no row.
//
// If the new rows do not fit, the round is refused. It then counts as one with no pushes, so that a full table
// with MaxAge can recover, and slots means nothing.
func (t *Table) Round(ids []int64, counts []uint32, slots []int32) error {
	t.clock++
	if len(ids) > rows.LargestKept {
		defer func() { t.newcomers = newcomers{} }()
	}
	slots = slots[:len(ids)]
	t.rows.findAll(ids, slots)
	admitted := t.findNewcomers(ids, counts, slots)
	room := t.spec.capacity(t.parts, t.state)
	if err := t.prepare(slots, admitted, t.state, t.clock); err != nil {
		t.expire()
		return err
	}

	// Nothing fails from here on. Marking comes first, since it shields this round's ids from being dropped.
	t.rows.touch(slots, t.clock)
	t.preserveRows(slots...)
	t.candidates.touch(t.newcomers.candidates, t.clock)
	t.expire()
	if t.spec.Evict {
		t.evicted += t.rows.trim(room.rows-admitted, t.clock-1)
	}
	t.createRows(slots, room.rows)
	if t.spec.admits() {
		t.countCandidates(slots, room.candidates)
	}
	return nil
}

// Fits reports whether SetState and then Round would succeed. It changes nothing that a caller can see.
// slots is scratch memory.
func (t *Table) Fits(wanted State, ids []int64, counts []uint32, slots []int32) error {
	wanted = t.complete(wanted)
	if err := t.checkState(wanted); err != nil {
		return err
	}
	t.rows.findAll(ids, slots)
	return t.prepare(slots, t.findNewcomers(ids, counts, slots), wanted, t.clock+1)
}

// findNewcomers fills t.newcomers, and returns how many of them are due a row.
func (t *Table) findNewcomers(ids []int64, counts []uint32, slots []int32) (admitted int) {
	n := &t.newcomers
	n.ids, n.positions, n.occurrences = n.ids[:0], n.positions[:0], n.occurrences[:0]
	for position, slot := range slots {
		if slot == none {
			n.ids, n.positions = append(n.ids, ids[position]), append(n.positions, position)
		}
	}
	if !t.spec.admits() {
		return len(n.ids)
	}
	n.candidates = slices.Grow(n.candidates[:0], len(n.ids))[:len(n.ids)]
	t.candidates.findAll(n.ids, n.candidates)
	for i, candidate := range n.candidates {
		var before int64
		if candidate != none {
			before = *t.occurrences.at(candidate)
		}
		n.occurrences = append(n.occurrences, before+min(int64(counts[n.positions[i]]), t.spec.AdmitAfter-before))
		if n.occurrences[i] == t.spec.AdmitAfter {
			admitted++
		}
	}
	return admitted
}

// prepare checks the budget, and maps all the memory that the round with the given number needs.
func (t *Table) prepare(slots []int32, admitted int, state State, round int64) error {
	if len(t.newcomers.ids) == 0 {
		return nil
	}
	room := t.spec.capacity(t.parts, state)
	rows := t.rows.count + admitted
	if t.spec.MaxAge > 0 {
		rows -= t.rows.countStale(round-t.spec.MaxAge, slots)
	}
	if admitted > 0 && rows > room.rows && (!t.spec.Evict || room.rows == 0) {
		return t.overBudget(rows, state)
	}
	candidates := 0
	if t.spec.admits() {
		candidates = min(t.candidates.count+len(t.newcomers.ids), room.candidates)
	}
	return t.reserve(min(rows, room.rows), candidates)
}

func (t *Table) expire() {
	if t.spec.MaxAge > 0 {
		t.evicted += t.rows.trim(0, t.clock-t.spec.MaxAge)
		t.candidates.trim(0, t.clock-t.spec.MaxAge)
	}
}

// createRows gives rows to the admitted newcomers, while there is room.
func (t *Table) createRows(slots []int32, room int) {
	n := &t.newcomers
	for i, id := range n.ids {
		if t.rows.count >= room {
			return
		}
		if t.spec.admits() {
			if n.occurrences[i] < t.spec.AdmitAfter {
				continue
			}
			if n.candidates[i] != none {
				t.candidates.remove(n.candidates[i])
			}
		}
		if t.rows.cold != nil {
			t.rows.cold.prefetch(n.ids[min(i+prefetchAhead, len(n.ids)-1)])
		}
		slots[n.positions[i]] = t.addRow(id)
	}
}

// addRow gives an absent id its first value and fresh state. The caller has reserved room.
func (t *Table) addRow(id int64) (slot int32) {
	slot = t.rows.add(id, t.clock)
	t.renewRow(slot)
	t.storeFirst(id, slot)
	for which, width := range t.state.Widths {
		if width > 0 {
			fill(t.Slot(which, slot), t.state.Initial[which])
		}
	}
	return slot
}

// countCandidates remembers the newcomers that still have no row. It forgets the oldest candidates to make room,
// but never one of this round's: else a batch larger than the room would keep any id from being admitted.
func (t *Table) countCandidates(slots []int32, room int) {
	n := &t.newcomers
	t.candidates.trim(room, t.clock-1)
	for i, candidate := range n.candidates {
		if slots[n.positions[i]] != none {
			continue
		}
		if candidate == none {
			if t.candidates.trim(room-1, t.clock-1); t.candidates.count >= room {
				continue
			}
			candidate = t.candidates.add(n.ids[i], t.clock)
		}
		t.occurrences.preserve(candidate)
		*t.occurrences.at(candidate) = n.occurrences[i]
	}
}
