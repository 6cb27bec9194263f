package server

import (
	"math"

	"github.com/gradwire/gradwire/core/buffer"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// handleState reads and writes whole planes of a shard. Each step takes its turn among a chunk's updates.
func (s *shard) handleState(sender int, frame *wire.Frame) error {
	if s.table != nil {
		return s.handleTableState(sender, frame)
	}
	header, plane := frame.Header, protocol.Plane(frame.Flags)
	isResidual := plane == protocol.ResidualPlane
	if int(header.Chunk) >= len(s.chunks) || !plane.Valid(s.dtype) && !isResidual {
		return wire.Malformed("key %s has no chunk %d of plane %d here", s.name, header.Chunk, plane)
	}
	switch kind := header.Kind; {
	case kind == protocol.Describe && isResidual:
		s.describeFeedback(sender, header)
	case kind == protocol.Reset && isResidual:
		return s.resetFeedback(int(header.Chunk), frame.Meta)
	case kind == protocol.Describe:
		s.inTurn(0, func(c *chunk) { s.group.reply(sender, header, c.describe().Append(nil), nil) })
	case kind == protocol.Export:
		reader := wire.Read(frame.Meta)
		bytes := reader.Int(wire.MaxPayloadBytes)
		s.inTurn(int(header.Chunk), func(c *chunk) { s.export(sender, header, bytes, c) })
		return reader.Err()
	case kind == protocol.Reset:
		return s.reset(frame.Meta)
	default:
		return s.importChunk(frame, plane)
	}
	return nil
}

func (c *chunk) plane(which protocol.Plane) **buffer.Buffer {
	switch which {
	case protocol.ValuePlane:
		return &c.value
	case protocol.MasterPlane:
		return &c.master
	case protocol.ResidualPlane:
		return &c.feedback.Residual
	}
	return &c.state[which-protocol.FirstSlotPlane]
}

func (c *chunk) describe() protocol.State {
	state := protocol.State{Class: c.class, Steps: c.steps}
	for plane := range protocol.PlaneCount {
		if *c.plane(plane) != nil {
			state.Planes = append(state.Planes, plane)
		}
	}
	return state
}

// export gives zeros for state of another size than the asker expects, which a push has just put in place.
func (s *shard) export(to int, request wire.Header, bytes int, c *chunk) {
	plane := protocol.Plane(request.Flags)
	var data []byte // none stands for zeros
	if plane == protocol.MasterPlane {
		master, err := s.wideValue(c)
		if err != nil {
			s.fail(err)
			return
		}
		defer master.Release()
		data = master.Data
	} else if held := *c.plane(plane); held != nil && len(held.Data) == bytes {
		data = held.Data
	}
	s.group.reply(to, request, nil, data)
}

func (s *shard) reset(meta []byte) error {
	reader := wire.Read(meta)
	class, steps := reader.Text(), uint64(reader.Int(math.MaxInt))
	for index := range s.chunks {
		s.inTurn(index, func(c *chunk) {
			c.dropState()
			swap(&c.master, nil)
			c.class, c.steps = class, steps
		})
	}
	return reader.Err()
}

func (s *shard) importChunk(frame *wire.Frame, plane protocol.Plane) error {
	index, isSlot := int(frame.Chunk), plane >= protocol.FirstSlotPlane && plane < protocol.PlaneCount
	rowWise := isSlot && len(frame.Payload)*s.width == s.bytes(index, s.dtype.Accumulator())
	if err := s.checkChunk(frame, plane.DType(s.dtype)); err != nil && !rowWise {
		return err
	}
	data, err := s.pool().Copy(frame.Payload)
	if err != nil {
		s.fail(err)
		return nil
	}
	u := s.newUpdate(index)
	u.gradient, u.visit = data, func(c *chunk) {
		// Another worker's push may have changed the class since the reset.
		if !isSlot || len(data.Data) == s.stateBytes(index, c.class) {
			swap(c.plane(plane), data.Retain())
			swap(&c.encoded, nil)
		}
	}
	u.submit()
	return nil
}
