// Package table is one part of a hash table of float32 rows. It does no I/O and takes no locks.
//
// An index maps each id to a slot, and a slot is a position in several planes: the weights, each part of the
// optimizer's state, and the bookkeeping. All of them are mapped outside the Go heap.
package table

import (
	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/tensor"
)

// rowsAhead is how far prefetching runs ahead of copying.
const rowsAhead = 16

// Table is not safe for concurrent use. Its owner must Free it.
type Table struct {
	// Steps is for the caller to count optimizer steps in. SetState resets it with the state.
	Steps uint64

	spec    Spec
	parts   int
	clock   int64 // the number of the latest round
	evicted int64

	rows    directory
	weights plane[float32]
	state   State
	planes  [3]plane[float32] // of the state

	candidates  directory    // ids that were pushed, but are not yet admitted
	occurrences plane[int64] // by candidate

	newcomers newcomers
}

// New makes one of a table's parts, for a spec that passed Check. It maps nothing until it has something to hold.
func New(spec Spec, parts int) *Table {
	return &Table{
		spec:        spec,
		parts:       parts,
		rows:        newDirectory(spec.ordersRows()),
		weights:     newPlane[float32](spec.Dim),
		candidates:  newDirectory(spec.Budgeted() || spec.MaxAge > 0),
		occurrences: newPlane[int64](1),
	}
}

// Weights is a row's memory, until the next Round or Restore. It, and the row's Slots, may be written only if Round,
// Place or Restore has returned the row since the last Snapshot.
func (t *Table) Weights(slot int32) []float32 { return t.weights.row(slot) }

// Read copies the rows of ids, which may repeat, and never changes the table. An id with no row reads as its
// first value, or as zeros if it has yet to be admitted.
func (t *Table) Read(ids []int64, into []float32) {
	var slots [batchIDs]int32
	for dim := t.spec.Dim; len(ids) > 0; {
		batch := ids[:min(batchIDs, len(ids))]
		t.rows.findAll(batch, slots[:])
		for _, slot := range slots[:min(rowsAhead, len(batch))] {
			t.prefetchRow(slot)
		}
		for i, id := range batch {
			if i+rowsAhead < len(batch) {
				t.prefetchRow(slots[i+rowsAhead])
			}
			switch row := into[i*dim:][:dim]; {
			case slots[i] != none:
				copy(row, t.Weights(slots[i]))
			case t.spec.admits():
				clear(row)
			default:
				t.spec.firstValue(id, row)
			}
		}
		ids, into = ids[len(batch):], into[len(batch)*dim:]
	}
}

func (t *Table) prefetchRow(slot int32) {
	if slot != none {
		buffer.PrefetchRow(tensor.BytesOf(t.Weights(slot)))
	}
}

// Stats describes a shard.
type Stats struct {
	Rows       int64 `json:"rows"`
	Candidates int64 `json:"candidates"`
	Evicted    int64 `json:"evicted"` // rows dropped so far, for their age or for room
	Bytes      int64 `json:"bytes"`   // what MaxBytes bounds: live rows and candidates, with their state and bookkeeping
}

// Stats takes constant time.
func (t *Table) Stats() Stats {
	return Stats{
		Rows:       int64(t.rows.count),
		Candidates: int64(t.candidates.count),
		Evicted:    t.evicted,
		Bytes:      int64(t.rows.count*t.spec.rowBytes(t.state) + t.candidates.count*candidateBytes),
	}
}

// Free unmaps everything, and leaves the table as New made it.
func (t *Table) Free() {
	t.rows.free()
	t.weights.free()
	for which := range t.planes {
		t.planes[which].free()
	}
	t.candidates.free()
	t.occurrences.free()
	*t = *New(t.spec, t.parts)
}

// reserve makes room for so many rows and candidates at a time. Failing changes nothing that a caller can see.
func (t *Table) reserve(rows, candidates int) error {
	if err := t.rows.reserve(rows); err != nil {
		return err
	}
	for _, floats := range [...]*plane[float32]{&t.weights, &t.planes[0], &t.planes[1], &t.planes[2]} {
		if err := floats.reserve(rows); err != nil {
			return err
		}
	}
	if err := t.candidates.reserve(candidates); err != nil {
		return err
	}
	return t.occurrences.reserve(candidates)
}
