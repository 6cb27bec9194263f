// Package fifo has the library's queues and free lists. None allocates in a steady state, and only Blocking is safe
// for concurrent use.
package fifo

// Queue is first in, first out. The zero value is empty and ready.
type Queue[T any] struct {
	items       []T // its length is zero or a power of two
	head, count int
}

// Len is the number of queued items.
func (q *Queue[T]) Len() int { return q.count }

// At points to the i-th oldest item, until the next Push or Pop.
func (q *Queue[T]) At(i int) *T { return &q.items[(q.head+i)&(len(q.items)-1)] }

// Push adds item as the newest.
func (q *Queue[T]) Push(item T) {
	if q.count == len(q.items) {
		grown := make([]T, max(2, 2*q.count))
		copied := copy(grown, q.items[q.head:])
		copy(grown[copied:], q.items[:q.head])
		q.items, q.head = grown, 0
	}
	*q.At(q.count) = item
	q.count++
}

// Pop removes the oldest item. The queue must not be empty.
func (q *Queue[T]) Pop() T {
	var zero T
	item := q.items[q.head]
	q.items[q.head] = zero
	q.head = (q.head + 1) & (len(q.items) - 1)
	q.count--
	return item
}
