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
	// lent has a bit for each plane of which a reader may have borrowed a chunk.
	lent uint16
	run  rowRun
}

func (r *rowAccess) lend(plane protocol.Plane) { r.lent |= 1 << plane }

// rowRun is a series of updates of rows with no other between them. It spares each a pass over every chunk.
type rowRun struct {
	begun    bool
	replaces bool
	class    string
	slots    uint8
	steps    uint64 // that the chunks have yet to count
}

// CheckIDs implements Part.
func (d *Dense) CheckIDs(ids []int64) error {
	if !d.layout.HasRows() {
		return wire.Malformed("key %s has no rows", d.layout.Name)
	}
	d.indexRows()
	first := int64(d.part.First * d.rows.chunkRows)
	end := min(int64(d.part.End()*d.rows.chunkRows), d.layout.Spec.Shape[0])
	for _, id := range ids {
		if id < first || id >= end {
			return wire.Malformed("row %d of key %s is not here", id, d.layout.Name)
		}
	}
	return nil
}

// indexRows begins every use of rows.
func (d *Dense) indexRows() {
	if d.rows.index != nil {
		return
	}
	d.rows.width = d.layout.Width()
	d.rows.chunkRows = d.layout.Grid.ChunkElements / d.rows.width
	d.rows.index = new([protocol.StatePlanes][]unsafe.Pointer)
	for plane := range d.rows.index {
		d.rows.index[plane] = make([]unsafe.Pointer, len(d.chunks))
	}
	for index := range d.chunks {
		d.changed(index)
	}
}

// changed must follow every change of a chunk's buffers.
func (d *Dense) changed(index int) {
	for _, s := range d.snapshots {
		s.recount(index)
	}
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

func (d *Dense) rowsIn(index int) int {
	return d.layout.Grid.Length(d.part.First+index) / d.layout.Width()
}

// row is nil if the chunk lacks the plane.
func (d *Dense) row(plane protocol.Plane, index, row, rowBytes int) []byte {
	if start := d.rows.index[plane][index]; start != nil {
		return unsafe.Slice((*byte)(unsafe.Add(start, row*rowBytes)), rowBytes)
	}
	return nil
}

// findRows appends the starts of rows in a plane that every chunk has.
func (d *Dense) findRows(starts []*byte, plane protocol.Plane, ids []int64, rowBytes int) []*byte {
	chunks := d.rows.index[plane]
	for _, id := range ids {
		index, row := d.locate(id)
		starts = append(starts, (*byte)(unsafe.Add(chunks[index], row*rowBytes)))
	}
	return starts
}

// ReadRows implements Part.
func (d *Dense) ReadRows(ids []int64, into []byte) {
	d.indexRows()
	var starts [256]*byte
	rowBytes := d.rows.width * d.dtype.Size()
	for batch := range slices.Chunk(ids, len(starts)) {
		buffer.Gather(into[:len(batch)*rowBytes], d.findRows(starts[:0], protocol.ValuePlane, batch, rowBytes), rowBytes)
		into = into[len(batch)*rowBytes:]
	}
}

// unshare lets rows be written in place. It copies the chunks that a reader has borrowed, and gives snapshots the old rows.
func (d *Dense) unshare(ids []int64) error {
	for plane := range protocol.StatePlanes {
		if d.rows.lent&(1<<plane) == 0 || !d.anyBorrowed(plane) {
			d.rows.lent &^= 1 << plane
			continue
		}
		for _, id := range ids {
			if index, _ := d.locate(id); d.borrowed(index, plane) {
				if err := d.pool.Unshare(d.chunks[index].plane(plane)); err != nil {
					return err
				}
				d.changed(index)
			}
		}
	}
	d.preserveRows(ids)
	return nil
}

func (d *Dense) anyBorrowed(plane protocol.Plane) bool {
	for index := range d.chunks {
		if d.borrowed(index, plane) {
			return true
		}
	}
	return false
}

// borrowed reports whether a buffer has a holder other than the part and its snapshots.
func (d *Dense) borrowed(index int, plane protocol.Plane) bool {
	held := *d.chunks[index].plane(plane)
	if held == nil {
		return false
	}
	others := held.Holders() - 1
	for _, s := range d.snapshots {
		if s.holds(index, plane, held) {
			others--
		}
	}
	return others > 0
}

func (d *Dense) endRowRun() {
	for i := 0; d.rows.run.steps > 0 && i < len(d.chunks); i++ {
		d.chunks[i].steps += d.rows.run.steps
	}
	d.rows.run = rowRun{}
}

// UpdateRows implements Part.
func (d *Dense) UpdateRows(sum *RowSum, rule Rule) error {
	d.indexRows()
	if err := d.continueRowRun(rule); err != nil {
		return err
	}
	if err := d.unshare(sum.IDs); err != nil {
		return err
	}
	if rule.Optimizer != nil {
		d.rows.run.steps++
	}
	u := sum.beginUpdate(rule, d.chunks[0].steps+d.rows.run.steps, d.dtype)
	u.gradients.starts = append(u.gradients.starts, sum.gradients...)
	find := func(c *column, plane protocol.Plane) { c.starts = d.findRows(c.starts, plane, sum.IDs, c.rowBytes) }
	if d.dtype.IsHalf() {
		find(&u.halves, protocol.ValuePlane)
		if !rule.replaces() {
			find(&u.weights, protocol.MasterPlane)
		}
	} else {
		find(&u.weights, protocol.ValuePlane)
	}
	for slot := range u.state {
		if u.state[slot].rowBytes > 0 {
			find(&u.state[slot], protocol.FirstSlotPlane+protocol.Plane(slot))
		}
	}
	u.apply()
	return nil
}

func (d *Dense) continueRowRun(rule Rule) error {
	run := rowRun{begun: true, replaces: rule.replaces(), class: optim.ClassOf(rule.Optimizer), steps: d.rows.run.steps}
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
	defer func(before chunk) {
		if c := &d.chunks[index]; c.class != before.class || c.master != before.master || c.state != before.state {
			d.journal.Forget()
		}
	}(d.chunks[index])
	c := d.begin(index, optim.ClassOf(rule.Optimizer))
	defer d.changed(index)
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
		if c := &d.chunks[index]; c.encoded != nil {
			swap(&c.encoded, nil)
			d.changed(index)
		}
		if master := d.row(protocol.MasterPlane, index, at, wideBytes); master != nil {
			reduce.Widen(d.dtype, master, row)
		}
		if slot := optim.WeightSlot(d.chunks[index].class); slot >= 0 {
			clear(d.row(protocol.FirstSlotPlane+protocol.Plane(slot), index, at, wideBytes))
		}
	}
	return nil
}
