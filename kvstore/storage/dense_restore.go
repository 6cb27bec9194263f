package storage

import (
	"bytes"
	"encoding/binary"
	"math"
	"slices"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage/pieces"
)

// denseRestorer takes the pieces of a denseSnapshot. A packed row may come before or after the buffer that it overrides.
type denseRestorer struct {
	dense  *Dense
	chunks []awaited          // nil until the head has come
	codec  *compress.Settings // the latest, which most chunks share
}

// awaited is the buffers of a chunk that have yet to come, and those of their rows that have.
type awaited struct {
	buffers [chunkBuffers]bool
	rows    [chunkBuffers]pieces.Marks
}

func errMisfit() error { return pieces.Damaged("a piece does not fit its key") }

func (r *denseRestorer) Add(meta, data []byte) error {
	d, fields := r.dense, wire.Read(meta)
	switch kind := fields.Int(rowsPiece); {
	case (kind == headPiece) != (r.chunks == nil) || (kind == chunkPiece) != (len(d.chunks) < len(r.chunks)):
		return errMisfit()
	case kind == chunkPiece:
		return r.addChunk(&fields)
	case kind == bufferPiece:
		return r.addBuffer(&fields, data)
	case kind == rowsPiece:
		return pieces.Unpack(fields.Rest(), data, r.addRows)
	}
	r.chunks = make([]awaited, fields.Int(d.part.Chunks))
	return fields.Err()
}

func (r *denseRestorer) addChunk(fields *wire.Reader) (err error) {
	d, index := r.dense, len(r.dense.chunks)
	d.chunks = append(d.chunks, chunk{})
	c := &d.chunks[index]
	if err := r.readFields(c, fields); err != nil {
		return err
	}
	for which, held := range c.buffers() {
		if !fields.Bool() {
			continue
		}
		size := fields.Int(buffer.MaxBytes)
		if !d.fits(index, which, size) {
			return errMisfit()
		}
		if *held, err = d.pool.Get(size); err != nil {
			return err
		}
		pieces.Touch((*held).Data)
		r.chunks[index].buffers[which] = true
	}
	if c.value == nil {
		return errMisfit()
	}
	d.bytes += len(c.value.Data)
	return fields.Err()
}

// fits checks the size of one of a chunk's buffers.
func (d *Dense) fits(index, which, size int) bool {
	switch plane := protocol.Plane(which); {
	case plane.IsSlot():
		return size == d.slotBytes(index, d.chunks[index].class)
	case plane < protocol.StatePlanes:
		return plane.Valid(d.dtype) && size == d.ChunkBytes(index, plane.DType(d.dtype))
	case which == encodedBuffer:
		return d.chunks[index].codec != nil
	}
	return size == d.ChunkBytes(index, tensor.Float32)
}

func (r *denseRestorer) readFields(c *chunk, fields *wire.Reader) (err error) {
	c.class = fields.Text()
	codec := fields.Bytes()
	c.feedback.Codec = fields.Text()
	words := fields.Bytes()
	if len(words) != 3*8 {
		return errMisfit()
	}
	c.steps = binary.LittleEndian.Uint64(words)
	for i, rate := range c.feedback.Rates() {
		*rate = math.Float64frombits(binary.LittleEndian.Uint64(words[8+8*i:]))
	}
	if len(codec) == 0 {
		return nil
	}
	if r.codec == nil || !bytes.Equal(codec, r.codec.Encoded()) {
		r.codec, err = compress.Decode(bytes.Clone(codec))
	}
	c.codec = r.codec
	return err
}

func (r *denseRestorer) addBuffer(fields *wire.Reader, data []byte) error {
	d := r.dense
	index, which := fields.Int(len(d.chunks)-1), fields.Int(chunkBuffers-1)
	if fields.Err() != nil || !r.chunks[index].buffers[which] {
		return errMisfit()
	}
	into, given := (*d.chunks[index].buffers()[which]).Data, r.chunks[index].rows[which]
	if len(into) != len(data) {
		return errMisfit()
	}
	r.chunks[index].buffers[which] = false
	r.chunks[index].rows[which] = nil
	if given == nil {
		buffer.Copy(into, data)
		return nil
	}
	rowBytes := len(data) / d.rowsIn(index)
	for row := range d.rowsIn(index) {
		if !given.Has(row) {
			copy(into[row*rowBytes:][:rowBytes], data[row*rowBytes:])
		}
	}
	return nil
}

func (r *denseRestorer) addRows(run pieces.Run, items []byte) error {
	d := r.dense
	if !d.layout.HasRows() || run.Array >= int(protocol.StatePlanes) {
		return errMisfit()
	}
	chunkRows := d.layout.Grid.ChunkElements / d.layout.Width()
	for i := range run.Count {
		number := run.First + i
		if err := r.addRow(number/chunkRows, protocol.Plane(run.Array), number%chunkRows, items[i*run.ItemBytes:][:run.ItemBytes]); err != nil {
			return err
		}
	}
	return nil
}

func (r *denseRestorer) addRow(index int, plane protocol.Plane, row int, data []byte) error {
	d := r.dense
	if index >= len(d.chunks) {
		return errMisfit()
	}
	held, waiting, rows := *d.chunks[index].plane(plane), &r.chunks[index], d.rowsIn(index)
	if held == nil || row >= rows || len(held.Data) != rows*len(data) {
		return errMisfit()
	}
	if waiting.buffers[plane] {
		if waiting.rows[plane] == nil {
			waiting.rows[plane] = pieces.NewMarks(rows)
		}
		waiting.rows[plane].Set(row)
	}
	copy(held.Data[row*len(data):], data)
	return nil
}

func (r *denseRestorer) Finish() error {
	incomplete := func(chunk awaited) bool { return slices.Contains(chunk.buffers[:], true) }
	if r.chunks == nil || len(r.dense.chunks) < len(r.chunks) || slices.ContainsFunc(r.chunks, incomplete) {
		return pieces.Damaged("some of a key's chunks are missing")
	}
	return nil
}
