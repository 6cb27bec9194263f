package storage

import (
	"encoding/binary"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// A pager appends at most a payload of one plane, from a cursor, and returns the next cursor.
type pager func(page []byte, cursor int) ([]byte, int)

func (t *Table) export(request *protocol.ExportTable, reply Reply) error {
	next := t.pagerOf(request.Plane, request.Class)
	if next == nil {
		return errUnknown(request)
	}
	page := protocol.Page{Cursor: request.Cursor, More: true}
	for count := 1; page.More; count++ {
		memory, err := t.pool.Get(wire.MaxPayloadBytes)
		if err != nil {
			return err
		}
		page.Data, page.Cursor = next(memory.Data[:0], page.Cursor)
		page.More = len(page.Data) > 0 && count < protocol.ExportPages
		reply(new(page), memory)
	}
	return nil
}

// pagerOf is nil for a plane that no table has.
func (t *Table) pagerOf(plane protocol.Plane, class string) pager {
	rows := t.rows
	switch plane {
	case protocol.ValuePlane:
		return floatPager(rows, t.form.Width(), rows.Weights)
	case protocol.IDPlane:
		return numberPager(rows.Scan, rows.ID)
	case protocol.AgePlane:
		return numberPager(rows.Scan, rows.Age)
	case protocol.CandidateIDPlane:
		return numberPager(rows.ScanCandidates, func(c table.Candidate) int64 { return c.ID })
	case protocol.CandidateCountPlane:
		return numberPager(rows.ScanCandidates, func(c table.Candidate) int64 { return c.Count })
	case protocol.CandidateAgePlane:
		return numberPager(rows.ScanCandidates, func(c table.Candidate) int64 { return c.Age })
	}
	slot, width := int(plane-protocol.FirstSlotPlane), classWidth(class, t.form.Width())
	if held := rows.State(); !plane.IsSlot() || held.Class != class || held.Widths[slot] != width {
		return nil
	}
	return floatPager(rows, width, func(row int32) []float32 { return rows.Slot(slot, row) })
}

func floatPager(rows *table.Table, width int, floats func(row int32) []float32) pager {
	return newPager(rows.Scan, 4*width, func(page []byte, row int32) []byte { return append(page, tensor.BytesOf(floats(row))...) })
}

func numberPager[T any](scan func(int, []T) (int, int), number func(T) int64) pager {
	return newPager(scan, 8, func(page []byte, found T) []byte {
		return binary.LittleEndian.AppendUint64(page, uint64(number(found)))
	})
}

func newPager[T any](scan func(int, []T) (int, int), entryBytes int, appendEntry func([]byte, T) []byte) pager {
	entries := make([]T, wire.MaxPayloadBytes/entryBytes)
	return func(page []byte, cursor int) ([]byte, int) {
		filled, next := scan(cursor, entries)
		for _, found := range entries[:filled] {
			page = appendEntry(page, found)
		}
		return page, next
	}
}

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
