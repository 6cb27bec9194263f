package storage

import (
	"encoding/binary"

	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage/pieces"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// denseView reads a denseSnapshot in order. Its entries are chunks, or in a delta the rows that have changed.
type denseView struct {
	dense     *Dense
	snapshot  *denseSnapshot
	originals pieces.Originals // by plane, and by row within the part
	state     *protocol.State

	touched  pieces.Marks
	hasDelta bool
	cursor   pieces.Cursor
	passed   int // chunks
}

func (d *Dense) holdView(request *protocol.HoldSnapshot) {
	v := &denseView{dense: d, snapshot: newDenseSnapshot(d), state: d.describe(), originals: pieces.Originals{Pool: d.pool}}
	v.snapshot.keeper = &v.originals
	delta, known := d.journal.Mark(request.Mark, request.Since, 0)
	v.touched, v.hasDelta = delta.Touched, known
	for index := range v.snapshot.chunks {
		image := &v.snapshot.chunks[index]
		image.feedback.Drop()
		swap(&image.encoded, nil)
	}
	d.hold(request.Mark, v)
}

func (v *denseView) Describe() *protocol.Held {
	held := &protocol.Held{State: *v.state, HasDelta: v.hasDelta}
	held.Changes.Entries[table.Rows] = int64(v.touched.Count())
	return held
}

func (v *denseView) Read(request *protocol.ReadSnapshot, columns [][]byte) error {
	switch {
	case v.originals.Err() != nil:
		return v.originals.Err()
	case request.Delta && v.hasDelta && v.readRows(request, columns):
		return nil
	case !request.Delta && v.readChunks(request, columns):
		return nil
	}
	return errUnknown(request)
}

// chunkRows is zero for a key that has no rows.
func (v *denseView) chunkRows() int {
	if layout := v.dense.layout; layout.HasRows() {
		return layout.Grid.ChunkElements / layout.Width()
	}
	return 0
}

// pass frees the chunks before index.
func (v *denseView) pass(index int) {
	for ; v.passed < index; v.passed++ {
		v.snapshot.chunks[v.passed].free()
	}
	v.originals.Pass(v.passed * v.chunkRows())
}

func (v *denseView) readChunks(request *protocol.ReadSnapshot, columns [][]byte) bool {
	if request.First < v.passed || request.Count > len(v.snapshot.chunks)-request.First {
		return false
	}
	v.pass(request.First)
	for i, into := range columns {
		plane := request.Columns[i].Plane
		for index := request.First; index < request.First+request.Count; index++ {
			bytes := v.planeBytes(index, plane, request.Class)
			if bytes > len(into) || !plane.Valid(v.dense.dtype) {
				return false
			}
			v.copyChunk(index, plane, into[:bytes])
			into = into[bytes:]
		}
		if len(into) > 0 {
			return false
		}
	}
	return true
}

func (v *denseView) planeBytes(index int, plane protocol.Plane, class string) int {
	if plane.IsSlot() {
		return v.dense.slotBytes(index, class)
	}
	return v.dense.ChunkBytes(index, plane.DType(v.dense.dtype))
}

// copyChunk gives what Export would have for a plane that the chunk lacks.
func (v *denseView) copyChunk(index int, plane protocol.Plane, into []byte) {
	held := *v.snapshot.chunks[index].plane(plane)
	switch {
	case held == nil && plane == protocol.MasterPlane:
		value := make([]byte, len(into)/2)
		v.copyChunk(index, protocol.ValuePlane, value)
		reduce.Widen(v.dense.dtype, into, value)
	case held == nil || len(held.Data) != len(into):
		clear(into)
	default:
		copy(into, held.Data)
		for row := 0; v.originals.Holds(int(plane)) && row < v.dense.rowsIn(index); row++ {
			original := v.originals.Get(int(plane), index*v.chunkRows()+row)
			copy(into[row*len(original):], original)
		}
	}
}

func (v *denseView) readRows(request *protocol.ReadSnapshot, columns [][]byte) bool {
	chunkRows, fits := v.chunkRows(), true
	found := v.cursor.Walk(request.First, request.Count, v.touched.Next, func(i, row int) {
		for column, into := range columns {
			rowBytes := len(into) / request.Count
			fits = fits && v.copyRow(row/chunkRows, row, request.Columns[column].Plane, into[i*rowBytes:][:rowBytes])
		}
	})
	if found && request.Count > 0 {
		v.pass(v.cursor.Passed() / chunkRows)
	}
	return found && fits
}

// copyRow takes a row that counts from the start of the part. It reports whether into has the row's size.
func (v *denseView) copyRow(index, row int, plane protocol.Plane, into []byte) bool {
	if plane == protocol.IDPlane && len(into) == 8 {
		binary.LittleEndian.PutUint64(into, uint64(v.dense.part.First*v.chunkRows()+row))
		return true
	}
	if !plane.Valid(v.dense.dtype) || index < v.passed {
		return false
	}
	held := *v.snapshot.chunks[index].plane(plane)
	switch {
	case held == nil && plane == protocol.MasterPlane:
		value := make([]byte, len(into)/2)
		if len(into)%4 != 0 || !v.copyRow(index, row, protocol.ValuePlane, value) {
			return false
		}
		reduce.Widen(v.dense.dtype, into, value)
	case held == nil:
		clear(into)
	case len(held.Data) != len(into)*v.dense.rowsIn(index):
		return false
	default:
		copy(into, held.Data[(row-index*v.chunkRows())*len(into):])
		copy(into, v.originals.Get(int(plane), row))
	}
	return true
}

func (v *denseView) close() {
	v.snapshot.Close()
	v.originals.Free()
}

func (*denseView) Fetch(*protocol.ReadSnapshot) bool { return true }
