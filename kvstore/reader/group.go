package reader

import (
	"context"
	"sync"

	"github.com/gradwire/gradwire/core/base/status"
)

// taskGroup runs goroutines whose first error, or panic, ends its context.
type taskGroup struct {
	ctx     context.Context
	fail    context.CancelCauseFunc
	running sync.WaitGroup
}

func newTaskGroup(parent context.Context) *taskGroup {
	g := new(taskGroup)
	g.ctx, g.fail = context.WithCancelCause(parent)
	return g
}

func (g *taskGroup) start(work func() error) {
	g.running.Add(1)
	end := func(err error) {
		if err != nil {
			g.fail(err)
		}
		g.running.Done()
	}
	status.Go(end, func() { end(work()) })
}

// wait gives the first failure, once every goroutine has ended.
func (g *taskGroup) wait() error {
	g.running.Wait()
	defer g.fail(nil)
	return context.Cause(g.ctx)
}

// queue has any number of producers and one consumer. A transfer's window bounds it.
type queue[T any] struct {
	mutex  sync.Mutex
	items  []T
	filled chan struct{}
}

func newQueue[T any]() *queue[T] { return &queue[T]{filled: make(chan struct{}, 1)} }

func (q *queue[T]) push(items ...T) {
	q.mutex.Lock()
	q.items = append(q.items, items...)
	q.mutex.Unlock()
	select {
	case q.filled <- struct{}{}:
	default:
	}
}

// drain moves its items to the end of into. If wait is set and there are none, it waits for some, or for the end of ctx.
func (q *queue[T]) drain(ctx context.Context, into []T, wait bool) []T {
	for {
		q.mutex.Lock()
		items := q.items
		q.items = nil
		q.mutex.Unlock()
		if len(items) > 0 || !wait {
			return append(into, items...)
		}
		select {
		case <-q.filled:
		case <-ctx.Done():
			return into
		}
	}
}
