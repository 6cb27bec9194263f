package storage

import (
	"bytes"
	"encoding/binary"
	"math"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage/pieces"
)

// denseRestorer takes the pieces of a denseSnapshot. A packed row may come before or after the buffer that it overrides.
type denseRestorer struct {
	dense  *Dense
	chunks []arrivals         // nil until the head has come
	codec  *compress.Settings // the latest, which most chunks share
}

type arrivals struct {
	buffers [chunkBuffers]bool
	rows    [protocol.StatePlanes]pieces.Marks // that came before their buffers
}

func errMisfit() error { return pieces.Damaged("a piece does not fit its key") }

func (r *denseRestorer) Add(meta, data []byte) error {
	d, fields := r.dense, wire.Read(meta)
	switch kind := fields.Int(rowsPiece); {
	case (kind == headPiece) != (r.chunks == nil):
		return errMisfit()
	case kind == bufferPiece:
		return r.addBuffer(&fields, data)
	case kind == rowsPiece:
		return pieces.Unpack(fields.Rest(), data, r.addRows)
	}
	d.chunks = make([]chunk, fields.Int(d.part.Chunks))
	r.chunks = make([]arrivals, len(d.chunks))
	return fields.Err()
}

func (r *denseRestorer) addBuffer(fields *wire.Reader, data []byte) (err error) {
	d := r.dense
	index, which := fields.Int(len(d.chunks)-1), fields.Int(chunkBuffers-1)
	if fields.Err() != nil || r.chunks[index].buffers[which] {
		return errMisfit()
	}
	c, arrived := &d.chunks[index], &r.chunks[index]
	arrived.buffers[which] = true
	if which == int(protocol.ValuePlane) {
		d.bytes += len(data)
		if err := r.readFields(c, fields); err != nil {
			return err
		}
	}
	held := c.buffers()[which]
	switch {
	case !arrived.buffers[protocol.ValuePlane] || !d.fits(index, which, len(data)) || *held != nil && len((*held).Data) != len(data):
		return errMisfit()
	case *held == nil:
		*held, err = d.pool.Copy(data)
		return err
	}
	rowBytes := len(data) / d.rowsIn(index)
	for row := range d.rowsIn(index) {
		if !arrived.rows[which].Has(row) {
			copy((*held).Data[row*rowBytes:][:rowBytes], data[row*rowBytes:])
		}
	}
	arrived.rows[which] = nil
	return nil
}

// fits checks the size of one of a chunk's buffers.
func (d *Dense) fits(index, which, size int) bool {
	switch plane := protocol.Plane(which); {
	case plane.IsSlot():
		return size == d.slotBytes(index, d.chunks[index].class)
	case plane < protocol.StatePlanes:
		return plane.Valid(d.dtype) && size == d.ChunkBytes(index, plane.DType(d.dtype))
	case which == encodedBuffer:
		return d.chunks[index].codec != nil && size <= wire.MaxPayloadBytes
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

func (r *denseRestorer) addRow(index int, plane protocol.Plane, row int, data []byte) (err error) {
	d := r.dense
	if index >= len(d.chunks) || row >= d.rowsIn(index) || d.rowsIn(index)*len(data) > wire.MaxPayloadBytes {
		return errMisfit()
	}
	held, arrived, rows := d.chunks[index].plane(plane), &r.chunks[index], d.rowsIn(index)
	if *held == nil {
		if *held, err = d.pool.Get(rows * len(data)); err != nil {
			return err
		}
		arrived.rows[plane] = pieces.NewMarks(rows)
	}
	if len((*held).Data) != rows*len(data) {
		return errMisfit()
	}
	if !arrived.buffers[plane] {
		arrived.rows[plane].Set(row)
	}
	copy((*held).Data[row*len(data):], data)
	return nil
}

func (r *denseRestorer) Finish() error {
	whole := r.chunks != nil
	for index := range r.chunks {
		for which, held := range r.dense.chunks[index].buffers() {
			whole = whole && r.chunks[index].buffers[which] == (*held != nil || which == int(protocol.ValuePlane))
		}
	}
	if !whole {
		return pieces.Damaged("some of a key's chunks are missing")
	}
	return nil
}
