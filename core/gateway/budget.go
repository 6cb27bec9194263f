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

// stalledAfter is how long a session may hold memory that another waits for.
const stalledAfter = LongestWait / 2

var buffers = sync.Pool{New: func() any { return new([]byte) }}

// budget lends memory for replies. When it runs out, the readers that have stopped reading lose their connections.
type budget struct {
	mutex sync.Mutex
	used  int
	loans list.List     // oldest first
	freed chan struct{} // nil unless somebody waits
}

type loan struct {
	since time.Time
	evict func()
}

// Buffer gives memory for the current reply, with any contents. It may wait, so no loop's lock may be held.
func (s *Session) Buffer(bytes int) ([]byte, error) {
	if bytes < 0 || bytes > MaxReplyBytes {
		return nil, wire.Malformed("a reader asked for more than the limit of %d bytes", MaxReplyBytes)
	}
	b := &s.gateway.memory
	for began := time.Now(); ; {
		taken, freed := b.take(bytes, s.cancel)
		if taken != nil {
			memory := buffers.Get().(*[]byte)
			if cap(*memory) > 2*bytes {
				*memory = nil // or small replies would hold far more than they count
			}
			*memory = slices.Grow((*memory)[:0], bytes)[:bytes]
			s.AfterReply(func() {
				buffers.Put(memory)
				b.give(taken, bytes)
			})
			return *memory, nil
		}
		if time.Since(began) > LongestWait {
			return nil, &NotHere{"it is busy with other readers"}
		}
		select {
		case <-freed:
		case <-time.After(stalledAfter / 4):
		case <-s.Context.Done():
			return nil, s.Context.Err()
		}
	}
}

// take gives a loan, or else a channel that closes when one ends.
func (b *budget) take(bytes int, evict func()) (*list.Element, <-chan struct{}) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	if b.used+bytes <= BudgetBytes {
		b.used += bytes
		return b.loans.PushBack(loan{time.Now(), evict}), nil
	}
	if oldest := b.loans.Front().Value.(loan); time.Since(oldest.since) > stalledAfter {
		oldest.evict()
	}
	if b.freed == nil {
		b.freed = make(chan struct{})
	}
	return nil, b.freed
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
