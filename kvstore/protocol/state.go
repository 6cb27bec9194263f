package protocol

import (
	"math"

	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/optim"
)

// Plane is one of the arrays that servers keep for a key. Each has the key's shape, but for row-wise state.
type Plane int

// The planes. The optimizer's slots follow FirstSlotPlane in order.
const (
	ValuePlane Plane = iota
	MasterPlane
	FirstSlotPlane
	PlaneCount = FirstSlotPlane + optim.MaxSlots
)

// ResidualPlane is what compressing a key's sums has left over. It is no part of a State, and has a Describe and a
// Reset of its own. Describe is answered with that Chunk's Feedback, and whether it has a residual.
// Reset has a Feedback and a count in Meta: it gives that to so many chunks from Chunk on, and drops their residuals.
const ResidualPlane = PlaneCount

// Valid reports whether a key of the given type can have the plane.
func (p Plane) Valid(key tensor.DType) bool {
	return p >= 0 && p < PlaneCount && (p != MasterPlane || key.IsHalf())
}

// DType is the plane's element type.
func (p Plane) DType(key tensor.DType) tensor.DType {
	if p == ValuePlane {
		return key
	}
	return key.Accumulator()
}

// State says what the servers keep for a key.
type State struct {
	// Class is that of the optimizer that made the slots, and Steps counts its updates.
	Class  string
	Steps  uint64
	Planes []Plane
}

// Append encodes the state.
func (s State) Append(fields wire.Fields) wire.Fields {
	fields = fields.Text(s.Class).Int(int(s.Steps)).Int(len(s.Planes))
	for _, plane := range s.Planes {
		fields = fields.Int(int(plane))
	}
	return fields
}

// ReadState decodes a state.
func ReadState(reader *wire.Reader) State {
	state := State{Class: reader.Text(), Steps: uint64(reader.Int(math.MaxInt))}
	for _, plane := range reader.Ints(int(PlaneCount) - 1) {
		state.Planes = append(state.Planes, Plane(plane))
	}
	return state
}

// Feedback says which codec made a chunk's residual, and at what learning rate.
type Feedback struct {
	Codec string
	Rate  float64
}

// Append encodes the feedback. A rate is never negative, so its bits fit an int.
func (f Feedback) Append(fields wire.Fields) wire.Fields {
	return fields.Text(f.Codec).Int(int(math.Float64bits(f.Rate) & math.MaxInt64))
}

// ReadFeedback decodes a feedback.
func ReadFeedback(reader *wire.Reader) Feedback {
	return Feedback{Codec: reader.Text(), Rate: math.Float64frombits(uint64(reader.Int(math.MaxInt)))}
}
