package main

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gradwire/gradwire/core/base/status"
)

// lastHandle is shared by every table, so that a handle of one kind is never valid as another.
var lastHandle atomic.Uint64

// handleTable maps handles, which are never reused, to Go values.
type handleTable[T any] struct {
	kind    string
	mutex   sync.Mutex
	entries map[uint64]T
}

func newTable[T any](kind string) *handleTable[T] {
	return &handleTable[T]{kind: kind, entries: map[uint64]T{}}
}

func (t *handleTable[T]) add(value T) uint64 {
	handle := lastHandle.Add(1)
	t.mutex.Lock()
	t.entries[handle] = value
	t.mutex.Unlock()
	return handle
}

func (t *handleTable[T]) get(handle uint64) (T, error) { return t.find(handle, false) }

func (t *handleTable[T]) remove(handle uint64) (T, error) { return t.find(handle, true) }

func (t *handleTable[T]) all() []T {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	return slices.Collect(maps.Values(t.entries))
}

func (t *handleTable[T]) find(handle uint64, remove bool) (T, error) {
	t.mutex.Lock()
	value, found := t.entries[handle]
	if remove {
		delete(t.entries, handle)
	}
	t.mutex.Unlock()
	if !found {
		return value, status.Errorf(status.Argument, "%d is not the handle of a %s, or that has been closed or released", handle, t.kind)
	}
	return value, nil
}
