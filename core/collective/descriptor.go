package collective

import (
	"encoding/binary"
	"fmt"
	"math"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/wire"
)

// descriptor is the part of a call that members must agree on. An offer carries it.
type descriptor struct {
	kind Kind
	op   reduce.Op
	root int
	spec tensor.Spec
	// sizes are in elements: none if the tensors are alike, else each slot's.
	sizes []int
	codec string
}

// descriptor appends the terms, which must be equal on all members. The sizes of an all-to-all are not, so it has a balance too.
func (c *Call) descriptor(fields wire.Fields, rank int) wire.Fields {
	spec := c.first()
	var sized []tensor.Tensor
	if c.Kind == AllToAll {
		spec.Shape = nil
	} else if c.uneven() {
		sized = c.slots()
	}
	fields = fields.Int(int(c.Kind)).Int(int(c.Op)).Int(c.Root).Spec(spec).Int(len(sized))
	for _, slot := range sized {
		fields = fields.Int(slot.Elements())
	}
	fields = fields.Text(c.Codec)
	if c.Kind == AllToAll {
		fields = binary.LittleEndian.AppendUint64(fields, c.balance(rank))
	}
	return fields
}

// balance adds a hash of each size that a member sends, and takes away one of each that it expects.
func (c *Call) balance(rank int) (sum uint64) {
	hash := func(from, to int, data []byte) uint64 {
		return mix(mix(uint64(from)<<32|uint64(to)) + uint64(len(data)))
	}
	for member := range c.Inputs {
		sum += hash(rank, member, c.Inputs[member].Data) - hash(member, rank, c.Outputs[member].Data)
	}
	return sum
}

// mix is the finalizer of SplitMix64. It is one to one, and sums of its values are as good as random.
func mix(value uint64) uint64 {
	value = (value ^ value>>30) * 0xbf58476d1ce4e5b9
	value = (value ^ value>>27) * 0x94d049bb133111eb
	return value ^ value>>31
}

func hasBalance(encoded []byte) bool { return len(encoded) > 0 && Kind(encoded[0]) == AllToAll }

func splitDescriptor(encoded []byte) (terms []byte, balance uint64) {
	if end := len(encoded) - 8; hasBalance(encoded) && end > 0 {
		return encoded[:end], binary.LittleEndian.Uint64(encoded[end:])
	}
	return encoded, 0
}

// Describe puts into words what members must agree on.
func (c *Call) Describe() string { return readDescriptor(c.descriptor(nil, 0)).String() }

func readDescriptor(encoded []byte) descriptor {
	reader := wire.Read(encoded)
	return descriptor{Kind(reader.Int(int(kindCount - 1))), reduce.Op(reader.Int(255)), reader.Int(math.MaxInt32), reader.Spec(), reader.Ints(tensor.MaxBytes), reader.Text()}
}

func (t descriptor) String() string {
	if t.codec == refusalCodec {
		return "join, which takes part in uncompressed all-reduces only"
	}
	kind := kinds[t.kind]
	text := kind.name
	if kind.reduces {
		text += fmt.Sprintf(" (%v)", t.op)
	}
	switch {
	case t.kind == AllToAll:
		text += fmt.Sprintf(" of %v", t.spec.DType)
	case len(t.sizes) > 0:
		text += fmt.Sprintf(" of %v and others, with %v elements", t.spec, t.sizes)
	case t.kind != barrier:
		text += fmt.Sprintf(" of %v", t.spec)
	}
	if t.codec != "" {
		text += " compressed by " + t.codec
	}
	if kind.rooted {
		text += fmt.Sprintf(" with root %d", t.root)
	}
	return text
}
