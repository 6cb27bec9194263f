package loop

import "time"

// batchSpan is how long the small calls of a burst gather. It is under the lease, so the background
// goroutine stays out of a burst, and sends its tail unless a wait does so first.
const batchSpan = 500 * time.Microsecond

// Batch, within Do, says that what has been queued may wait briefly for more.
// A write and a wake-up of the peer for each small call would cost several times what the call does.
func (l *Loop) Batch() { l.batching = true }

// Together, within Do, says that a link is to get all the frames queued for it before it is flushed, however many
// they are. The bound on a step's bytes still holds.
func (l *Loop) Together() { l.together = true }

// InBurst reports whether a call was batched just now, with no wait since.
func (l *Loop) InBurst() bool {
	return l.batchedAt.Equal(l.lastWaitEnd) && time.Since(l.batchedAt) < batchSpan
}

// holdBack reports whether Do should leave the frames queued. When a batch is due, it also takes the replies so far.
func (l *Loop) holdBack() bool {
	if !l.batching {
		return false
	}
	l.batching = false
	if l.callerDrives || l.waiters > 0 || l.poller == nil {
		return false
	}
	l.lastWaitEnd = time.Now()
	l.batchedAt = l.lastWaitEnd
	if l.sleepers > 0 {
		l.poller.interrupt()
		return true
	}
	if l.lastWaitEnd.Sub(l.lastBatch) > batchSpan {
		// Large transfers have no other driver during a burst, so they get up to half of its time.
		for l.guarded(l.step) && time.Since(l.batchedAt) < batchSpan {
		}
		l.lastBatch = time.Now()
		l.lastWaitEnd, l.batchedAt = l.lastBatch, l.lastBatch
	}
	return true
}
