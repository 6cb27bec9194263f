package pieces

import (
	"math/bits"
	"slices"
)

// KeptMarks is how many of the latest marks a Journal can give the changes since.
const KeptMarks = 8

// spareRemovals is how many removals a period may list, beyond a quarter of the items.
const spareRemovals = 1 << 16

// Journal records which items of an array have changed since each of its marks. It costs nothing until the first mark,
// and then a bit for each item and mark. It may forget its marks at any time, which only makes a save larger.
type Journal struct {
	periods []period // oldest first
}

// period runs from one mark to the next.
type period struct {
	mark  uint64
	clock int64
	Delta
}

// Delta is what has changed since a mark.
type Delta struct {
	// Touched has the items that have been written, and still exist. It may be shorter than the array.
	Touched Marks
	// Removed may repeat an id, or list one that has come back.
	Removed []int64
	// Elapsed is how far the owner's clock has moved.
	Elapsed int64
}

// Record notes writes of items, whose numbers start at first. It passes over those that are negative.
func Record[T int32 | int64](j *Journal, first T, items ...T) {
	if len(j.periods) == 0 {
		return
	}
	touched := &j.periods[len(j.periods)-1].Touched
	for _, item := range items {
		if item >= 0 {
			touched.Grow(int(item-first) + 1)
			touched.Set(int(item - first))
		}
	}
}

// Remove records that an item with the given id is gone, from an array of so many.
func (j *Journal) Remove(item int, id int64, items int) {
	if len(j.periods) == 0 {
		return
	}
	for i := range j.periods {
		if touched := j.periods[i].Touched; touched.Holds(item) {
			touched.Clear(item)
		}
	}
	latest := &j.periods[len(j.periods)-1]
	latest.Removed = append(latest.Removed, id)
	if len(latest.Removed) > spareRemovals+items/4 {
		j.Forget()
	}
}

// Bytes is the journal's memory.
func (j *Journal) Bytes() (bytes int) {
	for i := range j.periods {
		bytes += 8 * (cap(j.periods[i].Touched) + cap(j.periods[i].Removed))
	}
	return bytes
}

// Forget follows a change of every item.
func (j *Journal) Forget() { j.periods = nil }

// Mark names the present moment, and returns the changes since an earlier mark, if it still knows that.
func (j *Journal) Mark(mark, since uint64, clock int64) (delta Delta, known bool) {
	first := slices.IndexFunc(j.periods, func(p period) bool { return p.mark == since })
	if first >= 0 {
		delta.Elapsed = clock - j.periods[first].clock
		for _, p := range j.periods[first:] {
			delta.Touched.Grow(64 * len(p.Touched))
			for i, word := range p.Touched {
				delta.Touched[i] |= word
			}
			delta.Removed = append(delta.Removed, p.Removed...)
		}
	}
	if len(j.periods) == KeptMarks {
		j.periods = slices.Delete(j.periods, 0, 1)
	}
	j.periods = append(j.periods, period{mark: mark, clock: clock})
	return delta, first >= 0
}

// Grow makes room for so many items.
func (m *Marks) Grow(items int) {
	if words := (items + 63) / 64; words > len(*m) {
		*m = append(*m, make(Marks, words-len(*m))...)
	}
}

// Holds is Has for an item that may lie past the end.
func (m Marks) Holds(item int) bool { return item>>6 < len(m) && m.Has(item) }

// Clear clears an item's flag.
func (m Marks) Clear(item int) { m[item>>6] &^= 1 << (item & 63) }

// Count is the number of flags that are set.
func (m Marks) Count() (count int) {
	for _, word := range m {
		count += bits.OnesCount64(word)
	}
	return count
}

// Next is the first item from the given one on whose flag is set, or -1.
func (m Marks) Next(from int) int {
	for ; from>>6 < len(m); from = from&^63 + 64 {
		if word := m[from>>6] >> (from & 63); word != 0 {
			return from + bits.TrailingZeros64(word)
		}
	}
	return -1
}

// Cursor finds the items of a list by their positions in it. The zero value is at the start.
type Cursor struct {
	// Where the latest walk began, and where it ended.
	begun, ended place
}

type place struct{ position, item int }

// Walk calls visit with count items of a list, from the position first. next gives the list's first item from a given one on,
// or -1. A walk may repeat or skip ahead, but may not begin before the last did. It reports whether the list has those items.
func (c *Cursor) Walk(first, count int, next func(from int) int, visit func(i, item int)) bool {
	at := c.ended
	if first < at.position {
		at = c.begun
	}
	if first < at.position {
		return false
	}
	for ; at.position < first+count; at.position++ {
		if at.position == first {
			c.begun = at
		}
		item := next(at.item)
		if item < 0 {
			return false
		}
		if at.position >= first {
			visit(at.position-first, item)
		}
		at.item = item + 1
	}
	c.ended = at
	return true
}

// Passed is the item before which no later walk will look.
func (c *Cursor) Passed() int { return c.begun.item }
