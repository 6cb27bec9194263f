package shm

import (
	"time"

	"github.com/gradwire/gradwire/core/buffer"
)

const (
	// Smaller payloads are bound by latency, and too quick to time.
	timedBytes = 16 << 10
	// Out of every trialPeriod copies, trialCopies go the way that is not in use.
	trialPeriod, trialCopies = 64, 2
	// Streaming also makes the reader fetch from memory, which the writer's clock does not show.
	streamingMargin = 1.5
)

// copier fills a ring in whichever of two ways is faster now. Between cores that share a cache, ordinary stores
// win. Between dies or sockets each line must first be taken from the reader's cache, and it is up to twice as fast
// to go through memory. Threads and virtual CPUs move, so it keeps measuring both.
type copier struct {
	copies           int
	cached, streamed cost
}

// cost is a running mean, in nanoseconds a byte.
type cost float64

// note caps a sample, since a copy that was preempted says nothing.
func (c *cost) note(elapsed time.Duration, bytes int) {
	sample := cost(elapsed) / cost(bytes)
	if *c == 0 {
		*c = sample
	}
	*c += (min(sample, 2**c) - *c) / 8
}

var epoch = time.Now()

func (c *copier) copy(to, from []byte) {
	if len(from) < timedBytes {
		copy(to, from)
		return
	}
	c.copies++
	trial, started := c.copies%trialPeriod >= trialPeriod-trialCopies, time.Since(epoch)
	if streams := c.streamed > 0 && c.cached > streamingMargin*c.streamed; streams != trial {
		buffer.Stream(to, from)
		c.streamed.note(time.Since(epoch)-started, len(from))
	} else {
		buffer.Copy(to, from)
		c.cached.note(time.Since(epoch)-started, len(from))
	}
}
