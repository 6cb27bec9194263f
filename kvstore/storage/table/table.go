// Package table is one part of a hash table of rows. It takes no locks, and does I/O only through a Disk that it is given.
//
// An index maps each id to a slot, and a slot is a position in several planes: the weights, each part of the
// optimizer's state, and the bookkeeping. All of them are mapped outside the Go heap. With MaxMemory, a tier holds
// the weights and the state in place of their planes, and a coldDirectory may take the place of the index.
package table

import (
	"cmp"
	"slices"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/tensor"
)

// readIDs is how many rows are found before any is copied.
const readIDs = 256

// Table is not safe for concurrent use. Its owner must Free it.
type Table struct {
	// Steps is for the caller to count updates in. SetState resets it when the class changes.
	Steps uint64

	spec    Spec
	parts   int
	clock   int64 // the number of the latest round
	evicted int64

	rows    directory
	weights plane[byte]
	state   State
	planes  [3]plane[float32] // of the state

	candidates  directory    // ids that were pushed, but are not yet admitted
	occurrences plane[int64] // by candidate

	// tier is nil unless the spec is Tiered. unusable is why it could not be made.
	tier     *tier
	disk     Disk
	unusable error
	located  [batchIDs]int32 // scratch memory for a fetch

	newcomers newcomers
	// Scratch memory for a 16-bit row.
	widened  []float32
	narrowed []byte
}

// New makes one of a table's parts, for a spec that passed Check. It maps nothing until it has something to hold.
func New(spec Spec, parts int) *Table {
	t := &Table{
		spec:        spec,
		parts:       parts,
		rows:        newDirectory(spec.ordersRows()),
		candidates:  newDirectory(spec.Budgeted() || spec.MaxAge > 0),
		occurrences: newPlane[int64](1),
	}
	if !spec.Tiered() {
		t.weights = newPlane[byte](spec.storedBytes())
	}
	return t
}

// Stored is a row's weights, of the spec's DType. They, and the row's Slots, may be written if the latest Round, Place
// or Restore returned the row, and then last until the table next changes or is tidied. Any other row lasts until the next call.
func (t *Table) Stored(slot int32) []byte {
	if t.tier != nil {
		return t.tier.format.weights(t.tier.slot(slot))
	}
	return t.weights.row(slot)
}

// Read copies the rows of ids, which may repeat, and never changes the table. An id with no row reads as its
// first value, or as zeros if it has yet to be admitted.
func (t *Table) Read(ids []int64, into []float32) {
	for batch := range slices.Chunk(ids, readIDs) {
		t.readBatch(batch, into[:len(batch)*t.spec.Dim])
		into = into[len(batch)*t.spec.Dim:]
	}
}

func (t *Table) readBatch(ids []int64, into []float32) {
	var slots [readIDs]int32
	var starts [readIDs]*byte
	t.rows.findAll(ids, slots[:])
	// A row that cannot be copied as it lies is gathered from its own place, and then filled in.
	block, dim := tensor.BytesOf(into), t.spec.Dim
	for i, slot := range slots[:len(ids)] {
		switch starts[i] = &block[4*dim*i]; {
		case !t.inMemory(slot):
		case t.spec.DType == Float32:
			starts[i] = &t.Stored(slot)[0]
		case t.tier != nil:
			t.tier.prefetch(slot)
		default:
			buffer.PrefetchRow(t.Stored(slot))
		}
	}
	if t.spec.DType == Float32 {
		buffer.Gather(block, starts[:len(ids)], 4*dim)
	}
	for i, id := range ids {
		switch row := into[i*dim:][:dim]; {
		case starts[i] != &block[4*dim*i]:
		case slots[i] != none:
			t.ReadWeights(slots[i], row)
		default:
			t.spec.ReadAbsent(id, row, t.narrowedRow())
		}
	}
}

func (t *Table) inMemory(slot int32) bool {
	return slot != none && (t.tier == nil || t.tier.cache.find(slot) != none)
}

// Stats describes a shard.
type Stats struct {
	Rows       int64 `json:"rows"`
	Candidates int64 `json:"candidates"`
	Evicted    int64 `json:"evicted"` // rows dropped so far, for their age or for room
	Bytes      int64 `json:"bytes"`   // what MaxBytes bounds: live rows and candidates, with their state and bookkeeping
	// With MaxMemory, the rows that this copy has fetched from disk, and the rows and ids that it had to read on the spot.
	Fetched int64 `json:"fetched,omitempty"`
	Stalls  int64 `json:"stalls,omitempty"`
}

// Stats takes constant time.
func (t *Table) Stats() Stats {
	stats := Stats{
		Rows:       int64(t.rows.count),
		Candidates: int64(t.candidates.count),
		Evicted:    t.evicted,
		Bytes:      int64(t.rows.count*t.spec.rowBytes(t.state) + t.candidates.count*candidateBytes),
	}
	if t.tier != nil {
		stats.Fetched = int64(t.tier.reads.tally.fetched)
		stats.Stalls = int64(t.tier.reads.tally.stalls)
	}
	if t.rows.cold != nil {
		stats.Stalls += int64(t.rows.cold.tally.stalls)
	}
	return stats
}

// Reset empties the table.
func (t *Table) Reset() error {
	disk := t.disk
	t.Free()
	t.UseDisk(disk)
	return t.Err()
}

// Free unmaps everything, and leaves the table as New made it.
func (t *Table) Free() {
	t.tier.free()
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
	if err := cmp.Or(t.weights.reserve(rows), t.tier.reserve(rows)); err != nil {
		return err
	}
	for which := range t.planes {
		if err := t.planes[which].reserve(rows); err != nil {
			return err
		}
	}
	if err := t.candidates.reserve(candidates); err != nil {
		return err
	}
	return t.occurrences.reserve(candidates)
}
