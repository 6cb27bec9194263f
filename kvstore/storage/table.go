package storage

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// Table is one part of a hash table.
type Table struct {
	pool *buffer.Pool
	form protocol.Form
	rows *table.Table
	heldView
}

// NewTable makes an empty part. Only a table with MaxMemory needs a disk, and Err says if it cannot use that.
func NewTable(pool *buffer.Pool, disk table.Disk, layout *protocol.Layout) *Table {
	t := &Table{pool: pool, form: layout.Form, rows: table.New(*layout.Table, len(layout.Parts))}
	t.rows.UseDisk(disk)
	return t
}

// CheckIDs implements Part. A table holds any id.
func (*Table) CheckIDs([]int64) error { return nil }

// ReadRows implements Part.
func (t *Table) ReadRows(ids []int64, into []byte) { t.rows.Read(ids, tensor.View[float32](into)) }

// Bytes implements Part.
func (t *Table) Bytes() int {
	return int(t.rows.Stats().Rows) * t.form.Table.DType.DType().Size() * t.form.Width()
}

// Free implements Part.
func (t *Table) Free() {
	t.release(t.mark)
	t.rows.Free()
}

func (t *Table) stateFor(rule Rule) (state table.State) {
	for slot := 0; rule.Optimizer != nil && slot < optim.MaxSlots; slot++ {
		state.Class = rule.Optimizer.Class()
		state.Widths[slot] = rule.slotWidth(slot, t.form.Width())
		state.Initial[slot] = float32(rule.Optimizer.InitialState(slot))
	}
	return state
}

func (s *RowSum) makeSlots() []int32 {
	s.slots = slices.Grow(s.slots[:0], len(s.IDs))[:len(s.IDs)]
	return s.slots
}

// Fits returns the error that UpdateRows or FitsDisk would, and changes no row.
func (t *Table) Fits(sum *RowSum, rule Rule) error {
	if t.form.Table.Budgeted() {
		if err := t.rows.Fits(t.stateFor(rule), sum.IDs, sum.counts, sum.makeSlots()); err != nil {
			return err
		}
	}
	return t.FitsDisk(sum, rule)
}

// Skip counts a refused update as one of no rows. Rows go on ageing, which may make room.
func (t *Table) Skip() { _ = t.rows.Round(nil, nil, nil) }

// UpdateRows implements Part. An update that fails counts as Skip does.
func (t *Table) UpdateRows(sum *RowSum, rule Rule) error {
	defer t.rows.Tidy()
	if err := t.rows.SetState(t.stateFor(rule)); err != nil {
		t.Skip()
		return err
	}
	if err := t.rows.Round(sum.IDs, sum.counts, sum.makeSlots()); err != nil {
		return err
	}
	// The count seeds the rounding of halves, and a checkpoint keeps it.
	if rule.Optimizer != nil || rule.Adds && t.form.Table.DType != table.Float32 {
		t.rows.Steps++
	}
	u := sum.beginUpdate(rule, t.rows.Steps, t.form.Table.DType.DType())
	u.rounding = t.rows.Rounding(rule.Optimizer != nil)
	t.findRows(u, sum)
	u.apply()
	return nil
}

// findRows leaves out the ids that the round gave no row.
func (t *Table) findRows(u *rowUpdate, sum *RowSum) {
	values := &u.weights
	if u.halfType.IsHalf() {
		values = &u.halves
	}
	for number, at := range sum.slots {
		if at >= 0 {
			u.ids = append(u.ids, sum.IDs[number])
			u.gradients.add(sum.gradient(number))
			values.add(t.rows.Stored(at))
		}
	}
	for slot := range u.state {
		for i := 0; u.state[slot].rowBytes > 0 && i < len(sum.slots); i++ {
			if at := sum.slots[i]; at >= 0 {
				u.state[slot].add(tensor.BytesOf(t.rows.Slot(slot, at)))
			}
		}
	}
}

// Serve implements Part.
func (t *Table) Serve(request protocol.Message, reply Reply) error {
	defer t.rows.Tidy()
	switch request := request.(type) {
	case *protocol.Describe:
		reply(t.describe(), nil)
	case *protocol.Initialize:
		t.rows.Initialize(*request.Table)
	case *protocol.SetRows:
		given, err := readRows(t, t.form.WriteFormat(), request.Data)
		reply(&protocol.Done{Refusal: t.setRows(given)}, nil)
		return err
	case *protocol.DeleteRows:
		given, err := readRows(t, protocol.IDFormat, request.Data)
		for _, id := range given.IDs {
			t.rows.Delete(id)
		}
		return err
	case *protocol.CountRows:
		given, err := readRows(t, protocol.IDFormat, request.Data)
		absent, free := t.rows.Count(given.IDs)
		reply(&protocol.Room{Absent: absent, Free: free}, nil)
		return err
	case *protocol.ReserveRows:
		reply(&protocol.Done{Refusal: t.rows.CheckRoom(t.rows.State(), request.Count)}, nil)
	case *protocol.ScanRows:
		return t.scanRows(request, reply)
	case *protocol.HoldSnapshot:
		t.holdView(request)
	case *protocol.ReleaseSnapshot:
		t.release(request.Mark)
	case *protocol.Reset:
		return t.reset(&request.State)
	case *protocol.ImportTable:
		return cmp.Or(t.importEntries(request), t.rows.CheckOverflow())
	case *protocol.ImportEnd:
		t.rows.Restored()
	default:
		return errUnknown(request)
	}
	return nil
}

func (t *Table) describe() *protocol.State {
	held, spec := t.rows.State(), t.rows.Spec()
	state := &protocol.State{Class: held.Class, Steps: t.rows.Steps, Planes: []protocol.Plane{protocol.ValuePlane}, Table: &spec, Stats: t.rows.Stats()}
	for slot, width := range held.Widths {
		if width > 0 {
			state.Planes = append(state.Planes, protocol.FirstSlotPlane+protocol.Plane(slot))
		}
	}
	return state
}

func (t *Table) setRows(given protocol.RowBatch) error {
	rowBytes := 4 * t.form.Width()
	for i, id := range given.IDs {
		at, err := t.rows.Place(id)
		if err != nil {
			return err
		}
		weights, row := t.rows.Stored(at), t.rows.Narrow(tensor.View[float32](given.Rows[i*rowBytes:][:rowBytes]))
		if slot := optim.WeightSlot(t.rows.State().Class); slot >= 0 && !bytes.Equal(weights, row) {
			clear(t.rows.Slot(slot, at))
		}
		copy(weights, row)
	}
	return nil
}

func (t *Table) pageRows(request *protocol.ScanRows) int {
	return min(request.Count, wire.MaxPayloadBytes/t.form.WriteFormat().Bytes(1))
}

func (t *Table) scanRows(request *protocol.ScanRows, reply Reply) error {
	format := t.form.WriteFormat()
	slots := make([]int32, t.pageRows(request))
	count, cursor := t.rows.Scan(request.Cursor, slots)
	page, err := t.pool.Get(format.Bytes(count))
	if err != nil {
		return err
	}
	batch := format.View(page.Data, count)
	for i, at := range slots[:count] {
		batch.IDs[i] = t.rows.ID(at)
		t.rows.ReadWeights(at, tensor.View[float32](batch.Rows[i*format.RowBytes:][:format.RowBytes]))
	}
	if err := t.rows.Err(); err != nil {
		page.Release()
		return err
	}
	reply(&protocol.Page{Cursor: cursor, Data: page.Data}, page)
	return nil
}
