// Package replica keeps the copies of a group's partitions alike, with one replicated log for each partition.
// A Log is a pure state machine over opaque records: it has no clock, lock or goroutine, and its links ask it for frames.
//
// The primary sends each record to every backup, and commits it once all of them have it. Each copy then applies it.
// The scheduler, and not a quorum, decides which copies count. A learner is filled from snapshots meanwhile (fill.go).
//
// Invariants:
//   - Every copy that is in sync has every committed record. So any backup can be promoted, and its log wins: a longer
//     tail elsewhere was never committed, and is cut.
//   - The logs of those copies are prefixes of one log, because a new primary proposes nothing until every tail is cut.
//   - A copy takes frames only in its session with the primary of the latest map that it knows. So an old primary is
//     fenced, since it cannot commit without the backup that replaced it.
//   - No frame waits for a later map. Both ends greet on hearing a map, so the later greeting finds a receiver that has too.
//
// A log holds only uncommitted records, which its proposer must bound. fill.go states what a fill adds.
package replica

import (
	"fmt"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

// Log holds every copy that one loop has of one group's partitions.
type Log struct {
	self    Place
	network Network
	state   State
	entries entries
	outbox  outbox
	limits  Limits

	version, epoch uint32     // of the latest map
	replicas       []*replica // by partition, or nil where there is no copy here
	// fill is the one that runs. Others wait for their turn, which bounds the memory of all.
	fill *fill

	due       fifo.Queue[*replica] // that may have something to apply or report
	scheduled bool
	runLater  func() // run, bound once so that deferring it allocates nothing
	stopped   bool
}

// New makes a log that has no copies until its first map.
func New(group uint64, self Place, pool *buffer.Pool, network Network, state State) *Log {
	l := &Log{
		self: self, network: network, state: state, limits: DefaultLimits,
		entries: entries{pool: pool}, outbox: outbox{group: group, network: network, queues: map[Place]*sessionQueue{}},
	}
	l.runLater = l.run
	return l
}

// Remap takes a map. The first may be any, and from then on it must be given each, in order. It may call State.Discard.
func (l *Log) Remap(m *scheduler.Map) {
	if l.stopped || l.replicas != nil && m.Version <= l.version {
		return
	}
	first, newEpoch := l.replicas == nil, m.Epoch != l.epoch
	if first {
		l.replicas = make([]*replica, len(m.Partitions))
	}
	l.version = m.Version
	l.epoch = m.Epoch
	for partition := range m.Partitions {
		if err := l.remapPartition(partition, &m.Partitions[partition], first, newEpoch); err != nil {
			l.fail(err)
			return
		}
	}
	l.schedule()
}

func (l *Log) remapPartition(partition int, copies *scheduler.Partition, first, newEpoch bool) error {
	role, r := roleOf(l.self, copies), l.replicas[partition]
	if r != nil && !r.survives(role, copies.Primary) {
		r.free()
		r = nil
		l.replicas[partition] = nil
		l.state.Discard(partition)
	}
	if !role.inSync && !role.learns {
		return nil
	}
	if r == nil {
		// A copy of the first map is whole, though empty: nothing can have committed without it.
		r = &replica{log: l, partition: partition, whole: first && role.inSync}
		l.replicas[partition] = r
	}
	if role.inSync && !r.whole {
		return errNotFilled(partition, l.self)
	}
	return r.remap(role, copies, newEpoch)
}

func errNotFilled(partition int, place Place) error {
	return status.Errorf(status.Internal, "the map counts on node %d's copy of partition %d, which was never filled", place.Node, partition)
}

func (l *Log) replicaOf(partition int) *replica {
	if partition < len(l.replicas) {
		return l.replicas[partition]
	}
	return nil
}

// IsReady reports whether this is a partition's primary, and State.Ready has been called for it in this epoch.
func (l *Log) IsReady(partition int) bool {
	r := l.replicaOf(partition)
	return !l.stopped && r != nil && r.primary != nil && r.primary.ready
}

// Propose appends a record to a partition that IsReady. It copies Meta, and takes the caller's references to the buffers,
// which must not be written. It never calls the State.
func (l *Log) Propose(partition int, record Record, tag any) {
	e := l.entries.adopt(record)
	if !l.IsReady(partition) {
		l.entries.free(e)
		l.fail(status.Errorf(status.Internal, "a record was proposed for partition %d, whose primary is not ready here", partition))
		return
	}
	e.tag = tag
	l.replicas[partition].primary.propose(e)
}

// Uncommitted counts the records of a partition that this copy has and has not applied.
func (l *Log) Uncommitted(partition int) int {
	if r := l.replicaOf(partition); r != nil {
		return r.tail.Len()
	}
	return 0
}

// Bytes is the memory of the uncommitted records and of the fill.
func (l *Log) Bytes() (bytes int) {
	for _, r := range l.replicas {
		for i := 0; r != nil && i < r.tail.Len(); i++ {
			bytes += (*r.tail.At(i)).bytes()
		}
	}
	if l.fill != nil {
		bytes += l.fill.bytes()
	}
	return bytes
}

// Receive takes a frame of wire.ServiceReplica. An error means that its sender broke the protocol.
func (l *Log) Receive(from Place, frame *wire.Frame) error {
	r := l.replicaOf(int(frame.Partition))
	switch {
	case l.stopped || r == nil:
		return nil
	case r.primary != nil:
		return r.primary.receive(from, frame)
	}
	return r.follower.receive(from, frame)
}

// Next is loop.Source's, for the link to one place.
func (l *Log) Next(to Place, frame *wire.Frame) (lender transport.Lender, ready bool) {
	if l.stopped {
		return nil, false
	}
	memory, ready := l.outbox.next(to, frame)
	if memory == nil {
		return nil, ready
	}
	return memory, ready
}

// mark has a replica advanced soon.
func (l *Log) mark(r *replica) {
	if !r.due {
		r.due = true
		l.due.Push(r)
	}
	l.schedule()
}

func (l *Log) schedule() {
	if !l.scheduled {
		l.scheduled = true
		l.network.Defer(l.runLater)
	}
}

// run is the only place where a primary calls the State with news, so that the State is never entered twice.
func (l *Log) run() {
	for l.due.Len() > 0 && !l.stopped {
		r := l.due.Pop()
		r.due = false
		r.advance()
	}
	l.scheduled = false
	for i := 0; i < len(l.replicas) && l.fill == nil && !l.stopped; i++ {
		if r := l.replicas[i]; r != nil && r.primary != nil {
			r.primary.startFill()
		}
	}
}

// check stops the log at an error of a partition, and reports whether it may go on.
func (l *Log) check(partition int, err error) bool {
	if err != nil {
		l.fail(fmt.Errorf("its copy of partition %d failed: %w", partition, err))
	}
	return !l.stopped
}

func (l *Log) fail(cause error) {
	if !l.stopped {
		l.stopped = true
		l.network.Defer(func() { l.state.Fail(cause) })
	}
}

// Close releases all that the log holds, and leaves the objects to their owner.
func (l *Log) Close() {
	l.stopped = true
	for _, r := range l.replicas {
		if r != nil {
			r.free()
		}
	}
	clear(l.replicas)
}
