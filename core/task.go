package core

import (
	"sync"
	"time"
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

// Complete must be called once.
func (t *Task) Complete(err error) {
	t.mutex.Lock()
	t.err = err
	close(t.done)
	watchers := t.watchers
	t.mutex.Unlock()
	for _, completed := range watchers {
		completed()
	}
}

// Wait implements Waitable.
func (t *Task) Wait(timeout time.Duration) bool {
	if timeout < 0 {
		<-t.done
	} else if timeout > 0 {
		select {
		case <-t.done:
		case <-time.After(timeout):
		}
	}
	select {
	case <-t.done:
		return true
	default:
		return false
	}
}

// Result implements Waitable.
func (t *Task) Result() error { return t.err }

// Cancel implements Waitable.
func (t *Task) Cancel() {
	t.cancel()
	<-t.done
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
