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
	t.rows.Free()
	err := t.rows.SetState(state)
	t.rows.Steps = saved.Steps
	return err
}

func (t *Table) importEntries(request *protocol.ImportTable) error {
	widths := t.rows.State().Widths
	restore, bodyBytes := t.restoreRow, 4*(t.form.Width()+widths[0]+widths[1]+widths[2])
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

func (t *Table) restoreRow(id, age int64, body []byte) error {
	row, err := t.rows.Restore(id, age)
	if err != nil {
		return err
	}
	body = body[copy(tensor.BytesOf(t.rows.Weights(row)), body):]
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
