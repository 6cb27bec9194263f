package storage

import (
	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// Encode copies the sum, in its order, into buffers that the caller releases. They are in the format of a push.
func (s *RowSum) Encode(pool *buffer.Pool, of protocol.Form) ([]*buffer.Buffer, error) {
	format := of.PushFormat(s.dtype.Accumulator())
	payload := make([]*buffer.Buffer, 0, format.Frames(len(s.IDs)))
	for first := 0; first < len(s.IDs); first += format.PerFrame() {
		count := min(format.PerFrame(), len(s.IDs)-first)
		memory, err := pool.Get(format.Bytes(count))
		if err != nil {
			for _, made := range payload {
				made.Release()
			}
			return nil, err
		}
		clear(memory.Data[:len(memory.Data)-count*format.RowBytes]) // The counts may be padded.
		batch := format.View(memory.Data, count)
		copy(batch.IDs, s.IDs[first:])
		copy(batch.Counts, s.counts[first:])
		buffer.Gather(batch.Rows, s.gradients[first:], format.RowBytes)
		payload = append(payload, memory)
	}
	return payload, nil
}

func encodedRows(format protocol.RowFormat, memory *buffer.Buffer) int {
	return len(memory.Data) / (format.Bytes(2) / 2) // Two rows, with their ids and counts, have no padding.
}

// Decode makes the sum what Encode was given. It points into the buffers, which an update then spoils.
func (s *RowSum) Decode(of protocol.Form, payload []*buffer.Buffer) error {
	format := of.PushFormat(of.Spec.DType.Accumulator())
	count := 0
	for _, memory := range payload {
		count += encodedRows(format, memory)
	}
	s.begin(of, count)
	for _, memory := range payload {
		batch, err := format.Read(memory.Data, encodedRows(format, memory))
		if err != nil {
			return err
		}
		s.add(&batch)
	}
	if len(s.IDs) != count {
		return wire.Malformed("a sum of rows has an id twice")
	}
	return nil
}
