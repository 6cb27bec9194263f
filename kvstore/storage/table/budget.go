package table

import (
	"errors"
	"fmt"
	"math"

	"github.com/gradwire/gradwire/core/base/status"
)

// What an id costs against MaxBytes, beside its floats.
const (
	recordBytes    = 16
	linkBytes      = 8
	indexBytes     = 16 // two cells, as when the index has just grown
	candidateBytes = recordBytes + linkBytes + indexBytes + 8
)

// Candidates have a fixed part of the budget. Memory that they free cannot hold rows, so a moving line
// between the two would let their peaks add up to more than the budget.
const (
	candidateByteDivisor = 8
	candidatesPerRow     = 4
	minCandidates        = 1 << 16 // under MaxRows, so that a small table can count through large batches
)

// capacity is how many ids one server may hold.
type capacity struct{ rows, candidates int }

// ordersRows reports whether any option needs to find the row that was pushed longest ago.
func (s Spec) ordersRows() bool { return s.Evict || s.MaxAge > 0 }

func (s Spec) rowBytes(state State) int {
	return s.storedBytes() + 4*(state.Widths[0]+state.Widths[1]+state.Widths[2]) + s.bookkeepingBytes()
}

func (s Spec) bookkeepingBytes() int {
	bytes := recordBytes + indexBytes
	if s.ordersRows() {
		bytes += linkBytes
	}
	return bytes
}

// share divides a positive budget, rounding up.
func share(budget int64, parts int) int { return int(budget-1)/parts + 1 }

func (s Spec) capacity(parts int, state State) capacity {
	room := capacity{math.MaxInt, math.MaxInt}
	if s.MaxRows > 0 {
		room.rows = share(s.MaxRows, parts)
		room.candidates = max(minCandidates, min(room.rows, maxSlots)*candidatesPerRow)
	}
	if s.MaxBytes > 0 {
		bytes := share(s.MaxBytes, parts)
		if s.admits() {
			room.candidates = min(room.candidates, max(1, bytes/candidateByteDivisor/candidateBytes))
			bytes = max(0, bytes-room.candidates*candidateBytes)
		}
		room.rows = min(room.rows, bytes/s.rowBytes(state))
	}
	return room
}

func (s Spec) describeCost(state State) string {
	cost := fmt.Sprintf("a row takes %d bytes with its bookkeeping", s.rowBytes(state))
	if state.Widths != [3]int{} {
		cost += " and optimizer state"
	}
	if s.admits() {
		cost += ", and admit_after sets some aside for counting ids"
	}
	return cost
}

// overBudget explains why this server cannot hold so many rows with the given state.
func (t *Table) overBudget(rows int, state State) error {
	room := t.spec.capacity(t.parts, state).rows
	option, budget, cost := "max_rows", t.spec.MaxRows, ""
	if budget == 0 || room < share(budget, t.parts) {
		option, budget, cost = "max_bytes", t.spec.MaxBytes, " ("+t.spec.describeCost(state)+")"
	}
	advice := "raise " + option
	if room > 0 {
		advice += ", or set evict to drop the rows that were pushed longest ago"
	}
	return fullError{status.Errorf(status.Resource, "the table is at its budget of %s=%d: this server's share (1 of %d) holds %d rows%s, and %d are needed; %s",
		option, budget, t.parts, room, cost, rows, advice)}
}

type fullError struct{ error }

func (e fullError) Unwrap() error { return e.error }

// IsFull reports whether an error comes from what the table holds, and not from the memory of its machine.
func IsFull(err error) bool {
	_, full := errors.AsType[fullError](err)
	return full
}
