package server

import (
	"github.com/gradwire/gradwire/core/buffer"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/kvstore/optim"
)

// sums is an open round's data. A pushed chunk is added here at once, so waiting for other members holds no link's credit.
type sums struct {
	// slots holds buffers of the accumulator's type: one for each chunk, or one for each chunk and member.
	slots []*buffer.Buffer
	// rows has each member's push, in a round of rows. They are summed when it closes, in the members' order.
	rows         []rowPush
	contributors []int // whose whole push has arrived

	// settings are those that founder's push named. Every other push must name the same.
	settings *optim.Settings
	founder  contribution
	founded  bool

	unapplied int // chunks that are sealed, and have yet to be applied
	closed    bool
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

func (s *sums) release() {
	for _, slot := range s.slots {
		slot.Release()
	}
	for i := range s.rows {
		s.rows[i].release()
	}
	s.slots, s.rows = nil, nil
}

// meanDivisor counts a member that skipped the round as one that pushed zeros.
func (s *shard) meanDivisor(*sums) int { return len(s.clients) }
