package shm

import (
	"github.com/gradwire/gradwire/core/wire"
)

// A frame that is answered where it lies crosses between the cores' caches twice, where a second frame would make
// that four times. The answer needs no room in any ring, and its sender frees the slot by receiving, so
// neither end can block the other.

// A ring has no other use for a frame's Sequence.
const (
	returnableMark = 1 + iota
	returnedMark
)

// kept is a frame in the outgoing ring that may yet come back.
type kept struct {
	start  uint64
	extent wire.Extent
}

// Return implements transport.Neighbor.
func (l *Link) Return(frame *wire.Frame) {
	frame.Sequence = returnedMark
	frame.PutHeader(l.incoming[l.consumed&(l.ringBytes-1):])
}

// look reads how far the peer has got. This order shows an answer no later than any frame that was sent after it.
// Receive looks again only when it has lent all that it saw, so that answers cannot starve the other frames.
func (l *Link) look() {
	if l.peerWritten = l.peer.written.Load(); l.kept.Len() > 0 {
		l.peerConsumed = l.peer.consumed.Load()
		l.answered = l.peerConsumed
	}
}

func (l *Link) mayHaveAnswer() bool {
	return l.kept.Len() > 0 && l.peer.consumed.Load() > l.kept.At(0).start
}

func (l *Link) receiveReturned(frame *wire.Frame) bool {
	for l.kept.Len() > 0 && l.answered > l.kept.At(0).start {
		oldest := l.kept.At(0)
		if frame.Parse(l.outgoing[oldest.start&(l.ringBytes-1):], oldest.extent); frame.Sequence == returnedMark {
			l.lendsReturned, frame.Returnable = true, false
			return true
		}
		l.kept.Pop()
	}
	return false
}

// reusable is how much of the outgoing ring has been done with.
func (l *Link) reusable() uint64 {
	if l.kept.Len() > 0 {
		return min(l.peerConsumed, l.kept.At(0).start)
	}
	return l.peerConsumed
}
