package server

import (
	"time"

	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/trace"
	"github.com/gradwire/gradwire/core/wire"
)

// sums is an open round's data. A pushed chunk is added here at once, so waiting for other members holds no link's credit.
type sums struct {
	begun time.Time // when it was founded
	// slots has one share for each chunk, or one for each chunk and member.
	slots []share
	// rows has each member's push, in a round of rows. They are summed when it closes, in the members' order.
	rows         []rowPush
	contributors []*client // whose whole push has arrived

	// terms are those that founder's push named. Every other push must name the same, but for its nonce.
	terms
	nonceOf int // the first member that pushed, by rank
	founder contribution
	founded bool

	unapplied int // chunks that are sealed, and have yet to be applied
	closed    bool
	span      *trace.Span // from its first push until it closes
}

// foldsLater reports whether a round's shares go to the compute pool as they came.
func (s *shard) foldsLater(round *sums) bool { return round.codec != nil || s.reduction }

// slotsPerChunk keeps members apart if the order of addition must be fixed. With two it makes no difference.
func (s *shard) slotsPerChunk(round *sums) int {
	if members := len(s.clients); s.group.Deterministic && members > 2 || s.foldsLater(round) {
		return members
	}
	return 1
}

func (s *shard) add(round *sums, sender int, frame *wire.Frame) (err error) {
	width := s.slotsPerChunk(round)
	if round.slots == nil {
		round.slots = make([]share, s.part.Chunks*width)
	}
	slot := &round.slots[int(frame.Chunk)*width+sender%width]
	if slot.Buffer != nil {
		reduce.Accumulate(s.sentType(frame), slot.Data, frame.Payload)
		return nil
	}
	*slot, err = s.holdShare(frame)
	return err
}

// takeSum moves a sealed chunk's data from its round to its update.
func (s *shard) takeSum(u *update, round *sums) {
	width := s.slotsPerChunk(round)
	slots := round.slots[u.index*width:][:width]
	for _, slot := range slots {
		switch {
		case slot.Buffer == nil:
		case s.foldsLater(round):
			u.shares = append(u.shares, slot)
		case u.gradient == nil:
			u.gradient = slot.Buffer
		default:
			reduce.Accumulate(s.dtype.Accumulator(), u.gradient.Data, slot.Data)
			slot.Release()
		}
	}
	clear(slots)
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
