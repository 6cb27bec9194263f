package storage

import (
	"encoding/binary"
	"math"
	"slices"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage/pieces"
)

// The pieces of a dense part's snapshot.
const (
	headPiece   = iota // says how many chunks are filled
	chunkPiece         // the next chunk's fields and the sizes of its buffers, which the restorer then touches
	bufferPiece        // one of a chunk's buffers
	rowsPiece          // rows as they were, which override those in their chunks' buffers
)

// denseSnapshot holds a reference to each of a part's buffers. An update of a chunk writes no shared buffer, so that
// needs nothing more. An update of rows would then copy most of the part, so it writes in place, and packs the old rows.
type denseSnapshot struct {
	dense  *Dense // nil once that is freed
	chunks []chunkImage
	packer pieces.Packer
	keeper pieces.Keeper // the packer, unless this is a View's
	meta   wire.Fields   // nil until the head is sent

	// stale lists the chunks of which the part has replaced a buffer. They go before the sweep.
	stale      fifo.Queue[int]
	staleBytes int
	cursor     int
	// These count the chunks whose chunkPiece, and whose buffers, have been sent.
	described, sent int
}

// chunkImage is what has yet to be sent of one chunk.
type chunkImage struct {
	chunk
	staleBytes int
	packed     *[protocol.StatePlanes]pieces.Marks // rows; nil until the first
}

func newDenseSnapshot(d *Dense) *denseSnapshot {
	d.endRowRun()
	s := &denseSnapshot{dense: d, chunks: make([]chunkImage, len(d.chunks)), packer: pieces.Packer{Pool: d.pool}}
	s.keeper = &s.packer
	for index := range d.chunks {
		s.chunks[index].chunk = d.chunks[index]
		for _, held := range s.chunks[index].buffers() {
			if *held != nil {
				(*held).Retain()
			}
		}
	}
	d.snapshots = append(d.snapshots, s)
	return s
}

// holds reports whether the snapshot has yet to send a buffer of the part.
func (s *denseSnapshot) holds(index int, plane protocol.Plane, memory *buffer.Buffer) bool {
	return index < len(s.chunks) && *s.chunks[index].plane(plane) == memory
}

// preserveRow comes before a row of a buffer that the snapshot holds is written.
func (s *denseSnapshot) preserveRow(index int, plane protocol.Plane, row int) {
	image, rows := &s.chunks[index], s.dense.rowsIn(index)
	if image.packed == nil {
		image.packed = new([protocol.StatePlanes]pieces.Marks)
	}
	if image.packed[plane] == nil {
		image.packed[plane] = pieces.NewMarks(rows)
	}
	if image.packed[plane].Set(row) {
		data := (*image.plane(plane)).Data
		rowBytes := len(data) / rows
		s.keeper.Add(int(plane), index*s.dense.rows.chunkRows+row, data[row*rowBytes:][:rowBytes])
	}
}

// recount follows a change of a chunk's buffers, on either side.
func (s *denseSnapshot) recount(index int) {
	if index >= len(s.chunks) {
		return
	}
	live, image, bytes := new(chunk), &s.chunks[index], 0
	if s.dense != nil {
		live = &s.dense.chunks[index]
	}
	current := live.buffers()
	for which, held := range image.buffers() {
		if *held != nil && *held != *current[which] {
			bytes += cap((*held).Data)
		}
	}
	if image.staleBytes == 0 && bytes > 0 {
		s.stale.Push(index)
	}
	s.staleBytes += bytes - image.staleBytes
	image.staleBytes = bytes
}

func (s *denseSnapshot) Next() ([]byte, *buffer.Buffer, error) {
	if s.meta == nil {
		s.meta = s.meta.Int(headPiece).Int(len(s.chunks))
		return s.meta, nil, nil
	}
	if s.described < len(s.chunks) {
		s.meta = s.chunks[s.described].describe(s.meta[:0].Int(chunkPiece))
		s.described++
		return s.meta, nil, nil
	}
	if !s.packer.Ready() {
		if index, found := s.nextChunk(); found {
			return s.nextBuffer(index)
		}
		s.packer.Flush()
	}
	runs, data, err := s.packer.Pop()
	if runs == nil {
		return nil, nil, err
	}
	s.meta = append(s.meta[:0].Int(rowsPiece), runs...)
	return s.meta, data, nil
}

func (s *denseSnapshot) nextChunk() (index int, found bool) {
	for ; s.stale.Len() > 0; s.stale.Pop() {
		if index = *s.stale.At(0); s.chunks[index].staleBytes > 0 {
			return index, true
		}
	}
	for ; s.cursor < len(s.chunks); s.cursor++ {
		if s.chunks[s.cursor].firstBuffer() >= 0 {
			return s.cursor, true
		}
	}
	return 0, false
}

// firstBuffer is -1 if none is left.
func (c *chunkImage) firstBuffer() int {
	all := c.buffers()
	return slices.IndexFunc(all[:], func(held **buffer.Buffer) bool { return *held != nil })
}

// nextBuffer hands its reference on, so the part sees one more reader that it must not write under.
func (s *denseSnapshot) nextBuffer(index int) ([]byte, *buffer.Buffer, error) {
	image := &s.chunks[index]
	which := image.firstBuffer()
	s.meta = s.meta[:0].Int(bufferPiece).Int(index).Int(which)
	held := image.buffers()[which]
	data := *held
	*held = nil
	if s.dense != nil && which < int(protocol.StatePlanes) {
		s.dense.rows.lend(protocol.Plane(which))
	}
	s.recount(index)
	if image.firstBuffer() < 0 {
		*image = chunkImage{}
		s.sent++
	}
	return s.meta, data, nil
}

func (c *chunk) describe(fields wire.Fields) wire.Fields {
	var codec []byte
	if c.encoded != nil {
		codec = c.codec.Encoded()
	}
	var words [3 * 8]byte
	binary.LittleEndian.PutUint64(words[:], c.steps)
	for i, rate := range c.feedback.Rates() {
		binary.LittleEndian.PutUint64(words[8+8*i:], math.Float64bits(*rate))
	}
	fields = fields.Text(c.class).Bytes(codec).Text(c.feedback.Codec).Bytes(words[:])
	bytes := 0
	for _, held := range c.buffers() {
		fields = fields.Bool(*held != nil)
		if *held != nil {
			fields = fields.Int(len((*held).Data))
			bytes += len((*held).Data)
		}
	}
	return pieces.Pad(fields, bytes)
}

func (s *denseSnapshot) Copied() int { return s.staleBytes + s.packer.Bytes() }

func (s *denseSnapshot) Progress() float64 {
	if s.sent == len(s.chunks) {
		return 1
	}
	return float64(s.sent) / float64(len(s.chunks))
}

func (s *denseSnapshot) Close() {
	if s.dense != nil {
		s.dense.snapshots = slices.DeleteFunc(s.dense.snapshots, func(other *denseSnapshot) bool { return other == s })
	}
	for index := range s.chunks {
		s.chunks[index].free()
	}
	s.packer.Free()
	*s = denseSnapshot{}
}

// preserveRows comes before rows are written in place.
func (d *Dense) preserveRows(ids []int64) {
	pieces.Record(&d.journal, int64(d.part.First*d.rows.chunkRows), ids...)
	for _, s := range d.snapshots {
		for _, id := range ids {
			index, row := d.locate(id)
			for plane := range protocol.StatePlanes {
				if live := *d.chunks[index].plane(plane); live != nil && s.holds(index, plane, live) {
					s.preserveRow(index, plane, row)
				}
			}
		}
	}
}
