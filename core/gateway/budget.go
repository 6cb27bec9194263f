package gateway

import (
	"container/list"
	"slices"
	"sync"
	"time"

	"github.com/gradwire/gradwire/core/wire"
)

// BudgetBytes bounds the memory of all the replies that a gateway is making or sending.
const BudgetBytes = 64 << 20

// uncountedBytes is the most that a reply's fields take outside the budget.
const uncountedBytes = 16 << 10

// While another session waits for memory, one that holds some ends if its reader has taken nothing for stalledAfter, or
// not all within slowAfter. Readers that only share a slow link must outlast both, or each would end another's reply for ever.
const (
	stalledAfter = LongestWait / 2
	slowAfter    = 20 * time.Second
)

var buffers = sync.Pool{New: func() any { return new([]byte) }}

// budget lends memory for replies. When it runs out, the readers that have stopped reading lose their connections.
type budget struct {
	mutex sync.Mutex
	used  int
	loans list.List     // oldest first
	freed chan struct{} // nil unless somebody waits
	swept time.Time
}

type loan struct {
	since time.Time
	to    *Session
}

// Buffer gives memory for the current reply, with any contents. It may wait, so no loop's lock may be held.
func (s *Session) Buffer(bytes int) ([]byte, error) {
	if bytes < 0 || bytes > MaxReplyBytes {
		return nil, wire.Malformed("a reader asked for more than the limit of %d bytes", MaxReplyBytes)
	}
	if err := s.reserve(bytes); err != nil {
		return nil, err
	}
	memory := buffers.Get().(*[]byte)
	if cap(*memory) > 2*bytes {
		*memory = nil // or small replies would hold far more than they count
	}
	*memory = slices.Grow((*memory)[:0], bytes)[:bytes]
	s.AfterReply(func() { buffers.Put(memory) })
	return *memory, nil
}

// reserve counts bytes against the budget until the current reply has gone.
func (s *Session) reserve(bytes int) error {
	b := &s.gateway.memory
	for began := time.Now(); ; {
		taken, freed := b.take(bytes, s)
		if taken != nil {
			s.AfterReply(func() { b.give(taken, bytes) })
			return nil
		}
		if time.Since(began) > LongestWait {
			return &NotHere{"it is busy with other readers"}
		}
		select {
		case <-freed:
		case <-time.After(stalledAfter / 4):
		case <-s.Context.Done():
			return s.Context.Err()
		}
	}
}

// take gives a loan, or else a channel that closes when one ends.
func (b *budget) take(bytes int, to *Session) (*list.Element, <-chan struct{}) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	if b.used+bytes <= BudgetBytes {
		b.used += bytes
		return b.loans.PushBack(loan{time.Now(), to}), nil
	}
	if time.Since(b.swept) > stalledAfter/8 {
		b.swept = time.Now()
		b.evict()
	}
	if b.freed == nil {
		b.freed = make(chan struct{})
	}
	return nil, b.freed
}

func (b *budget) evict() {
	for each := b.loans.Front(); each != nil; each = each.Next() {
		held := each.Value.(loan)
		age := time.Since(held.since)
		if age <= stalledAfter {
			return
		}
		if age > slowAfter || held.to.stream.isStalled(stalledAfter) {
			held.to.cancel()
		}
	}
}

func (b *budget) give(taken *list.Element, bytes int) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	b.used -= bytes
	b.loans.Remove(taken)
	if b.freed != nil {
		close(b.freed)
		b.freed = nil
	}
}
