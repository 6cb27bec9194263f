package server

import (
	"slices"

	"github.com/gradwire/gradwire/core/buffer"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/table"
)

// Rows live in a table or in chunks. Each has a ready, which gets all the memory that an update needs and returns
// its step, and a place, which adds one row to the block.

// stateWidth is the number of elements that a row has in a slot.
func (s *shard) stateWidth(settings *optim.Settings, slot int) int {
	switch {
	case settings == nil || settings.Slots()&(1<<slot) == 0:
		return 0
	case optim.RowWise(settings.Class()):
		return 1
	}
	return s.width
}

func (s *shard) readyTable(settings *optim.Settings, w *rowWork) (step uint64, err error) {
	var state table.State
	for slot := 0; settings != nil && slot < optim.MaxSlots; slot++ {
		state.Class, state.Widths[slot], state.Initial[slot] = settings.Class(), s.stateWidth(settings, slot), float32(settings.InitialState(slot))
	}
	if err := s.table.SetState(state); err != nil {
		_ = s.table.Round(nil, nil, nil) // rows go on ageing, which may make room
		return 0, err
	}
	counts := w.counts
	if s.layout.Table.AdmitAfter <= 1 {
		counts = nil
	}
	w.slots = slices.Grow(w.slots[:0], len(w.IDs))[:len(w.IDs)]
	err = s.table.Round(w.IDs, counts, w.slots)
	// A refused round counts too, so that every server's bias correction stays the same.
	if settings != nil {
		s.table.Steps++
	}
	return s.table.Steps, err
}

func (s *shard) placeInTable(w *rowWork, number int) {
	at := w.slots[number]
	if at < 0 {
		return
	}
	row := w.nextPlace(number)
	row.weights = tensor.BytesOf(s.table.Weights(at))
	for slot, bytes := range w.stateBytes {
		if bytes > 0 {
			row.state[slot] = tensor.BytesOf(s.table.Slot(slot, at))
		}
	}
	row.prefetch()
}

// rowRun is a series of updates of rows with no other between them. It spares each a pass over every chunk.
type rowRun struct {
	begun bool
	class string
	slots uint8
	steps uint64 // that the chunks have yet to count
}

func (s *shard) endRowRun() {
	for i := 0; s.rowRun.steps > 0 && i < len(s.chunks); i++ {
		s.chunks[i].steps += s.rowRun.steps
	}
	s.rowRun = rowRun{}
}

func (s *shard) readyChunks(settings *optim.Settings, w *rowWork) (step uint64, err error) {
	run := rowRun{begun: true, steps: s.rowRun.steps}
	if settings != nil {
		run.class, run.slots = settings.Class(), settings.Slots()
	}
	if run != s.rowRun {
		s.endRowRun()
		for index := range s.chunks {
			if err := s.readyChunk(index, settings); err != nil {
				s.fail(err)
				return 0, err
			}
		}
		run.steps, s.rowRun = 0, rowRun{true, run.class, run.slots, 0}
	}
	if err := s.unshare(w.IDs); err != nil {
		return 0, err
	}
	if settings != nil {
		s.rowRun.steps++
	}
	return s.chunks[0].steps + s.rowRun.steps, nil
}

// readyChunk gives a chunk every plane, as a dense update would, whether or not its rows are touched.
func (s *shard) readyChunk(index int, settings *optim.Settings) (err error) {
	c := &s.chunks[index]
	defer s.reindex(index)
	swap(&c.encoded, nil)
	if settings == nil || settings.Class() != c.class {
		c.dropState()
	}
	if settings == nil && !s.async {
		swap(&c.master, nil)
	} else if s.dtype.IsHalf() && c.master == nil {
		c.master, err = s.wideValue(c)
	}
	for slot := 0; settings != nil && err == nil && slot < optim.MaxSlots; slot++ {
		if c.class = settings.Class(); c.state[slot] == nil && s.stateWidth(settings, slot) > 0 {
			c.state[slot], err = s.filled(s.stateBytes(index, c.class), settings.InitialState(slot))
		}
	}
	return err
}

func (s *shard) filled(bytes int, value float64) (*buffer.Buffer, error) {
	plane, err := s.pool().Get(bytes)
	switch {
	case err != nil:
	case value == 0:
		clear(plane.Data)
	case s.dtype == tensor.Float64:
		fill(tensor.View[float64](plane.Data), value)
	default:
		fill(tensor.View[float32](plane.Data), float32(value))
	}
	return plane, err
}

func fill[T any](items []T, value T) {
	for i := range items {
		items[i] = value
	}
}

func (s *shard) placeInChunk(w *rowWork, number int) {
	chunk, index := s.locate(w.IDs[number])
	row := w.nextPlace(number)
	if row.weights = s.rowIndex.row(protocol.ValuePlane, chunk, index, s.width*s.dtype.Size()); s.dtype.IsHalf() {
		row.narrowed, row.weights = row.weights, s.rowIndex.row(protocol.MasterPlane, chunk, index, len(row.gradient))
	}
	for slot, bytes := range w.stateBytes {
		if bytes > 0 {
			row.state[slot] = s.rowIndex.row(protocol.FirstSlotPlane+protocol.Plane(slot), chunk, index, bytes)
		}
	}
	row.prefetch()
}
