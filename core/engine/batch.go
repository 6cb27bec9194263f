package engine

import "time"

// batchSpan is how long the small calls of a burst gather. It is under the lease, so the background
// goroutine stays out of a burst, and sends its tail unless a wait does so first.
const batchSpan = 500 * time.Microsecond

// Batch, within Do, says that what has been queued may wait briefly for more.
// A write and a wake-up of the peer for each small call would cost several times what the call does.
func (e *Engine) Batch() { e.batching = true }

// InBurst reports whether a call was batched just now, with no wait since.
func (e *Engine) InBurst() bool {
	return e.batchedAt.Equal(e.lastWaitEnd) && time.Since(e.batchedAt) < batchSpan
}

// holdBack reports whether Do should leave the frames queued. When a batch is due, it also takes the replies so far.
func (e *Engine) holdBack() bool {
	if !e.batching {
		return false
	}
	if e.batching = false; e.callerDrives || e.passengers > 0 {
		return false
	}
	e.lastWaitEnd = time.Now()
	e.batchedAt = e.lastWaitEnd
	if e.sleepers > 0 {
		e.poller.interrupt()
		return true
	}
	if e.lastWaitEnd.Sub(e.lastBatch) > batchSpan {
		// Large transfers have no other driver during a burst, so they get up to half of its time.
		for e.guarded(e.step) && time.Since(e.batchedAt) < batchSpan {
		}
		e.lastBatch = time.Now()
		e.lastWaitEnd, e.batchedAt = e.lastBatch, e.lastBatch
	}
	return true
}
