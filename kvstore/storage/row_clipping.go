package storage

import (
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// Merge moves each id's gradients into its first, and leaves zeros for the others. So unlike Sum it may be repeated,
// and a later Sum gives what it would have.
func (s *RowSum) Merge(of protocol.Form, pushes []*RowPush) { s.take(of, pushes, s.absorb) }

// Squares merges the pushes, and sums the squares of their sum.
func (s *RowSum) Squares(of protocol.Form, pushes []*RowPush) (squares float64) {
	s.Merge(of, pushes)
	for number := range s.gradients {
		squares += optim.Squares(s.dtype.Accumulator(), s.gradient(number))
	}
	return squares
}

func (s *RowSum) absorb(batch *protocol.RowBatch) {
	rowBytes := s.rowBytes()
	for i, id := range batch.IDs {
		gradient := batch.Rows[i*rowBytes:][:rowBytes]
		if number, added := s.Add(id); added {
			s.gradients = append(s.gradients, &gradient[0])
		} else {
			reduce.Accumulate(s.dtype.Accumulator(), s.gradient(int(number)), gradient)
			clear(gradient)
		}
	}
}

// Scale multiplies the push's rows, which are of the given type.
func (p *RowPush) Scale(dtype tensor.DType, factor float64) {
	for _, batch := range p.batches {
		optim.Scale(dtype, batch.Rows, factor)
	}
}
