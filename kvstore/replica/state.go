package replica

import (
	"slices"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/scheduler"
)

// Place is one loop of one node.
type Place = scheduler.Copy

// role is what a map makes of one place. The zero value means that it has no copy.
type role struct {
	inSync, learns bool
	since          uint32 // a learner's
}

func roleOf(place Place, c *scheduler.Partition) role {
	if c.Primary == place || slices.Contains(c.Backups, place) {
		return role{inSync: true}
	}
	for _, learner := range c.Learners {
		if learner.Copy == place {
			return role{learns: true, since: learner.Since}
		}
	}
	return role{}
}

// continues reports whether a copy that had the earlier role is still the same copy.
func (r role) continues(earlier role) bool { return r.inSync || r == earlier }

// Record is one change to one object of a partition.
type Record struct {
	Object uint64
	// Meta may have any length, and Payload any number of buffers. They arrive with the same boundaries.
	Meta    []byte
	Payload []*buffer.Buffer
}

// State is the owner of a Log, and holds the objects of its partitions.
type State interface {
	// Apply makes a committed change. It must be a pure function of the record and of that object, which it may create or
	// drop. The record is lent for the call, and nobody else holds its buffers, so they may be written and retained.
	// tag is what Propose was given, if that was here and in this epoch, and is otherwise nil. Apply may call Propose.
	Apply(partition int, record Record, tag any) error
	// Ready is called on a primary once in each epoch, when no record of an earlier epoch is left to apply.
	Ready(partition int)

	// Objects lists those that exist, in the order in which to copy them.
	Objects(partition int) []uint64
	// Snapshot fixes an object's present state, as a head and a body that may be nil. The log takes the caller's references
	// to the head's buffers. It is called while a link asks for a frame, so it must send nothing.
	Snapshot(partition int, object uint64) (head Record, body Snapshot, found bool, err error)
	// Restore makes an object from a head, which is lent as in Apply. It returns nil if the snapshot had no body.
	Restore(partition int, head Record) (Restorer, error)
	// Discard frees every object of a partition, also one that is half restored.
	Discard(partition int)

	// Filled reports that a learner has every committed record, and that commits now wait for it.
	Filled(partition int, learner scheduler.Learner)
	// Fail reports that the log has stopped, since memory ran out or another of these methods failed.
	Fail(err error)
}

// Snapshot is an object's state at one moment, which is read in pieces while the object changes or is dropped.
type Snapshot interface {
	// Next returns a nil meta at the end. meta lasts until the next call. data may be nil, and is the caller's to release.
	Next() (meta []byte, data *buffer.Buffer, err error)
	// Copied is the memory that it holds because the object has changed. Next frees that first.
	Copied() int
	// Progress runs from 0 to 1.
	Progress() float64
	Close()
}

// Restorer takes a Snapshot's pieces, in their order.
type Restorer interface {
	Add(meta, data []byte) error
	Finish() error
}

// Network carries frames between places, in order and exactly once while both live.
type Network interface {
	// Wake has Log.Next called for a place whenever its link has room, until that returns false.
	Wake(to Place)
	// WindowBytes is how much the link to a place takes before it has no room.
	WindowBytes(to Place) int
	// Defer runs work soon, and never within another call of the Log.
	Defer(work func())
}
