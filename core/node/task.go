package node

import (
	"sync"
	"time"

	"github.com/gradwire/gradwire/core/base/signals"
	"github.com/gradwire/gradwire/core/loop"
)

// Task is a Waitable that belongs to no customer, such as a dedicated role or a shutdown.
type Task struct {
	cancel func()
	done   chan struct{}

	mutex    sync.Mutex
	err      error
	watchers []func()
}

// NewTask makes a pending task. cancel must lead to Complete.
func NewTask(cancel func()) *Task { return &Task{cancel: cancel, done: make(chan struct{})} }

// Complete ends the task, unless it has ended.
func (t *Task) Complete(err error) {
	t.mutex.Lock()
	if t.Wait(0) {
		t.mutex.Unlock()
		return
	}
	t.err = err
	close(t.done)
	watchers := t.watchers
	t.mutex.Unlock()
	for _, completed := range watchers {
		completed()
	}
}

// Wait implements Waitable.
func (t *Task) Wait(timeout time.Duration) bool { return signals.Await(t.done, timeout) }

// Result implements Waitable.
func (t *Task) Result() error { return t.err }

// Cancel implements Waitable.
func (t *Task) Cancel() {
	t.cancel()
	t.Wait(loop.Forever)
}

// Watch implements Waitable.
func (t *Task) Watch(completed func()) {
	t.mutex.Lock()
	pending := !t.Wait(0)
	if pending {
		t.watchers = append(t.watchers, completed)
	}
	t.mutex.Unlock()
	if !pending {
		completed()
	}
}
