package fifo

import (
	"sync"
	"time"

	"github.com/gradwire/gradwire/core/base/signals"
)

// Blocking is a Queue that is safe for concurrent use, and whose Push never blocks.
type Blocking[T any] struct {
	mutex    sync.Mutex
	items    Queue[T]
	nonEmpty chan struct{} // holds a token while items may be waiting
	closed   chan struct{}
	// Close ends every Pop that finds nothing. It may be called more than once.
	Close func()
}

// NewBlocking makes an empty queue.
func NewBlocking[T any]() *Blocking[T] {
	b := &Blocking[T]{nonEmpty: make(chan struct{}, 1), closed: make(chan struct{})}
	b.Close = sync.OnceFunc(func() { close(b.closed) })
	return b
}

// Push adds an item.
func (b *Blocking[T]) Push(item T) {
	b.mutex.Lock()
	b.items.Push(item)
	b.mutex.Unlock()
	b.signal()
}

func (b *Blocking[T]) signal() {
	select {
	case b.nonEmpty <- struct{}{}:
	default:
	}
}

// Pop waits for an item for up to timeout, which has no limit if it is negative.
func (b *Blocking[T]) Pop(timeout time.Duration) (item T, found bool) {
	signals.Wait(timeout, func(limit time.Duration) bool {
		item, found = b.popWithin(limit)
		return found || b.Closed()
	})
	return item, found
}

func (b *Blocking[T]) popWithin(timeout time.Duration) (item T, found bool) {
	var expired <-chan time.Time
	for {
		b.mutex.Lock()
		found = b.items.Len() > 0
		if found {
			item = b.items.Pop()
		}
		if b.items.Len() > 0 {
			b.signal() // for the next waiter
		}
		b.mutex.Unlock()
		if found || timeout == 0 {
			return item, found
		}
		if expired == nil {
			expired = time.After(timeout)
		}
		select {
		case <-b.nonEmpty:
		case <-b.closed:
			return item, false
		case <-expired:
			return item, false
		}
	}
}

// Closed reports whether Close has been called.
func (b *Blocking[T]) Closed() bool {
	select {
	case <-b.closed:
		return true
	default:
		return false
	}
}
