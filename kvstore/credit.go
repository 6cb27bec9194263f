package kvstore

import (
	"cmp"

	"github.com/gradwire/gradwire/core/fifo"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// An asynchronous push waits at the server until it is applied. These bound what can wait there.
const (
	// keyWindowChunks leaves most of a window to other keys while one is slow.
	keyWindowChunks = 8
	// A server's share is split among the members, but each gets minWindowBytes.
	serverShareBytes = 64 << 20
	minWindowBytes   = 4 << 20
	// keyWindowPushes bounds the pushes of rows, which are applied whole and so cannot be held to a window of bytes.
	keyWindowPushes = 2
)

// credit slows a worker that runs ahead of a server.
type credit struct {
	// A synchronous store counts its pushes, and those whose rounds have closed.
	// An asynchronous one counts its chunks, and those that have been applied.
	pushes, closed uint64
	// stranded, if set, says why closed will never exceed ceiling.
	stranded  error
	ceiling   uint64
	unapplied fifo.Queue[unapplied]
	throttled bool
}

// unapplied is an asynchronous push, which is done when closed reaches end.
type unapplied struct {
	*access
	end    uint64
	byRows bool
}

// window is what an asynchronous store has waiting at one server.
type window struct {
	bytes     int
	throttled []*channel
}

// takeCredit reports whether the next chunk of a push may go.
func (c *channel) takeCredit(a *access) bool {
	s := c.key.store
	switch {
	case c.key.async() && a.rows != nil:
		return c.sent > 0 || c.takeRowWindow(a)
	case c.key.async():
		return c.takeWindow(a)
	case c.sent > 0:
		return true
	case c.pushes-c.closed >= protocol.MaxOpenRounds && !s.flushing:
		if c.stranded != nil && c.pushes-c.ceiling >= protocol.MaxOpenRounds {
			s.Stranded(a.call, c.stranded)
		}
		return false
	}
	c.pushes++
	return true
}

func (c *channel) chunkBytes() int {
	return c.key.grid.Length(c.part.First) * c.key.spec.DType.Accumulator().Size()
}

func (c *channel) takeWindow(a *access) bool {
	s := c.key.store
	shared := &s.windows[c.part.Server]
	if c.pushes-c.closed >= keyWindowChunks || c.sent == 0 && !s.flushing && c.awaitsEarlierPull() {
		return false
	}
	if shared.bytes >= max(minWindowBytes, serverShareBytes/len(s.Members)) {
		if !c.throttled {
			c.throttled, shared.throttled = true, append(shared.throttled, c)
		}
		return false
	}
	if c.sent == 0 {
		c.unapplied.Push(unapplied{a, c.pushes + uint64(c.part.Chunks), false})
	}
	c.pushes++
	shared.bytes += c.chunkBytes()
	return true
}

// takeRowWindow counts a push of rows as one of every chunk.
func (c *channel) takeRowWindow(a *access) bool {
	if c.unapplied.Len() >= keyWindowPushes || !c.key.store.flushing && c.awaitsEarlierPull() {
		return false
	}
	c.pushes += uint64(c.part.Chunks)
	c.unapplied.Push(unapplied{a, c.pushes, true})
	return true
}

// refuse fails the asynchronous push that ends at end.
func (c *channel) refuse(end uint64, refusal error) {
	for i := range c.unapplied.Len() {
		if push := c.unapplied.At(i); push.end == end {
			push.call.failure = cmp.Or(push.call.failure, refusal)
		}
	}
}

// awaitsEarlierPull keeps call order: with no rounds, a server applies a push under a pull that it has yet to answer.
func (c *channel) awaitsEarlierPull() bool {
	for i := range c.asked {
		if !(*c.pulls.At(i)).void {
			return true
		}
	}
	return false
}

// grant takes the server's count of what has closed.
func (c *channel) grant(closed uint64) {
	if closed <= c.closed || closed > c.pushes {
		return
	}
	for c.unapplied.Len() > 0 && c.closed < closed {
		oldest := *c.unapplied.At(0)
		reached := min(closed, oldest.end)
		if !oldest.byRows {
			c.key.store.windows[c.part.Server].reopen(int(reached-c.closed) * c.chunkBytes())
		}
		if c.closed = reached; reached == oldest.end {
			c.unapplied.Pop().answered(0)
		}
	}
	c.closed = closed
	c.resume()
}

func (w *window) reopen(bytes int) {
	w.bytes -= bytes
	for _, waiting := range w.throttled {
		waiting.throttled = false
		waiting.stream.Wake()
	}
	w.throttled = w.throttled[:0]
}
