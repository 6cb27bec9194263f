package table

import (
	"math"

	"github.com/gradwire/gradwire/core/base/status"
)

// State describes what an optimizer keeps beside each row.
type State struct {
	Class   string
	Widths  [3]int     // floats per row of each part: 0 if unused, 1 if row-wise, or Dim
	Initial [3]float32 // what a part starts as
}

// State describes the parts that exist, which may be more than the latest SetState asked for.
func (t *Table) State() State { return t.state }

// Slot is the memory of one part of a row's state, until the next Round, Restore or SetState.
// The part must exist. Stored says when it may be written.
func (t *Table) Slot(which int, slot int32) []float32 {
	if t.tier != nil {
		return t.tier.format.state(which, t.tier.slot(slot))
	}
	return t.planes[which].row(slot)
}

// SetState gives every row the parts that wanted has. The same class keeps the parts that exist, even those that
// it no longer asks for. Another class, or none, drops them and resets Steps.
//
// It fails, and changes nothing, if memory runs out or if the new parts would take a table that cannot evict past
// MaxBytes. One that can evict returns to its budget in the next Round.
func (t *Table) SetState(wanted State) error {
	wanted = t.complete(wanted)
	if err := t.checkState(wanted); err != nil {
		return err
	}
	continued := wanted.Class != "" && wanted.Class == t.state.Class
	changesClass := wanted.Class != t.state.Class
	if wanted != t.state {
		replace := t.replacePlanes
		if t.tier != nil {
			replace = t.replaceTier
		}
		if err := replace(wanted, continued); err != nil {
			return err
		}
		t.state = wanted
		t.rows.journal.Forget()
	}
	if changesClass {
		t.Steps = 0
	}
	return nil
}

// complete adds the parts that the same class keeps.
func (t *Table) complete(wanted State) State {
	if wanted.Class == "" {
		return State{}
	}
	for which, width := range wanted.Widths {
		if wanted.Class == t.state.Class && width == 0 {
			wanted.Widths[which] = t.state.Widths[which]
			wanted.Initial[which] = t.state.Initial[which]
		}
	}
	return wanted
}

func (t *Table) checkState(wanted State) error {
	for _, width := range wanted.Widths {
		if width != 0 && width != 1 && width != t.spec.Dim {
			return status.Errorf(status.Argument, "optimizer state of width %d does not fit %v", width, t.spec)
		}
	}
	room := t.spec.capacity(t.parts, wanted).rows
	if !t.spec.Evict && t.rows.count > room && room < t.spec.capacity(t.parts, t.state).rows {
		return t.overBudget(t.rows.count, wanted)
	}
	return nil
}

func (t *Table) replacePlanes(wanted State, continued bool) error {
	// After the exchange below, spare holds the old planes. Before it, it holds the new.
	var spare [3]plane[float32]
	defer func() {
		for which := range spare {
			spare[which].free()
		}
	}()
	replaced := func(which int) bool { return !continued || wanted.Widths[which] != t.state.Widths[which] }
	for which, width := range wanted.Widths {
		if replaced(which) {
			spare[which] = newPlane[float32](width)
			if err := spare[which].reserve(t.rows.used); err != nil {
				return err
			}
		}
	}
	for which, initial := range wanted.Initial {
		if !replaced(which) {
			continue
		}
		t.planes[which], spare[which] = spare[which], t.planes[which]
		// Zeros are there already, and take no memory until they are written.
		if spare[which].free(); wanted.Widths[which] > 0 && math.Float32bits(initial) != 0 {
			for slot := range int32(t.rows.used) {
				fill(t.Slot(which, slot), initial)
			}
		}
	}
	return nil
}
