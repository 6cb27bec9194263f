package replica

import (
	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/scheduler"
)

// replica is one copy of one partition. Records are numbered from 1.
type replica struct {
	log       *Log
	partition int
	role      role
	// whole is set unless a fill has yet to finish here.
	whole bool

	applied uint64
	tail    fifo.Queue[*entry] // the records after applied

	// One of these is set, until the copy is freed.
	primary  *primary
	follower *follower

	due bool // it is in Log.due
}

func (r *replica) last() uint64 { return r.applied + uint64(r.tail.Len()) }

func (r *replica) at(index uint64) *entry { return *r.tail.At(int(index - r.applied - 1)) }

// survives reports whether the copy is still of use in a new map. A learner's is not once its primary changes, even
// if it is filled, since the new primary does not wait for it.
func (r *replica) survives(next role, primary Place) bool {
	return next.continues(r.role) && (next.inSync || r.follower.session.to == primary)
}

func (r *replica) remap(next role, copies *scheduler.Partition, newEpoch bool) error {
	r.role = next
	for i := 0; newEpoch && i < r.tail.Len(); i++ {
		(*r.tail.At(i)).tag = nil
	}
	r.log.mark(r)
	if copies.Primary == r.log.self {
		if r.primary == nil {
			r.resign()
			r.primary = &primary{replica: r}
		}
		return r.primary.remap(copies, newEpoch)
	}
	if r.follower == nil || r.follower.session.to != copies.Primary {
		r.resign()
		r.follower = newFollower(r, copies.Primary)
	}
	r.follower.greet()
	return nil
}

func (r *replica) advance() {
	switch {
	case r.primary != nil:
		r.primary.advance()
	case r.follower != nil:
		r.follower.advance()
	}
}

// applyNext applies the oldest record of the tail, and reports whether the log may go on.
func (r *replica) applyNext() bool {
	e, l := r.tail.Pop(), r.log
	defer l.entries.free(e)
	r.applied++
	err := l.entries.unshare(e)
	if err == nil {
		err = l.state.Apply(r.partition, e.Record, e.tag)
	}
	return l.check(r.partition, err)
}

// cut drops the records after last.
func (r *replica) cut(last uint64) {
	kept := int(last - r.applied)
	for i := range r.tail.Len() {
		if e := r.tail.Pop(); i < kept {
			r.tail.Push(e)
		} else {
			r.log.entries.free(e)
		}
	}
}

// resign ends the copy's sessions.
func (r *replica) resign() {
	if r.primary != nil {
		r.primary.close()
	}
	if r.follower != nil {
		r.follower.close()
	}
	r.primary, r.follower = nil, nil
}

func (r *replica) free() {
	r.resign()
	r.log.entries.freeAll(&r.tail)
}
