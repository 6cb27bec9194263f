package storage

import (
	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/compress/feedback"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// chunk is the unit of dense storage, and of atomic update.
type chunk struct {
	value *buffer.Buffer
	// master is the float32 value of a 16-bit key, once an update has built on it.
	master *buffer.Buffer

	// encoded is the value as codec wrote it, if that is where the value came from.
	encoded  *buffer.Buffer
	codec    *compress.Settings
	feedback feedback.State

	class string // of the optimizer that made state
	state [optim.MaxSlots]*buffer.Buffer
	steps uint64
}

func swap(held **buffer.Buffer, next *buffer.Buffer) {
	(*held).Release()
	*held = next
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

// A chunk's buffers are its planes, and then these.
const (
	encodedBuffer = int(protocol.StatePlanes)
	chunkBuffers  = encodedBuffer + 1 + feedback.Planes
)

func (c *chunk) buffers() (all [chunkBuffers]**buffer.Buffer) {
	for plane := range protocol.StatePlanes {
		all[plane] = c.plane(plane)
	}
	all[encodedBuffer] = &c.encoded
	carried := c.feedback.Buffers()
	copy(all[encodedBuffer+1:], carried[:])
	return all
}

// adopt drops the optimizer's state, unless the same class made it.
func (c *chunk) adopt(class string) {
	if class != "" && class == c.class {
		return
	}
	for slot := range c.state {
		swap(&c.state[slot], nil)
	}
	c.class = class
	c.steps = 0
}

func (c *chunk) free() {
	c.adopt("")
	c.feedback.Drop()
	swap(&c.encoded, nil)
	swap(&c.master, nil)
	swap(&c.value, nil)
}
