package storage

import (
	"math"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/rows"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// blockBytes of weights, with their gradients and state, stay in cache from being gathered to being scattered.
const blockBytes = 8 << 10

// RowPush is one member's push of rows to a part, in the accumulator's type. The zero value is empty.
type RowPush struct {
	batches []heldBatch
	count   int
}

type heldBatch struct {
	protocol.RowBatch
	memory *buffer.Buffer
}

// Len counts the rows.
func (p *RowPush) Len() int { return p.count }

// Append copies rows of the given type.
func (p *RowPush) Append(pool *buffer.Pool, of protocol.Form, dtype tensor.DType, given protocol.RowBatch) error {
	wide, count := of.PushFormat(dtype.Accumulator()), len(given.IDs)
	memory, err := pool.Get(wide.Bytes(count))
	if err != nil {
		return err
	}
	held := heldBatch{wide.View(memory.Data, count), memory}
	copy(held.IDs, given.IDs)
	copy(held.Counts, given.Counts)
	reduce.Widen(dtype, held.Rows, given.Rows)
	p.batches = append(p.batches, held)
	p.count += count
	return nil
}

// Release empties the push.
func (p *RowPush) Release() {
	for _, batch := range p.batches {
		batch.memory.Release()
	}
	*p = RowPush{}
}

// RowSum is the gradient of one update of rows, with scratch memory that is kept for the next. The zero value is ready.
type RowSum struct {
	// The distinct ids, and by their numbers: the summed gradients, their occurrences, and a table's slots.
	rows.Distinct
	gradients [][]byte
	counts    []uint32
	slots     []int32

	dtype     tensor.DType // the key's
	width     int
	slotBytes [optim.MaxSlots]int // of a row
	block     []rowPlace
	planes    [3 + optim.MaxSlots][]uint64
	rounding  table.Rounding
}

// rowPlace is one row's memory. All is of the accumulator's type but narrowed, a 16-bit key's value.
type rowPlace struct {
	gradient, weights, narrowed []byte
	state                       [optim.MaxSlots][]byte
	// rounded is a 16-bit table's row, of which weights is then a copy.
	rounded []byte
	id      int64
}

// Sum adds each id's gradients into its first, in the order of the pushes. They must outlive the sum.
func (s *RowSum) Sum(of protocol.Form, pushes []*RowPush) {
	count := 0
	for _, push := range pushes {
		count += push.count
	}
	s.begin(of, count)
	for _, push := range pushes {
		for i := range push.batches {
			s.add(&push.batches[i].RowBatch)
		}
	}
}

func (s *RowSum) begin(of protocol.Form, most int) {
	s.Reset(most)
	s.dtype, s.width = of.Spec.DType, of.Width()
	s.gradients, s.counts = s.gradients[:0], s.counts[:0]
}

func (s *RowSum) add(batch *protocol.RowBatch) {
	wide, rowBytes := s.dtype.Accumulator(), s.rowBytes()
	for i, id := range batch.IDs {
		gradient := batch.Rows[i*rowBytes:][:rowBytes]
		number, added := s.Add(id)
		if added {
			s.gradients = append(s.gradients, gradient)
			s.counts = append(s.counts, 0)
		} else {
			reduce.Accumulate(wide, s.gradients[number], gradient)
		}
		if batch.Counts != nil {
			s.counts[number] += min(batch.Counts[i], math.MaxUint32-s.counts[number])
		}
	}
}

func (s *RowSum) rowBytes() int { return s.width * s.dtype.Accumulator().Size() }

// Bytes is the size of the summed gradients.
func (s *RowSum) Bytes() int { return len(s.IDs) * s.rowBytes() }

// Shrink gives back the memory of an unusually large update.
func (s *RowSum) Shrink() {
	if len(s.IDs) > rows.LargestKept {
		*s = RowSum{}
	}
}

// apply updates the rows a block at a time. find calls addToBlock for an id's number, unless the id has no row.
func (s *RowSum) apply(rule Rule, step uint64, find func(number int)) {
	work := optim.Update{DType: s.dtype.Accumulator(), Width: s.width, Step: step, Contributors: max(1, rule.Contributors)}
	for slot := range s.slotBytes {
		s.slotBytes[slot] = rule.slotWidth(slot, s.width) * work.DType.Size()
	}
	perBlock := max(1, blockBytes/s.rowBytes())
	for first := 0; first < len(s.IDs); first += perBlock {
		s.block = s.block[:0]
		for number := first; number < min(first+perBlock, len(s.IDs)); number++ {
			find(number)
		}
		if len(s.block) > 0 && s.block[0].rounded != nil {
			s.widen()
		}
		if rule.Optimizer != nil && len(s.block) > 0 {
			s.optimize(rule.Optimizer, &work)
		}
		s.scatter(rule.Optimizer == nil && rule.Adds)
	}
}

func (s *RowSum) addToBlock(number int) *rowPlace {
	s.block = append(s.block, rowPlace{gradient: s.gradients[number]})
	return &s.block[len(s.block)-1]
}

// widen gives the block of a 16-bit table float32 copies of its weights.
func (s *RowSum) widen() {
	bytes := s.rowBytes()
	copies := s.plane(2+optim.MaxSlots, len(s.block)*bytes)
	for i := range s.block {
		row := &s.block[i]
		row.weights = copies[i*bytes:][:bytes]
		reduce.Widen(s.rounding.DType(), row.weights, row.rounded)
	}
}

// prefetch starts to fetch a row while the block's others are found.
func (row *rowPlace) prefetch() {
	buffer.PrefetchRow(row.weights)
	for _, state := range &row.state {
		buffer.PrefetchRow(state)
	}
}

func (s *RowSum) plane(index, bytes int) []byte {
	if len(s.planes[index])*8 < bytes {
		s.planes[index] = make([]uint64, (bytes+7)/8)
	}
	return tensor.BytesOf(s.planes[index])[:bytes]
}

// optimize runs the optimizer on the block as if it were one chunk, and leaves the new weights as its gradients.
func (s *RowSum) optimize(settings *optim.Settings, work *optim.Update) {
	rowBytes := s.rowBytes()
	work.Gradient = s.plane(0, len(s.block)*rowBytes)
	work.Weights = s.plane(1, len(s.block)*rowBytes)
	for slot := range work.State {
		work.State[slot] = s.plane(2+slot, len(s.block)*s.slotBytes[slot])
	}
	for i := range s.block {
		row := &s.block[i]
		copy(work.Gradient[i*rowBytes:], row.gradient)
		copy(work.Weights[i*rowBytes:], row.weights)
		for slot, state := range &row.state {
			if state != nil {
				copy(work.State[slot][i*len(state):], state)
			}
		}
	}
	settings.Apply(work)
	for i := range s.block {
		row := &s.block[i]
		row.gradient = work.Gradient[i*rowBytes:][:rowBytes]
		for slot, state := range &row.state {
			if state != nil {
				copy(state, work.State[slot][i*len(state):])
			}
		}
	}
}

// scatter makes the block's gradients its weights, or adds them to those.
func (s *RowSum) scatter(adds bool) {
	for i := range s.block {
		row := &s.block[i]
		if adds {
			reduce.Accumulate(s.dtype.Accumulator(), row.gradient, row.weights)
		}
		if row.rounded != nil {
			s.rounding.Store(row.id, row.rounded, tensor.View[float32](row.gradient))
			continue
		}
		copy(row.weights, row.gradient)
		if row.narrowed != nil {
			reduce.Narrow(s.dtype, row.narrowed, row.gradient)
		}
	}
}
