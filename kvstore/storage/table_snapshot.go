package storage

import (
	"encoding/binary"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// reset frees the old rows first, so that a load never holds two tables' memory.
func (t *Table) reset(saved *protocol.State) error {
	state := table.State{Class: saved.Class}
	for _, plane := range saved.Planes {
		if plane.IsSlot() {
			state.Widths[plane-protocol.FirstSlotPlane] = classWidth(saved.Class, t.form.Width())
		}
	}
	if err := t.rows.Reset(); err != nil {
		return err
	}
	err := t.rows.SetState(state)
	t.rows.Steps = saved.Steps
	return err
}

func (t *Table) importEntries(request *protocol.ImportTable) error {
	widths := t.rows.State().Widths
	bodyBytes := request.DType.DType().Size()*t.form.Width() + 4*(widths[0]+widths[1]+widths[2])
	restore := func(id, age int64, body []byte) error { return t.restoreRow(id, age, request.DType, body) }
	if request.Candidates {
		restore, bodyBytes = t.restoreCandidate, 8
	}
	count := len(request.Heads) / protocol.ImportHeadBytes
	if len(request.Heads) != count*protocol.ImportHeadBytes || len(request.Data) != count*bodyBytes {
		return errUnknown(request)
	}
	for i := range count {
		head := request.Heads[i*protocol.ImportHeadBytes:]
		if err := restore(readInt64(head), readInt64(head[8:]), request.Data[i*bodyBytes:][:bodyBytes]); err != nil {
			return err
		}
	}
	return nil
}

func readInt64(data []byte) int64 { return int64(binary.LittleEndian.Uint64(data)) }

func (t *Table) restoreRow(id, age int64, saved table.Precision, body []byte) error {
	row, err := t.rows.Restore(id, age)
	if err != nil {
		return err
	}
	weightBytes := saved.DType().Size() * t.form.Width()
	copy(t.rows.Stored(row), t.rows.Convert(saved, body[:weightBytes]))
	body = body[weightBytes:]
	for slot, width := range t.rows.State().Widths {
		if width > 0 {
			body = body[copy(tensor.BytesOf(t.rows.Slot(slot, row)), body):]
		}
	}
	return nil
}

// restoreCandidate fits a count to this table's admit_after, which may differ from the saved one.
func (t *Table) restoreCandidate(id, age int64, body []byte) error {
	needed := t.form.Table.AdmitAfter
	if needed <= 1 {
		return nil
	}
	return t.rows.RestoreCandidate(table.Candidate{ID: id, Count: min(readInt64(body), needed), Age: age})
}
