package server

import (
	"github.com/gradwire/gradwire/core/buffer"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/tensor"
)

// sums is an open round's data. A pushed chunk is added here at once, so waiting for other members holds no link's credit.
type sums struct {
	// slots holds buffers of the accumulator's type: one for each chunk, or one for each chunk and member.
	slots        []*buffer.Buffer
	contributors []int // whose whole push has arrived
}

// slotsPerChunk keeps members apart if the order of addition must be fixed. With two it makes no difference.
func (s *shard) slotsPerChunk() int {
	if members := len(s.clients); s.group.Deterministic && members > 2 {
		return members
	}
	return 1
}

// add takes a contribution of the given type.
func (s *shard) add(round *sums, sender, chunk int, dtype tensor.DType, data []byte) (err error) {
	width := s.slotsPerChunk()
	if round.slots == nil {
		round.slots = make([]*buffer.Buffer, s.part.Chunks*width)
	}
	slot := &round.slots[chunk*width+sender%width]
	if *slot != nil {
		reduce.Accumulate(dtype, (*slot).Data, data)
		return nil
	}
	if *slot, err = s.pool().Get(s.bytes(chunk, s.dtype.Accumulator())); err == nil {
		reduce.Widen(dtype, (*slot).Data, data)
	}
	return err
}

// total takes a sealed chunk's sum out of its round.
func (s *shard) total(round *sums, chunk int) (total *buffer.Buffer) {
	width := s.slotsPerChunk()
	slots := round.slots[chunk*width:][:width]
	for _, slot := range slots {
		if total == nil {
			total = slot
		} else if slot != nil {
			reduce.Accumulate(s.dtype.Accumulator(), total.Data, slot.Data)
			slot.Release()
		}
	}
	clear(slots)
	return total
}

// narrow turns a buffer of the accumulator's type, which it takes over, into one of the key's.
func (s *shard) narrow(wide *buffer.Buffer, chunk int) (*buffer.Buffer, error) {
	if !s.dtype.IsHalf() {
		return wide, nil
	}
	defer wide.Release()
	value, err := s.pool().Get(s.bytes(chunk, s.dtype))
	if err == nil {
		reduce.Narrow(s.dtype, value.Data, wide.Data)
	}
	return value, err
}

func (s *sums) release() {
	for _, slot := range s.slots {
		slot.Release()
	}
	s.slots = nil
}
