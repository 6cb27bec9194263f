// Package rows is the bookkeeping of sparse calls: which ids are distinct, where each occurs, and how their rows
// are pooled into bags. It is pure logic.
package rows

import (
	"math/bits"
	"slices"
)

// MaxIDs bounds the ids that one call, or one round at one server, may have for a key.
const MaxIDs = 1 << 30

// LargestKept is the most ids for which scratch memory is worth keeping between calls.
const LargestKept = 1 << 17

// Distinct numbers ids in the order of their first occurrence. Its memory is reused from one Reset to the next.
type Distinct struct {
	// IDs are by number.
	IDs []int64
	// cells is an open-addressed table of numbers plus one, at most half full.
	cells []int32
	shift int
}

// Reset forgets every id, and makes room for most of them.
func (d *Distinct) Reset(most int) {
	// A collision is a mispredicted branch, so a table that still fits the first cache is made emptier.
	const smallWidth = 13
	width := bits.Len(uint(most)) + 1
	width = max(width, min(width+2, smallWidth))
	d.IDs = d.IDs[:0]
	d.shift = 64 - width
	d.cells = resized(d.cells, 1<<width)
	clear(d.cells)
}

func mix(id int64) uint64 {
	const odd = 0x9e3779b97f4a7c15
	mixed := uint64(id) * odd
	return (mixed ^ mixed>>32) * odd
}

// Add returns an id's number, and whether it is new.
func (d *Distinct) Add(id int64) (number int32, added bool) {
	for at := mix(id) >> d.shift; ; at = (at + 1) & uint64(len(d.cells)-1) {
		switch cell := d.cells[at]; {
		case cell == 0:
			d.IDs = append(d.IDs, id)
			d.cells[at] = int32(len(d.IDs))
			return int32(len(d.IDs) - 1), true
		case d.IDs[cell-1] == id:
			return cell - 1, false
		}
	}
}

// AddAll is Add of each id, and writes their numbers. No processor can predict whether an id is new, so nothing
// branches on that: each id is first written after the known ones, and an empty cell is read as pointing there.
func (d *Distinct) AddAll(ids []int64, numbers []int32) {
	count, cells, shift := int32(len(d.IDs)), d.cells, uint(d.shift)%64
	known := slices.Grow(d.IDs, len(ids))[:len(d.IDs)+len(ids)]
	for position, id := range ids {
		known[count] = id
		for at := mix(id) >> shift; ; at = (at + 1) & uint64(len(cells)-1) {
			number := cells[at] - 1
			isNew := number >> 31 // all ones, or zero
			number += isNew & (count + 1)
			if known[number] == id {
				cells[at] = number + 1
				numbers[position] = number
				count -= isNew
				break
			}
		}
	}
	d.IDs = known[:count]
}

// resized has undefined contents.
func resized[T any](items []T, length int) []T {
	if cap(items) < length {
		return make([]T, length)
	}
	return items[:length]
}
