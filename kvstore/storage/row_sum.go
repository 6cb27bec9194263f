package storage

import (
	"math"
	"unsafe"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/rows"
)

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
	// The distinct ids, and by their numbers: the starts of the summed gradients, their occurrences, and a table's slots.
	rows.Distinct
	gradients []*byte
	counts    []uint32
	slots     []int32

	dtype  tensor.DType // the key's
	width  int
	update rowUpdate
}

// Sum adds each id's gradients into its first, in the order of the pushes. They must outlive the sum.
func (s *RowSum) Sum(of protocol.Form, pushes []*RowPush) { s.take(of, pushes, s.add) }

func (s *RowSum) take(of protocol.Form, pushes []*RowPush, each func(*protocol.RowBatch)) {
	count := 0
	for _, push := range pushes {
		count += push.count
	}
	s.begin(of, count)
	for _, push := range pushes {
		for i := range push.batches {
			each(&push.batches[i].RowBatch)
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
			s.gradients = append(s.gradients, &gradient[0])
			s.counts = append(s.counts, 0)
		} else {
			reduce.Accumulate(wide, s.gradient(int(number)), gradient)
		}
		if batch.Counts != nil {
			s.counts[number] += min(batch.Counts[i], math.MaxUint32-s.counts[number])
		}
	}
}

func (s *RowSum) rowBytes() int { return s.width * s.dtype.Accumulator().Size() }

func (s *RowSum) gradient(number int) []byte { return unsafe.Slice(s.gradients[number], s.rowBytes()) }

// Bytes is the size of the summed gradients.
func (s *RowSum) Bytes() int { return len(s.IDs) * s.rowBytes() }

// Shrink gives back the memory of an unusually large update.
func (s *RowSum) Shrink() {
	if len(s.IDs) > rows.LargestKept {
		*s = RowSum{}
	}
}
