package protocol

import (
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/table"
)

// rowFrameBytes lets a receiver work on one frame of rows while the sender gathers the next.
const rowFrameBytes = 64 << 10

// RowFormat lays out a frame's payload: ids, then their counts, then their rows. Any of the three may be left out.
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

// PushFormat has counts only for a table that admits ids by them.
func PushFormat(of *table.Spec, rowBytes int) RowFormat {
	return RowFormat{IDs: true, Counts: of != nil && of.AdmitAfter > 1, RowBytes: rowBytes}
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
func (f RowFormat) PerFrame() int { return max(1, rowFrameBytes/f.Bytes(1)) }

// Frames is at least 1, so that a call with no rows for a server is still heard there.
func (f RowFormat) Frames(count int) int { return max(1, (count+f.PerFrame()-1)/f.PerFrame()) }

// Span is the range of rows in one of the frames of count rows.
func (f RowFormat) Span(frame, count int) (first, end int) {
	return frame * f.PerFrame(), min((frame+1)*f.PerFrame(), count)
}

// Check refuses a frame whose payload is not that of the rows that its Chunk counts.
func (f RowFormat) Check(frame *wire.Frame) error {
	if int(frame.Chunk) > f.PerFrame() || len(frame.Payload) != f.Bytes(int(frame.Chunk)) {
		return wire.Malformed("a frame claims %d rows in %d bytes", frame.Chunk, len(frame.Payload))
	}
	return nil
}

// View takes a payload of Bytes(count).
func (f RowFormat) View(payload []byte, count int) (batch RowBatch) {
	counts, rows := f.offsets(count)
	batch.IDs, batch.Rows = tensor.View[int64](payload[:counts]), payload[rows:]
	if f.Counts {
		batch.Counts = tensor.View[uint32](payload[counts:rows])[:count]
	}
	return batch
}

// HasRows reports whether a key of this spec can be pushed and pulled by rows.
func HasRows(spec tensor.Spec) bool {
	return len(spec.Shape) == 2 && spec.Shape[1] >= 1 && spec.Shape[1] <= table.MaxWidth
}

// SpecOfTable is the spec of the empty dense key that stands behind a table.
func SpecOfTable(of table.Spec) tensor.Spec {
	return tensor.Spec{DType: tensor.Float32, Shape: []int64{0, int64(of.Dim)}}
}

// AppendForm encodes what a key holds: a tensor, or a table if that is not nil.
func AppendForm(fields wire.Fields, spec tensor.Spec, of *table.Spec) wire.Fields {
	if fields = fields.Bool(of != nil); of != nil {
		return of.Append(fields)
	}
	return fields.Spec(spec)
}

// ReadForm undoes AppendForm.
func ReadForm(reader *wire.Reader) (tensor.Spec, *table.Spec, error) {
	if !reader.Bool() {
		return reader.Spec(), nil, reader.Err()
	}
	of, err := table.ReadSpec(reader)
	return SpecOfTable(of), &of, err
}
