package server

import (
	"math"

	"github.com/gradwire/gradwire/core/buffer"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/trace"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/round"
	"github.com/gradwire/gradwire/kvstore/rows"
)

// blockBytes of weights, with their gradients and state, stay in cache from being gathered to being scattered.
const blockBytes = 8 << 10

// rowUpdate changes some rows in place. It runs under the lock, and so is atomic: its cost is in finding
// the rows, which must hold off readers anyway, and not in arithmetic that the compute pool could take.
type rowUpdate struct {
	pushes   []rowPush // summed in this order
	settings *optim.Settings
	// It is the sum of round, or if that is nil, one push of sender's.
	round        *round.Open[sums]
	sender       *client
	contributors int
}

func (u *rowUpdate) release() {
	for i := range u.pushes {
		u.pushes[i].release()
	}
}

// rowWork is a server's scratch memory for one update of rows at a time.
type rowWork struct {
	// The distinct ids, and by their numbers: the summed gradients, their occurrences, and a table's slots.
	rows.Distinct
	gradients [][]byte
	counts    []uint32
	slots     []int32

	stateBytes [optim.MaxSlots]int // of a row
	block      []rowPlace
	planes     [2 + optim.MaxSlots][]uint64
}

// rowPlace is one row's memory. All is of the accumulator's type but narrowed, a 16-bit key's value.
type rowPlace struct {
	gradient, weights, narrowed []byte
	state                       [optim.MaxSlots][]byte
}

// sum adds each id's gradients into its first.
func (w *rowWork) sum(pushes []rowPush, dtype tensor.DType, rowBytes int) {
	count := 0
	for i := range pushes {
		count += pushes[i].count
	}
	w.Reset(count)
	w.gradients, w.counts = w.gradients[:0], w.counts[:0]
	for i := range pushes {
		for _, batch := range pushes[i].batches {
			for j, id := range batch.IDs {
				number, added := w.Add(id)
				if gradient := batch.Rows[j*rowBytes:][:rowBytes]; added {
					w.gradients, w.counts = append(w.gradients, gradient), append(w.counts, 0)
				} else {
					reduce.Accumulate(dtype, w.gradients[number], gradient)
				}
				if batch.Counts != nil {
					w.counts[number] += min(batch.Counts[j], math.MaxUint32-w.counts[number])
				}
			}
		}
	}
}

// shrink gives back the memory of an unusually large update.
func (w *rowWork) shrink() {
	if len(w.IDs) > rows.LargestKept {
		*w = rowWork{}
	}
}

// nextPlace adds a row to the block.
func (w *rowWork) nextPlace(number int) *rowPlace {
	w.block = append(w.block, rowPlace{gradient: w.gradients[number]})
	return &w.block[len(w.block)-1]
}

// prefetch starts to fetch a row while the block's others are found.
func (row *rowPlace) prefetch() {
	buffer.PrefetchRow(row.weights)
	for _, state := range &row.state {
		buffer.PrefetchRow(state)
	}
}

func (w *rowWork) plane(index, bytes int) []byte {
	if len(w.planes[index])*8 < bytes {
		w.planes[index] = make([]uint64, (bytes+7)/8)
	}
	return tensor.BytesOf(w.planes[index])[:bytes]
}

func (s *shard) wideRowBytes() int { return s.width * s.dtype.Accumulator().Size() }

// applyRows returns a refusal, after which no row has changed.
func (s *shard) applyRows(u *rowUpdate) error {
	defer u.release()
	span := s.beginSpan(trace.Updates, "update rows", u.round, u.sender)
	defer span.End(nil)
	if u.settings == nil && s.programmed() {
		return status.Errorf(status.Argument, "its program's updater takes whole values, not rows; call set_optimizer for this key")
	}
	w := &s.group.server.rowWork
	defer w.shrink()
	w.sum(u.pushes, s.dtype.Accumulator(), s.wideRowBytes())
	span.Bytes(len(w.IDs) * s.wideRowBytes())
	ready, place := s.readyChunks, s.placeInChunk
	if s.table != nil {
		ready, place = s.readyTable, s.placeInTable
	}
	step, err := ready(u.settings, w)
	if err != nil {
		return err
	}
	work := optim.Update{DType: s.dtype.Accumulator(), Width: s.width, Step: step, Contributors: max(1, u.contributors)}
	for slot := range w.stateBytes {
		w.stateBytes[slot] = s.stateWidth(u.settings, slot) * work.DType.Size()
	}
	perBlock := max(1, blockBytes/s.wideRowBytes())
	for first := 0; first < len(w.IDs); first += perBlock {
		w.block = w.block[:0]
		for number := first; number < min(first+perBlock, len(w.IDs)); number++ {
			place(w, number)
		}
		s.updateBlock(w, u.settings, &work)
	}
	return nil
}

func (s *shard) updateBlock(w *rowWork, settings *optim.Settings, work *optim.Update) {
	if settings != nil && len(w.block) > 0 {
		w.step(settings, work)
	}
	for i := range w.block {
		row := &w.block[i]
		if settings == nil && s.async {
			reduce.Accumulate(work.DType, row.gradient, row.weights)
		}
		if copy(row.weights, row.gradient); row.narrowed != nil {
			reduce.Narrow(s.dtype, row.narrowed, row.gradient)
		}
	}
}

// step runs the optimizer on the block as if it were one chunk, and leaves the new weights as its gradients.
func (w *rowWork) step(settings *optim.Settings, work *optim.Update) {
	rowBytes := len(w.block[0].gradient)
	work.Gradient, work.Weights = w.plane(0, len(w.block)*rowBytes), w.plane(1, len(w.block)*rowBytes)
	for slot := range work.State {
		work.State[slot] = w.plane(2+slot, len(w.block)*len(w.block[0].state[slot]))
	}
	for i := range w.block {
		row := &w.block[i]
		copy(work.Gradient[i*rowBytes:], row.gradient)
		copy(work.Weights[i*rowBytes:], row.weights)
		for slot, state := range &row.state {
			if state != nil {
				copy(work.State[slot][i*len(state):], state)
			}
		}
	}
	settings.Apply(work)
	for i := range w.block {
		row := &w.block[i]
		row.gradient = work.Gradient[i*rowBytes:][:rowBytes]
		for slot, state := range &row.state {
			if state != nil {
				copy(state, work.State[slot][i*len(state):])
			}
		}
	}
}
