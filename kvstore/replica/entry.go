package replica

import (
	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/fifo"
)

const (
	// entryBytes is about what an entry costs beside its contents, so that empty records count against a bound too.
	entryBytes = 128
	// At most maxSpares entries are kept for reuse, each with at most maxSpareMeta bytes and maxSpareBuffers pointers.
	maxSpares       = 1024
	maxSpareMeta    = 1 << 10
	maxSpareBuffers = 64
)

// entry is a record that owns its memory.
type entry struct {
	Record
	tag any
}

func (e *entry) bytes() int {
	bytes := entryBytes + len(e.Meta)
	for _, memory := range e.Payload {
		bytes += len(memory.Data)
	}
	return bytes
}

// entries makes and recycles them, so that a steady stream of records allocates nothing.
type entries struct {
	pool   *buffer.Pool
	spares fifo.Spares[entry]
}

// adopt takes the caller's references to a record's buffers.
func (s *entries) adopt(record Record) *entry {
	e := s.spares.Take()
	e.Object = record.Object
	e.Meta = append(e.Meta, record.Meta...)
	e.Payload = append(e.Payload, record.Payload...)
	return e
}

func (s *entries) share(of *entry) *entry {
	for _, memory := range of.Payload {
		memory.Retain()
	}
	return s.adopt(of.Record)
}

// unshare copies the buffers that a link or a fill still reads, so that the entry's may be written.
func (s *entries) unshare(e *entry) error {
	for i := range e.Payload {
		if err := s.pool.Unshare(&e.Payload[i]); err != nil {
			return err
		}
	}
	return nil
}

// free does nothing to nil.
func (s *entries) free(e *entry) {
	if e == nil {
		return
	}
	for _, memory := range e.Payload {
		memory.Release()
	}
	clear(e.Payload)
	*e = entry{Record: Record{Meta: e.Meta[:0], Payload: e.Payload[:0]}}
	if cap(e.Meta) <= maxSpareMeta && cap(e.Payload) <= maxSpareBuffers {
		s.spares.Give(e, maxSpares)
	}
}

func (s *entries) freeAll(queue *fifo.Queue[*entry]) {
	for queue.Len() > 0 {
		s.free(queue.Pop())
	}
}
