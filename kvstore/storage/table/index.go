package table

import (
	"slices"

	"github.com/gradwire/gradwire/core/base/buffer"
)

// cell is an id's tag and its slot plus one, so that fresh memory is empty.
type cell struct{ tag, occupant uint32 }

func (c cell) empty() bool { return c.occupant == 0 }
func (c cell) slot() int32 { return int32(c.occupant - 1) }

func tagOf(id int64) uint32 { return uint32(mix(uint64(id)) >> 32) }

// index finds slots by tag, with linear probing. It is at most three quarters full.
// Cells lie in the order of their tags, so growing is one sequential pass that reads no ids.
// That order never leaves the index: inserting in it would pile a smaller index's cells into one run.
type index struct{ slab[cell] }

func (x *index) start(tag uint32) int { return int(uint64(tag) * uint64(len(x.items)) >> 32) }

func (x *index) next(position int) int {
	if position++; position == len(x.items) {
		return 0
	}
	return position
}

// seek returns the first position, from the given one, that has the tag or is empty.
func (x *index) seek(tag uint32, position int) int {
	for x.items[position].tag != tag && !x.items[position].empty() {
		position = x.next(position)
	}
	return position
}

func (x *index) insert(added cell) {
	position := x.start(added.tag)
	for !x.items[position].empty() {
		position = x.next(position)
	}
	x.items[position] = added
}

// remove closes the gap with later cells of the run, so that churn leaves no tombstones.
func (x *index) remove(removed cell) {
	gap := x.start(removed.tag)
	for x.items[gap] != removed {
		gap = x.next(gap)
	}
	for position := x.next(gap); !x.items[position].empty(); position = x.next(position) {
		// A cell may move back as far as its start. As unsigned numbers, distances that wrap are the longest.
		if uint(position-x.start(x.items[position].tag)) >= uint(position-gap) {
			x.items[gap], gap = x.items[position], position
		}
	}
	x.items[gap] = cell{}
}

// reserve makes room for count cells.
func (x *index) reserve(count int) error {
	if 4*count <= 3*len(x.items) {
		return nil
	}
	grown, err := newSlab[cell](max(2*count, pageBytes/sizeOf[cell]()))
	if err != nil {
		return err
	}
	old := x.slab
	x.slab = grown
	// The old cells are given back as they go, so that growing never holds much more than the new ones.
	for cells := range slices.Chunk(old.items, 4*hugePageBytes/sizeOf[cell]()) {
		for _, moved := range cells {
			if !moved.empty() {
				x.insert(moved)
			}
		}
		buffer.Discard(slab[cell]{items: cells}.bytes())
	}
	old.free()
	return nil
}
