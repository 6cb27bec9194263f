package worker

import (
	"bytes"
	"maps"
	"slices"

	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// A server holds a pushed chunk while it waits to be applied, for lower ranks, or for the rest of a staged push.
// These bound what it holds for one worker.
const (
	// ServerShareBytes is split among the members, but into no more windows than this.
	mostWindows = 16
	// An asynchronous key may have this many chunks unapplied, which leaves most of a window to other keys.
	keyWindowChunks = 8
	// Or this many pushes, if they are held whole.
	keyWindowPushes = 2
)

// ServerShareBytes bounds what a server holds for a store of up to mostWindows members. Only the simulator changes it.
var ServerShareBytes = 64 << 20

// credit slows a worker that runs ahead of one part of a key.
type credit struct {
	// In a synchronous store: the pushes that have begun, and those whose rounds have closed.
	pushes, closed uint64
	// stranded is set once a member's departure has put a limit on closed.
	stranded *protocol.Stranded

	// held is what the part may be holding, and released counts what went before that.
	held      fifo.Queue[unit]
	released  uint64
	window    *window // of the part's server
	throttled bool
	parked    *parked
	// granted is the part's own count of released units. It is behind only after a replay.
	granted uint64
}

// unit is a chunk, or a push that is held whole.
type unit struct {
	access *access
	last   bool // of its push, on this channel
	window *window
	bytes  int
}

// window is the bytes that servers are holding for this worker, and the channels that wait for that to fall.
type window struct {
	bytes     int
	throttled []*channel
}

func (s *Store) windowBytes() int { return ServerShareBytes / min(len(s.Members), mostWindows) }

func (s *Store) windowAt(server int) *window {
	if s.windows[server] == nil {
		s.windows[server] = new(window)
	}
	return s.windows[server]
}

func (s *Store) reopenWindows() {
	for _, server := range slices.Sorted(maps.Keys(s.windows)) {
		s.windows[server].reopen(0)
	}
}

func (w *window) throttle(c *channel) {
	if !c.throttled {
		c.throttled = true
		w.throttled = append(w.throttled, c)
	}
}

func (w *window) reopen(bytes int) {
	w.bytes -= bytes
	for _, waiting := range w.throttled {
		waiting.throttled = false
		waiting.resume()
	}
	clear(w.throttled)
	w.throttled = w.throttled[:0]
}

// takeCredit reports whether the next frame of a push may go.
func (c *channel) takeCredit(a *access) (granted bool) {
	async, begins := c.key.async(), c.sent == 0
	if begins && !c.mayBegin(a) {
		return false
	}
	switch {
	case a.rows != nil && async, a.rows == nil && c.key.staged:
		granted = !begins || c.takeWhole(a)
	case async:
		granted = c.held.Len() < keyWindowChunks && c.takeChunk(a, false)
	case a.rows == nil && c.key.store.links.spec.Ordered(a.codec != nil):
		granted = c.takeChunk(a, c.mustGo())
		if !granted && a.outs == nil && c.parked == nil {
			c.park(a)
		}
	default:
		granted = true
	}
	if granted && begins {
		c.pushes++
	}
	return granted
}

func (c *channel) mayBegin(a *access) bool {
	s := c.key.store
	switch {
	case c.keptPushes() >= KeptPushes && !s.flushing:
		return false
	case c.key.async():
		// With no rounds, a server would apply the push under an earlier pull that it has yet to answer.
		// A close cannot wait for that pull, which may need other workers, and so cancels it.
		for i := range c.asked {
			if s.flushing {
				(*c.pulls.At(i)).fail(status.Errorf(status.Cancelled, "%s was closed before the call completed", s.Label))
			}
			if !(*c.pulls.At(i)).void {
				return false
			}
		}
		return true
	case s.flushing:
		return true
	case c.stranded != nil && c.pushes-c.stranded.Closed >= protocol.MaxOpenRounds:
		s.Stranded(a.call, c.stranded.Cause)
	}
	return c.pushes-c.closed < protocol.MaxOpenRounds
}

// takeWhole is for a push that the part holds until it has all of it.
//
// A staged push enters the window on all its channels at once. If it entered on each by itself, two pushes could each
// hold the room that the other needs to become whole.
func (c *channel) takeWhole(a *access) bool {
	s := c.key.store
	if c.key.async() && c.held.Len() >= keyWindowPushes {
		return false
	}
	if a.rows != nil {
		c.held.Push(unit{access: a, last: true})
		return true
	}
	if !a.admitted {
		if s.staged.bytes > 0 && s.staged.bytes+c.key.Spec.Bytes() > s.windowBytes()*len(s.Servers) {
			s.staged.throttle(c)
			return false
		}
		a.admitted = true
		s.staged.bytes += c.key.Spec.Bytes()
	}
	first, _ := c.byteRange(0)
	_, end := c.byteRange(c.part.Chunks - 1)
	c.held.Push(unit{a, true, &s.staged, end - first})
	return true
}

func (c *channel) takeChunk(a *access, regardless bool) bool {
	s := c.key.store
	shared := c.window
	if !regardless && shared.bytes >= s.windowBytes() {
		shared.throttle(c)
		return false
	}
	bytes := c.chunkBytes(c.sent, c.key.Spec.DType.Accumulator())
	if a.codec != nil && !c.key.async() {
		bytes = len((*c.outgoing.At(0)).data.Data) // It is held as it came.
	}
	shared.bytes += bytes
	c.held.Push(unit{a, c.sent == c.part.Chunks-1, shared, bytes})
	return true
}

// mustGo reports whether a chunk of a push that is summed in rank order goes even if the window is full.
//   - A push's first chunk goes, since it opens the round.
//   - Each channel may have one chunk held, so members that push keys in different orders cannot deadlock.
//   - A close, a save, a load or a later push of the key must not wait for lower ranks.
//   - Nor must any call, once one of those ranks has departed without its push: a pull must reach the part to fail.
func (c *channel) mustGo() bool {
	s := c.key.store
	return c.sent == 0 || c.held.Len() == 0 || s.flushing || s.draining || c.stranded != nil || anyAccess(&c.sends, 1, (*access).pushes)
}

// parked is a copy of the rest of a push that waits for lower ranks, so that its call need not.
type parked struct {
	values  [][]byte
	offset  int // of the copies in the whole values
	writing *batch
}

func (c *channel) park(a *access) {
	first, _ := c.byteRange(c.sent)
	_, end := c.byteRange(c.part.Chunks - 1)
	c.parked = &parked{offset: first, writing: c.key.store.writing.join()}
	for _, value := range a.values {
		c.parked.values = append(c.parked.values, bytes.Clone(value.Data[first:end]))
	}
	a.call.unsent -= c.part.Chunks - c.sent - 1
	a.call.releaseSoon()
}

func (c *channel) unpark() {
	if c.parked != nil {
		c.key.store.Node.Loop.Defer(c.parked.writing.leave)
		c.parked = nil
	}
}

// drain sends all earlier pushes, whatever the windows say, and then calls done.
func (s *Store) drain(done func()) {
	s.draining = true
	s.reopenWindows()
	s.writing.after(func() {
		s.draining = false
		done()
	})
}

// reject fails the asynchronous push that a unit belongs to.
func (c *channel) reject(rejected *protocol.Rejected) {
	if at := rejected.Released - c.released; at < uint64(c.held.Len()) {
		c.held.At(int(at)).access.fail(rejected.Cause)
	}
}

// grant takes the part's counts. An asynchronous push is done when its last unit has been released.
func (c *channel) grant(given protocol.Credit) {
	c.granted = max(c.granted, given.Released)
	if c.committed.Before(given.Committed) {
		c.commit(given.Committed)
	}
	if given.Closed <= c.closed && given.Released <= c.released {
		return
	}
	c.closed = max(c.closed, min(given.Closed, c.pushes))
	for ; c.released < given.Released && c.held.Len() > 0; c.released++ {
		c.releaseUnit()
	}
	c.resume()
}

// awaitsCredit may hold after the calls have ended, since a new primary answers a pull before it has taken the replay.
func (c *channel) awaitsCredit() bool { return c.held.Len() > 0 || c.granted < c.released }

func (c *channel) releaseUnit() {
	oldest := c.held.Pop()
	if oldest.window != nil {
		oldest.window.reopen(oldest.bytes)
	}
	if oldest.last && c.key.async() {
		c.commit(oldest.access.round.Next())
		oldest.access.answered(0)
	}
}

// restartCredit is for a new primary, which counts from the first of the pushes and units that are sent again.
// Those units that had been released before are ahead of its count.
func (c *channel) restartCredit(pushes uint64, units int) {
	for c.held.Len() > units {
		c.releaseUnit()
	}
	c.pushes, c.closed = pushes, 0
	c.released = uint64(units - c.held.Len())
	c.granted = 0
	c.stranded = nil
}
