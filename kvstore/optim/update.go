package optim

import "github.com/gradwire/gradwire/core/base/tensor"

// MaxSlots is the most tensors of state that an optimizer keeps for one tensor of weights.
const MaxSlots = 3

// Update is one step on one chunk. Its buffers do not overlap, and are equally long but for row-wise state.
type Update struct {
	// DType is Float32 or Float64, and is the type of every buffer.
	DType tensor.DType
	// Weights is only read, so pulls may go on reading it. The new weights are written over Gradient.
	Weights, Gradient []byte
	// State is updated in place. Slots that the settings do not use are ignored.
	State [MaxSlots][]byte
	// Width is the elements in a row. Only a row-wise class needs it: its weights are whole rows, and each of its
	// slots has one element a row.
	Width int
	// Fresh has bit i set if slot i holds garbage, to be initialized.
	Fresh uint8
	// Step counts from 1 and includes this update.
	Step uint64
	// Contributors is how many gradients were summed. It matters only with the setting average.
	Contributors int
}

// Apply computes an update and allocates nothing. An update that breaks its type's rules is a bug in the caller:
// Apply panics before it writes anything.
func (s *Settings) Apply(u *Update) { s.apply(best, u) }

func (s *Settings) apply(kernels *kernelSet, u *Update) {
	s.requireValid(u)
	used := *u
	for slot := range MaxSlots {
		switch bit := uint8(1) << slot; {
		case s.Slots()&bit == 0:
			used.State[slot] = nil
		case u.Fresh&bit != 0:
			clear(u.State[slot])
		}
	}
	s.rule.apply(kernels, used, s.scaleOf(u.Contributors))
	if s.frozen {
		// The state has advanced, as in torch. Multiplying by 0 would not keep a weight from an infinite gradient.
		copy(u.Gradient, u.Weights)
	}
}

func (s *Settings) scaleOf(contributors int) float64 {
	if s.average {
		return s.scale / float64(contributors)
	}
	return s.scale
}

// requireValid stands in for the bounds checks that assembly lacks.
func (s *Settings) requireValid(u *Update) {
	switch {
	case u.DType != tensor.Float32 && u.DType != tensor.Float64:
		panic("optim: an update must be float32 or float64")
	case u.Step == 0:
		panic("optim: steps count from 1")
	case s.average && u.Contributors < 1:
		panic("optim: an average needs a contributor")
	case len(u.Gradient) != len(u.Weights) || len(u.Weights)%u.DType.Size() != 0:
		panic("optim: the weights and the gradient must hold the same number of whole elements")
	case s.class.rowWise && (u.Width < 1 || len(u.Weights)%(u.Width*u.DType.Size()) != 0):
		panic("optim: a row-wise update must hold whole rows")
	}
	stateBytes := len(u.Weights)
	if s.class.rowWise {
		stateBytes /= u.Width
	}
	for slot, state := range u.State {
		if s.Slots()&(1<<slot) != 0 && len(state) != stateBytes {
			panic("optim: the length of the state does not fit the weights")
		}
	}
}
