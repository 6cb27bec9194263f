package loop

import (
	"container/heap"

	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

// Source yields frames one at a time, when the link has credit, so that a transfer is
// never staged and a more urgent one can overtake it after any chunk.
type Source interface {
	// Next fills in a zeroed frame, and returns the owner of its payload, or nil to have it copied.
	// If it has nothing now it leaves frame alone and returns false, and is not asked again until Wake.
	Next(frame *wire.Frame) (lender transport.Lender, ready bool)
}

// Stream is a Source's place in a peer's send queue. It must not be copied after Open.
type Stream struct {
	peer     *Peer
	source   Source
	priority int32
	order    uint64
	position int // in peer.streams, or -1
}

// Open binds a stream to its peer. Higher priorities go first, then streams that were opened earlier.
func (s *Stream) Open(peer *Peer, source Source, priority int32) {
	peer.owner.streams++
	*s = Stream{peer: peer, source: source, priority: priority, order: peer.owner.streams, position: -1}
}

// Close takes the stream out of its peer's queue, so that it may be opened again.
func (s *Stream) Close() {
	if s.position >= 0 && s.peer.failure == nil {
		heap.Remove(&s.peer.streams, s.position)
	}
}

// Requeue gives the stream a new priority, behind the streams that already have it.
func (s *Stream) Requeue(priority int32) {
	s.peer.owner.streams++
	s.priority, s.order = priority, s.peer.owner.streams
	if s.position >= 0 && s.peer.failure == nil {
		heap.Fix(&s.peer.streams, s.position)
	}
}

// Wake says that the source may have frames.
func (s *Stream) Wake() {
	if s.position < 0 && s.peer.failure == nil {
		heap.Push(&s.peer.streams, s)
		s.peer.Connect()
	}
}

type streamHeap []*Stream

func (h streamHeap) Len() int { return len(h) }

func (h streamHeap) Less(i, j int) bool {
	if h[i].priority != h[j].priority {
		return h[i].priority > h[j].priority
	}
	return h[i].order < h[j].order
}

func (h streamHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].position, h[j].position = i, j
}

func (h *streamHeap) Push(item any) {
	stream := item.(*Stream)
	stream.position = len(*h)
	*h = append(*h, stream)
}

func (h *streamHeap) Pop() any {
	last := len(*h) - 1
	stream := (*h)[last]
	(*h)[last], stream.position = nil, -1
	*h = (*h)[:last]
	return stream
}
