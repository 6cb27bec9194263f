package server

import (
	"slices"

	"github.com/gradwire/gradwire/core/buffer"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/feedback"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// share is what one or more members pushed to a chunk: a codec's payload, or else of the accumulator's type.
type share struct {
	*buffer.Buffer
	encoded bool
}

func (s *shard) holdShare(frame *wire.Frame) (held share, err error) {
	if held.encoded = frame.Flags&protocol.Encoded != 0; held.encoded {
		held.Buffer, err = s.pool().Copy(frame.Payload)
	} else if held.Buffer, err = s.pool().Get(s.bytes(int(frame.Chunk), s.dtype.Accumulator())); err == nil {
		reduce.Widen(s.sentType(frame), held.Data, frame.Payload)
	}
	return held, err
}

// returns reports whether the update's result goes back to the workers compressed.
func (u *update) returns() bool { return u.codec != nil && u.codec.Returns() && u.replaces() }

// prepareShares is the part of prepare for an update whose gradient is still in shares.
func (u *update) prepareShares() (err error) {
	s, c := u.shard, &u.shard.chunks[u.index]
	if u.gradient, err = s.pool().Get(s.bytes(u.index, s.dtype.Accumulator())); err != nil || !u.returns() {
		return err
	}
	first, end := s.grid.Span(s.part.First + u.index)
	at := compress.Chunk{First: first, KeyElements: s.grid.Elements, Nonce: u.nonce, Sender: feedback.Server, Limit: feedback.Limit(s.dtype, 1)}
	return u.encoding.Prepare(s.pool(), &c.feedback, u.codec, end-first, at)
}

// combine makes the gradient from the shares, in their order.
func (u *update) combine() error {
	dtype := u.shard.dtype.Accumulator()
	if !slices.ContainsFunc(u.shares, func(given share) bool { return given.encoded }) {
		for _, given := range u.shares {
			u.sources = append(u.sources, given.Data)
		}
		reduce.Fold(u.op, dtype, u.gradient.Data, u.sources)
		return nil
	}
	clear(u.gradient.Data)
	for _, given := range u.shares {
		if !given.encoded {
			reduce.Accumulate(dtype, u.gradient.Data, given.Data)
		} else if err := u.codec.Add(tensor.View[float32](u.gradient.Data), given.Data); err != nil {
			return err
		}
	}
	if u.op == reduce.Mean {
		reduce.Divide(dtype, u.gradient.Data, len(u.shares))
	}
	return nil
}

// recompress leaves as the gradient exactly what the workers will decode.
func (u *update) recompress() error {
	values := tensor.View[float32](u.gradient.Data)
	payload, encoded := u.encoding.Run(values)
	if !encoded {
		return nil
	}
	clear(values)
	return u.codec.Add(values, payload)
}

func (s *shard) forget() {
	for index := range s.chunks {
		s.inTurn(index, func(c *chunk) { c.feedback.Drop() })
	}
}

// answer is what a pull of the chunk gets, for the caller to release.
func (c *chunk) answer(frame *wire.Frame) *buffer.Buffer {
	data := c.value
	if c.encoded != nil {
		data, frame.Flags, frame.Meta = c.encoded, protocol.Encoded, c.codec.Encoded()
	}
	frame.Payload = data.Data
	return data.Retain()
}
