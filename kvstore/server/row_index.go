package server

import (
	"slices"
	"unsafe"

	"github.com/gradwire/gradwire/kvstore/protocol"
)

// rowIndex holds the address of each chunk of each plane, or nil. Going through the chunks and their buffers
// would cost several cache misses a row. A shard has one from its first use by rows.
type rowIndex [protocol.PlaneCount][]unsafe.Pointer

func (s *shard) indexRows() {
	if s.rowIndex != nil || s.table != nil {
		return
	}
	s.rowIndex = new(rowIndex)
	for plane := range s.rowIndex {
		s.rowIndex[plane] = make([]unsafe.Pointer, len(s.chunks))
	}
	for index := range s.chunks {
		s.reindex(index)
	}
}

// reindex must follow every change of a chunk's buffers, before a row of that plane is next found.
func (s *shard) reindex(index int) {
	for plane := protocol.ValuePlane; s.rowIndex != nil && plane < protocol.PlaneCount; plane++ {
		s.rowIndex[plane][index] = nil
		if held := *s.chunks[index].plane(plane); held != nil {
			s.rowIndex[plane][index] = unsafe.Pointer(unsafe.SliceData(held.Data))
		}
	}
}

// locate finds a row of a key of fixed height.
func (s *shard) locate(id int64) (chunk, row int) {
	index := int(id) / s.chunkRows
	return index - s.part.First, int(id) - index*s.chunkRows
}

// row is nil if the chunk lacks the plane.
func (x *rowIndex) row(plane protocol.Plane, chunk, row, rowBytes int) []byte {
	if start := x[plane][chunk]; start != nil {
		return unsafe.Slice((*byte)(unsafe.Add(start, row*rowBytes)), rowBytes)
	}
	return nil
}

// unshare copies the values that a link has borrowed for a dense pull, which must not change under it.
func (s *shard) unshare(ids []int64) error {
	s.lent = s.lent && slices.ContainsFunc(s.chunks, func(c chunk) bool { return c.value.Shared() })
	for i := 0; s.lent && i < len(ids); i++ {
		if index, _ := s.locate(ids[i]); s.chunks[index].value.Shared() {
			own, err := s.pool().Copy(s.chunks[index].value.Data)
			if err != nil {
				return err
			}
			swap(&s.chunks[index].value, own)
			s.reindex(index)
		}
	}
	return nil
}
