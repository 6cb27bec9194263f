package protocol

import (
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/wire"
)

// RowFrameBytes lets a receiver work on one frame of rows while the sender gathers the next. Only the simulator changes it.
var RowFrameBytes = 64 << 10

// RowFormat lays out a payload of rows: ids, then their counts, then their rows. Any of the three may be left out.
type RowFormat struct {
	IDs, Counts bool
	RowBytes    int
}

// RowBatch is a view of such a payload.
type RowBatch struct {
	IDs    []int64
	Counts []uint32
	Rows   []byte
}

// IDFormat has ids alone.
var IDFormat = RowFormat{IDs: true}

// PushFormat has counts only for a table that admits ids by them.
func (f Form) PushFormat(dtype tensor.DType) RowFormat {
	return RowFormat{IDs: true, Counts: f.Table != nil && f.Table.AdmitAfter > 1, RowBytes: f.Width() * dtype.Size()}
}

// ValueFormat is that of the answer to a pull.
func (f Form) ValueFormat() RowFormat { return RowFormat{RowBytes: f.Width() * f.Spec.DType.Size()} }

// WriteFormat has ids and their rows, in the key's own type.
func (f Form) WriteFormat() RowFormat {
	return RowFormat{IDs: true, RowBytes: f.ValueFormat().RowBytes}
}

func (f RowFormat) offsets(count int) (counts, rows int) {
	if f.IDs {
		counts = 8 * count
	}
	if f.Counts {
		return counts, counts + (4*count+7)&^7
	}
	return counts, counts
}

// Bytes is the size of a payload of count rows.
func (f RowFormat) Bytes(count int) int {
	_, rows := f.offsets(count)
	return rows + count*f.RowBytes
}

// PerFrame is how many rows each frame has but the last.
func (f RowFormat) PerFrame() int { return max(1, RowFrameBytes/f.Bytes(1)) }

// Frames is at least 1, so that a call with no rows for a part is still heard there.
func (f RowFormat) Frames(count int) int { return max(1, (count+f.PerFrame()-1)/f.PerFrame()) }

// Span is the range of rows in one of the frames of count rows.
func (f RowFormat) Span(frame, count int) (first, end int) {
	return frame * f.PerFrame(), min((frame+1)*f.PerFrame(), count)
}

// View takes a payload of Bytes(count).
func (f RowFormat) View(payload []byte, count int) RowBatch {
	counts, rows := f.offsets(count)
	batch := RowBatch{IDs: tensor.View[int64](payload[:counts]), Rows: payload[rows:]}
	if f.Counts {
		batch.Counts = tensor.View[uint32](payload[counts:rows])[:count]
	}
	return batch
}

// Read is View for a payload that came from a peer.
func (f RowFormat) Read(payload []byte, count int) (RowBatch, error) {
	if count > f.PerFrame() || len(payload) != f.Bytes(count) {
		return RowBatch{}, wire.Malformed("a frame claims %d rows in %d bytes", count, len(payload))
	}
	return f.View(payload, count), nil
}

// SetRows overwrites rows, which are in WriteFormat.
type SetRows struct{ Data []byte }

func (m *SetRows) code(c *codec) { c.data(&m.Data) }

// DeleteRows drops the rows of a table whose ids are in Data.
type DeleteRows struct{ Data []byte }

func (m *DeleteRows) code(c *codec) { c.data(&m.Data) }

// CountRows asks a table for its Room for the ids in Data.
type CountRows struct{ Data []byte }

func (m *CountRows) code(c *codec) { c.data(&m.Data) }

// Room says how many of the ids have no row, and how many more rows fit.
type Room struct{ Absent, Free int }

func (m *Room) code(c *codec) {
	number(c, &m.Absent)
	number(c, &m.Free)
}

// ReserveRows has a table with MaxMemory reserve its disk for Count new rows. The reply is Done, which may refuse.
type ReserveRows struct{ Count int }

func (m *ReserveRows) code(c *codec) { number(c, &m.Count) }

// ScanRows asks a table for a Page of up to Count rows from Cursor on, in WriteFormat.
type ScanRows struct{ Cursor, Count int }

func (m *ScanRows) code(c *codec) {
	number(c, &m.Cursor)
	number(c, &m.Count)
}
