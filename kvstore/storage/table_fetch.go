package storage

import (
	"slices"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// A table with MaxMemory is asked to fetch the rows of each operation first, so that the operation does not wait for the
// disk. Each such method returns false until they have come, and is called again when one of the disk's transfers ends.

// FetchIDs comes before ReadRows.
func (t *Table) FetchIDs(wait *table.Fetch, ids []int64) bool {
	return t.rows.Fetch(wait, slices.Values([][]int64{ids}))
}

// ExpectIDs may come before FetchIDs, so that the disk works while something else is awaited.
func (t *Table) ExpectIDs(ids []int64) { t.rows.Expect(ids) }

// FetchPushes comes before an update by their sum.
func (t *Table) FetchPushes(wait *table.Fetch, pushes []*RowPush) bool {
	return t.rows.Fetch(wait, func(yield func([]int64) bool) {
		for _, push := range pushes {
			for i := range push.batches {
				if !yield(push.batches[i].IDs) {
					return
				}
			}
		}
	})
}

// FetchSum comes before an update by a sum that RowSum.Encode made. Decoding it is what checks it.
func (t *Table) FetchSum(wait *table.Fetch, payload []*buffer.Buffer) bool {
	format := t.form.PushFormat(t.form.Spec.DType)
	return t.rows.Fetch(wait, func(yield func([]int64) bool) {
		for _, memory := range payload {
			if batch, err := format.Read(memory.Data, encodedRows(format, memory)); err != nil || !yield(batch.IDs) {
				return
			}
		}
	})
}

// FetchRequest comes before Serve.
func (t *Table) FetchRequest(wait *table.Fetch, request protocol.Message) bool {
	switch request := request.(type) {
	case *protocol.SetRows:
		given, _ := readRows(t, t.form.WriteFormat(), request.Data)
		return t.FetchIDs(wait, given.IDs)
	case *protocol.DeleteRows:
		given, _ := readRows(t, protocol.IDFormat, request.Data)
		return t.rows.FetchSlots(wait, given.IDs)
	case *protocol.CountRows:
		given, _ := readRows(t, protocol.IDFormat, request.Data)
		return t.rows.FetchSlots(wait, given.IDs)
	case *protocol.ScanRows:
		return t.rows.FetchScan(wait, request.Cursor, t.pageRows(request))
	case *protocol.ImportTable:
		ids := make([]int64, len(request.Heads)/protocol.ImportHeadBytes)
		for i := range ids {
			ids[i] = readInt64(request.Heads[i*protocol.ImportHeadBytes:])
		}
		return t.rows.FetchSlots(wait, ids) // An id that was saved twice is an error.
	}
	return true
}

// Congested reports whether the disk must catch up before more rows are written.
func (t *Table) Congested() bool { return t.rows.Congested() }

// FitsDisk refuses an update for which this copy's disk has no room.
func (t *Table) FitsDisk(sum *RowSum, rule Rule) error {
	if !t.form.Table.Tiered() || t.rows.CheckRoom(t.stateFor(rule), len(sum.IDs)) == nil {
		return nil
	}
	// Only now is it worth finding out how many of the ids are new.
	absent, _ := t.rows.Count(sum.IDs)
	return t.rows.CheckRoom(t.stateFor(rule), absent)
}

// Err reports that the disk has failed, so that the table can no longer vouch for its rows.
func (t *Table) Err() error { return t.rows.Err() }

// CheckOverflow is Err for a copy that cannot refuse updates. It also fails once a full disk has left too many rows in memory.
func (t *Table) CheckOverflow() error { return t.rows.CheckOverflow() }
