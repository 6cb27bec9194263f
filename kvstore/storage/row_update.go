package storage

import (
	"unsafe"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// blockBytes of weights, with their gradients and state, stay in cache from being gathered to being scattered.
// The next block's rows are on their way from memory meanwhile.
const blockBytes = 4 << 10

// column is one array of an update's rows: where each row starts, and the memory for a block of them side by side.
type column struct {
	starts   []*byte
	rowBytes int
	memory   []uint64
}

func (c *column) reset(rowBytes int) {
	c.starts = c.starts[:0]
	c.rowBytes = rowBytes
}

func (c *column) add(row []byte) { c.starts = append(c.starts, unsafe.SliceData(row)) }

func (c *column) used() bool { return len(c.starts) > 0 }

// block has undefined contents.
func (c *column) block(count int) []byte {
	bytes := count * c.rowBytes
	if len(c.memory)*8 < bytes {
		c.memory = make([]uint64, (bytes+7)/8)
	}
	return tensor.BytesOf(c.memory)[:bytes]
}

// gather returns nil for a column that is not used.
func (c *column) gather(first, count int) []byte {
	if !c.used() {
		return nil
	}
	block := c.block(count)
	buffer.Gather(block, c.starts[first:], c.rowBytes)
	return block
}

func (c *column) scatter(first int, block []byte) {
	if c.used() {
		buffer.Scatter(c.starts[first:], block, c.rowBytes)
	}
}

// rowUpdate changes rows wherever they lie. A part lists them in the columns that it has, all in one order.
// Finding every row before touching any lets the cache misses of many overlap.
type rowUpdate struct {
	rule Rule
	work optim.Update
	// These are of the accumulator's type. A 16-bit key has weights only while it keeps a master copy.
	gradients, weights column
	state              [optim.MaxSlots]column
	// halves are the values of a 16-bit key or table.
	halves   column
	halfType tensor.DType
	// A 16-bit table has no master copy. It rounds what it accumulates by chance, with draws that depend on the ids.
	rounding table.Rounding
	ids      []int64
}

// beginUpdate returns an update that has no rows yet. stored is the type of the values.
func (s *RowSum) beginUpdate(rule Rule, step uint64, stored tensor.DType) *rowUpdate {
	u := &s.update
	u.rule = rule
	u.work = optim.Update{DType: s.dtype.Accumulator(), Width: s.width, Step: step, Contributors: max(1, rule.Contributors)}
	u.gradients.reset(s.rowBytes())
	u.weights.reset(s.rowBytes())
	for slot := range u.state {
		u.state[slot].reset(rule.slotWidth(slot, s.width) * u.work.DType.Size())
	}
	u.halves.reset(s.width * stored.Size())
	u.halfType = stored
	u.ids = u.ids[:0]
	return u
}

// apply goes a block at a time. The optimizer takes each as if it were a chunk, and leaves the new weights in it.
func (u *rowUpdate) apply() {
	total, perBlock := len(u.gradients.starts), max(1, blockBytes/u.gradients.rowBytes)
	for first := 0; first < total; first += perBlock {
		count := min(perBlock, total-first)
		block := u.gradients.gather(first, count)
		if u.rule.Optimizer != nil {
			u.optimize(first, count, block)
		} else if u.rule.Adds {
			reduce.Accumulate(u.work.DType, block, u.gatherWeights(first, count))
		}
		u.weights.scatter(first, block)
		if u.halves.used() {
			u.halves.scatter(first, u.narrow(first, count, block))
		}
	}
}

func (u *rowUpdate) gatherWeights(first, count int) []byte {
	if u.weights.used() {
		return u.weights.gather(first, count)
	}
	widened := u.weights.block(count)
	reduce.Widen(u.halfType, widened, u.halves.gather(first, count))
	return widened
}

func (u *rowUpdate) optimize(first, count int, block []byte) {
	u.work.Gradient = block
	u.work.Weights = u.gatherWeights(first, count)
	for slot := range u.state {
		u.work.State[slot] = u.state[slot].gather(first, count)
	}
	u.rule.Optimizer.Apply(&u.work)
	for slot := range u.state {
		u.state[slot].scatter(first, u.work.State[slot])
	}
}

// narrow spoils weights. A value that is given, and not accumulated, loses least by going to the nearest.
func (u *rowUpdate) narrow(first, count int, weights []byte) []byte {
	narrowed := u.halves.block(count)
	if u.weights.used() || u.rule.replaces() {
		reduce.Narrow(u.halfType, narrowed, weights)
		return narrowed
	}
	values, width, halfBytes := tensor.View[float32](weights), u.work.Width, u.halves.rowBytes
	for i, id := range u.ids[first:][:count] {
		u.rounding.Store(id, narrowed[i*halfBytes:][:halfBytes], values[i*width:][:width])
	}
	return narrowed
}
