package table

import (
	"cmp"
	"math"
	"unsafe"

	"github.com/gradwire/gradwire/core/base/buffer"
)

// frameState says whether a row in memory is on disk too.
type frameState uint8

const (
	clean     frameState = iota // it is
	dirty                       // it is not
	queued                      // it waits for the next write
	writing                     // a copy is being written
	rewritten                   // it has changed since that copy was made
)

// maxUses is how many turns of the clock's hand a row that was popular outlasts.
const maxUses = 15

// frame describes one row in memory.
type frame struct {
	slot  int32
	uses  uint8
	state frameState
	// pins counts the callers that have asked for the row and have yet to read it. A write ends them all.
	pins uint8
	// round is the latest in which it was used, or 0. A pull and the push that follows it are one use.
	round use
}

// use is how a row is wanted: by the number of a round, which is odd, or else as one of these.
type use uint8

const (
	bySweep  use = 0
	byNotice use = 2 // It will soon be wanted by a round.
	byRepeat use = 4 // A round's caller may have asked for it already.
)

func byRound(clock int64) use { return use(2*clock + 1) }

func (u use) isRound() bool { return u%2 == 1 }

// cache holds a tier's hot rows, and chooses which to drop by the CLOCK algorithm.
// Its frames are packed at the start of their planes, so that a cache that shrinks can give memory back.
type cache struct {
	index       index // of the frames, by slot
	frames      plane[frame]
	rows        plane[byte]
	count, peak int
	pinned      int // frames
	hand        int32
}

func newCache(rowBytes int) cache {
	return cache{frames: newPlane[frame](1), rows: newPlane[byte](rowBytes)}
}

func (c *cache) frameBytes() int { return c.rows.width + sizeOf[frame]() + indexBytes }

// slotTag is a bijection, so a cell with a slot's tag is that slot's.
func slotTag(slot int32) uint32 { return uint32(slot) * (golden >> 32) }

// find returns the number of a slot's frame, or none.
func (c *cache) find(slot int32) int32 {
	if c.count == 0 {
		return none
	}
	tag := slotTag(slot)
	return c.index.items[c.index.seek(tag, c.index.start(tag))].slot()
}

// prefetchAhead is how many items early a loop prefetches the cells that it will need.
const prefetchAhead = 16

func (x *index) prefetch(tag uint32) {
	if len(x.items) > 0 {
		buffer.Prefetch(unsafe.Pointer(&x.items[x.start(tag)]))
	}
}

func (c *cache) prefetch(slot int32) { c.index.prefetch(slotTag(slot)) }

// findBatch takes each step for all slots before the next, so that their cache misses overlap. It prefetches the frames.
func (c *cache) findBatch(slots, numbers []int32) {
	for _, slot := range slots {
		c.prefetch(slot)
	}
	for i, slot := range slots {
		numbers[i] = c.find(slot)
		if numbers[i] != none {
			buffer.Prefetch(unsafe.Pointer(c.frames.at(numbers[i])))
		}
	}
}

// want makes a row that is used in several rounds outlast those that are used in one.
func (c *cache) want(number int32, by use) {
	f := c.frames.at(number)
	switch {
	case by == byNotice:
	case f.pins == 0:
		f.pins = 1
		c.pinned++
	case by.isRound() && f.pins < math.MaxUint8:
		f.pins++
	}
	if by == bySweep {
		return
	}
	f.uses = max(f.uses, 1)
	if !by.isRound() {
		return
	}
	if f.round != 0 && f.round != by {
		f.uses = min(f.uses+3, maxUses)
	}
	f.round = by
}

// use returns a frame's row, for one of its callers.
func (c *cache) use(number int32) []byte {
	if f := c.frames.at(number); f.pins > 1 {
		f.pins--
	} else {
		c.unpin(f)
	}
	return c.rows.row(number)
}

func (c *cache) unpin(f *frame) {
	if f.pins > 0 {
		f.pins = 0
		c.pinned--
	}
}

func (f *frame) idle() bool { return f.uses == 0 && f.pins == 0 }

// add returns the number of a new frame, whose row is undefined.
func (c *cache) add(added frame) (int32, error) {
	if err := cmp.Or(c.frames.reserve(c.count+1), c.rows.reserve(c.count+1), c.index.reserve(c.count+1)); err != nil {
		return none, err
	}
	number := int32(c.count)
	*c.frames.at(number) = added
	c.index.insert(cell{slotTag(added.slot), uint32(number) + 1})
	c.count++
	c.peak = max(c.peak, c.count)
	return number, nil
}

// remove fills the gap with the last frame.
func (c *cache) remove(number int32) {
	c.count--
	last := int32(c.count)
	c.prefetch(c.frames.at(max(0, last-prefetchAhead)).slot)
	c.index.fillGap(slotTag(c.frames.at(number).slot), number, slotTag(c.frames.at(last).slot), last)
	*c.frames.at(number) = *c.frames.at(last)
	copy(c.rows.row(number), c.rows.row(last))
}

// fillGap removes one item of a packed array, and has the last item take its place.
func (x *index) fillGap(tag uint32, gap int32, lastTag uint32, last int32) {
	x.remove(cell{tag, uint32(gap) + 1})
	if gap == last {
		return
	}
	position := x.start(lastTag)
	for x.items[position].slot() != last {
		position = x.next(position)
	}
	x.items[position].occupant = uint32(gap) + 1
}

// maxPinnedBytes bounds the pins that are honored, since a caller may never come for its rows.
const maxPinnedBytes = 16 << 20

// held is how many frames must stay for their pins.
func (c *cache) held() int { return min(c.pinned, maxPinnedBytes/c.frameBytes()) }

// victim needs more frames that are clean or dirty than are held.
func (c *cache) victim() int32 {
	for {
		if c.hand++; int(c.hand) >= c.count {
			c.hand = 0
		}
		switch f := c.frames.at(c.hand); {
		case f.state > dirty:
		case f.pins > 0:
			if c.pinned > c.held() {
				c.unpin(f)
			}
		case f.uses > 0:
			f.uses--
		default:
			return c.hand
		}
	}
}

// shrink gives back the memory of the frames past keep, once there is enough of it.
func (c *cache) shrink(keep int) {
	keep = max(keep, c.count)
	if (c.peak-keep)*c.frameBytes() >= 2*hugePageBytes {
		c.frames.release(keep)
		c.rows.release(keep)
		c.peak = keep
	}
}

// bytes counts the index at its real size, since that never shrinks.
func (c *cache) bytes() int {
	return c.peak*(c.frameBytes()-indexBytes) + len(c.index.items)*sizeOf[cell]()
}

func (c *cache) free() {
	c.index.free()
	c.frames.free()
	c.rows.free()
	*c = newCache(c.rows.width)
}
