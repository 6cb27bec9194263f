package storage

import (
	"bytes"
	"slices"
	"unsafe"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// rowAccess is what makes the rows of a dense part quick to reach.
type rowAccess struct {
	width, chunkRows int
	// index holds the address of each chunk of each plane, or nil. Going through the chunks and their buffers would
	// cost several cache misses a row. It is made when rows are first used, and must follow every change of a buffer.
	index *[protocol.StatePlanes][]unsafe.Pointer
	// lent is set if a reader may have borrowed a value.
	lent bool
	run  rowRun
}

// rowRun is a series of updates of rows with no other between them. It spares each a pass over every chunk.
type rowRun struct {
	begun bool
	class string
	slots uint8
	steps uint64 // that the chunks have yet to count
}

// CheckIDs implements Part. Every use of rows begins with it.
func (d *Dense) CheckIDs(ids []int64) error {
	if !d.layout.HasRows() {
		return wire.Malformed("key %s has no rows", d.layout.Name)
	}
	if d.rows.index == nil {
		d.indexRows()
	}
	first := int64(d.part.First * d.rows.chunkRows)
	end := min(int64(d.part.End()*d.rows.chunkRows), d.layout.Spec.Shape[0])
	for _, id := range ids {
		if id < first || id >= end {
			return wire.Malformed("row %d of key %s is not here", id, d.layout.Name)
		}
	}
	return nil
}

func (d *Dense) indexRows() {
	d.rows.width = d.layout.Width()
	d.rows.chunkRows = d.layout.Grid.ChunkElements / d.rows.width
	d.rows.index = new([protocol.StatePlanes][]unsafe.Pointer)
	for plane := range d.rows.index {
		d.rows.index[plane] = make([]unsafe.Pointer, len(d.chunks))
	}
	for index := range d.chunks {
		d.reindex(index)
	}
}

func (d *Dense) reindex(index int) {
	for plane := protocol.ValuePlane; d.rows.index != nil && plane < protocol.StatePlanes; plane++ {
		d.rows.index[plane][index] = nil
		if held := *d.chunks[index].plane(plane); held != nil {
			d.rows.index[plane][index] = unsafe.Pointer(unsafe.SliceData(held.Data))
		}
	}
}

func (d *Dense) locate(id int64) (index, row int) {
	chunk := int(id) / d.rows.chunkRows
	return chunk - d.part.First, int(id) - chunk*d.rows.chunkRows
}

// row is nil if the chunk lacks the plane.
func (d *Dense) row(plane protocol.Plane, index, row, rowBytes int) []byte {
	if start := d.rows.index[plane][index]; start != nil {
		return unsafe.Slice((*byte)(unsafe.Add(start, row*rowBytes)), rowBytes)
	}
	return nil
}

// ReadRows implements Part.
func (d *Dense) ReadRows(ids []int64, into []byte) {
	const ahead = 16
	var found [ahead][]byte
	rowBytes := d.rows.width * d.dtype.Size()
	for i := range len(ids) + ahead {
		if i >= ahead {
			copy(into[(i-ahead)*rowBytes:], found[i%ahead])
		}
		if i < len(ids) {
			index, row := d.locate(ids[i])
			found[i%ahead] = d.row(protocol.ValuePlane, index, row, rowBytes)
			buffer.PrefetchRow(found[i%ahead])
		}
	}
}

// unshare copies the values that a reader has borrowed, which must not change under it.
func (d *Dense) unshare(ids []int64) error {
	d.rows.lent = d.rows.lent && slices.ContainsFunc(d.chunks, func(c chunk) bool { return c.value.Shared() })
	for i := 0; d.rows.lent && i < len(ids); i++ {
		if index, _ := d.locate(ids[i]); d.chunks[index].value.Shared() {
			own, err := d.pool.Copy(d.chunks[index].value.Data)
			if err != nil {
				return err
			}
			swap(&d.chunks[index].value, own)
			d.reindex(index)
		}
	}
	return nil
}

func (d *Dense) endRowRun() {
	for i := 0; d.rows.run.steps > 0 && i < len(d.chunks); i++ {
		d.chunks[i].steps += d.rows.run.steps
	}
	d.rows.run = rowRun{}
}

// UpdateRows implements Part.
func (d *Dense) UpdateRows(sum *RowSum, rule Rule) error {
	if err := d.continueRowRun(rule); err != nil {
		return err
	}
	if err := d.unshare(sum.IDs); err != nil {
		return err
	}
	if rule.Optimizer != nil {
		d.rows.run.steps++
	}
	sum.apply(rule, d.chunks[0].steps+d.rows.run.steps, func(number int) {
		index, at := d.locate(sum.IDs[number])
		row := sum.addToBlock(number)
		row.weights = d.row(protocol.ValuePlane, index, at, d.rows.width*d.dtype.Size())
		if d.dtype.IsHalf() {
			row.narrowed = row.weights
			row.weights = d.row(protocol.MasterPlane, index, at, len(row.gradient))
		}
		for slot, bytes := range sum.slotBytes {
			if bytes > 0 {
				row.state[slot] = d.row(protocol.FirstSlotPlane+protocol.Plane(slot), index, at, bytes)
			}
		}
		row.prefetch()
	})
	return nil
}

func (d *Dense) continueRowRun(rule Rule) error {
	run := rowRun{begun: true, class: optim.ClassOf(rule.Optimizer), steps: d.rows.run.steps}
	if rule.Optimizer != nil {
		run.slots = rule.Optimizer.Slots()
	}
	if run == d.rows.run {
		return nil
	}
	for index := range d.chunks {
		if err := d.readyForRows(index, rule); err != nil {
			return err
		}
	}
	run.steps = 0
	d.rows.run = run
	return nil
}

// readyForRows gives a chunk every plane, as a dense update would, whether or not its rows are touched.
func (d *Dense) readyForRows(index int, rule Rule) (err error) {
	c := d.begin(index, optim.ClassOf(rule.Optimizer))
	defer d.reindex(index)
	if rule.replaces() {
		swap(&c.master, nil)
	} else if d.dtype.IsHalf() && c.master == nil {
		c.master, err = d.Weights(index)
	}
	for slot := 0; err == nil && slot < optim.MaxSlots; slot++ {
		if c.state[slot] == nil && rule.slotWidth(slot, d.rows.width) > 0 {
			c.state[slot], err = d.filled(d.slotBytes(index, c.class), rule.Optimizer.InitialState(slot))
		}
	}
	return err
}

func (d *Dense) filled(bytes int, value float64) (*buffer.Buffer, error) {
	plane, err := d.pool.Get(bytes)
	switch {
	case err != nil:
	case d.dtype == tensor.Float64:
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

func (d *Dense) setRows(data []byte) error {
	format := d.layout.WriteFormat()
	given, err := readRows(d, format, data)
	if err == nil {
		err = d.unshare(given.IDs)
	}
	if err != nil {
		return err
	}
	wideBytes := d.rows.width * d.dtype.Accumulator().Size()
	for i, id := range given.IDs {
		index, at := d.locate(id)
		value, row := d.row(protocol.ValuePlane, index, at, format.RowBytes), given.Rows[i*format.RowBytes:][:format.RowBytes]
		if bytes.Equal(value, row) {
			continue // The master weights are finer, and stay.
		}
		copy(value, row)
		swap(&d.chunks[index].encoded, nil)
		if master := d.row(protocol.MasterPlane, index, at, wideBytes); master != nil {
			reduce.Widen(d.dtype, master, row)
		}
		if slot := optim.WeightSlot(d.chunks[index].class); slot >= 0 {
			clear(d.row(protocol.FirstSlotPlane+protocol.Plane(slot), index, at, wideBytes))
		}
	}
	return nil
}
