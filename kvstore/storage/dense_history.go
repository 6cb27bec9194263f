package storage

import (
	"slices"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// Watcher hears of the values that a dense part's rounds replace. It changes nothing in the part, and may stop watching at any time.
type Watcher interface {
	// Replacing lends a chunk's value, which no round writes again.
	Replacing(chunk int, by protocol.Round, value *buffer.Buffer)
	// Ended says that the values no longer follow from those that it has seen.
	Ended()
}

// history is local to one copy, and in no snapshot.
type history struct {
	// next follows every round that has replaced a chunk.
	next protocol.Round
	// watchers is replaced when one leaves, since that may be while they are being told.
	watchers []Watcher
}

// Watch returns a round such that none from there on has replaced a chunk of this copy.
func (d *Dense) Watch(w Watcher) protocol.Round {
	d.history.watchers = append(d.history.watchers, w)
	return d.history.next
}

// Unwatch undoes Watch.
func (d *Dense) Unwatch(w Watcher) {
	d.history.watchers = slices.DeleteFunc(slices.Clone(d.history.watchers), func(other Watcher) bool { return other == w })
}

// EndWatches drops every watcher.
func (d *Dense) EndWatches() {
	watchers := d.history.watchers
	d.history.watchers = nil
	for _, w := range watchers {
		w.Ended()
	}
}

// Precede comes before a round's update of a chunk.
func (d *Dense) Precede(index int, round protocol.Round) {
	d.history.next = protocol.Later(d.history.next, round.Next())
	for _, w := range d.history.watchers {
		w.Replacing(index, round, d.chunks[index].value)
	}
}

// Value is a chunk in the key's own type. It lasts until the part next changes.
func (d *Dense) Value(index int) []byte { return d.chunks[index].value.Data }
