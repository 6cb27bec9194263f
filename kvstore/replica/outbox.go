package replica

import (
	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/wire"
)

// session is one end of the exchange between a partition's primary and one other copy.
type session struct {
	to        Place
	partition int
	// id is the version of the map in which the follower began to follow. The primary learns it from the greeting.
	id     uint64
	source source
	queued bool
}

// source makes a session's frames only as the link has room, so acknowledgements merge and nothing is queued twice.
type source interface {
	// next fills in the frame's Kind, Meta and Payload, or returns false and leaves it alone. It appends Meta to fields,
	// and returns a reference to the memory of the payload.
	next(frame *wire.Frame, fields wire.Fields) (memory *buffer.Buffer, ready bool)
}

type sessionQueue = fifo.Queue[*session]

// outbox gives the sessions that share a link a frame each in turn, so that neither a fill nor the records starve the other.
type outbox struct {
	group   uint64
	network Network
	queues  map[Place]*sessionQueue
	fields  wire.Fields
}

// wake says that a session may have frames.
func (o *outbox) wake(s *session) {
	if !s.queued {
		if o.queues[s.to] == nil {
			o.queues[s.to] = new(sessionQueue)
		}
		s.queued = true
		o.queues[s.to].Push(s)
	}
	o.network.Wake(s.to)
}

func (o *outbox) remove(s *session) {
	if !s.queued {
		return
	}
	s.queued = false
	queue := o.queues[s.to]
	for range queue.Len() {
		if other := queue.Pop(); other != s {
			queue.Push(other)
		}
	}
}

func (o *outbox) next(to Place, frame *wire.Frame) (*buffer.Buffer, bool) {
	for queue := o.queues[to]; queue != nil && queue.Len() > 0; {
		s := queue.Pop()
		memory, ready := s.source.next(frame, o.fields[:0])
		if !ready {
			s.queued = false
			continue
		}
		queue.Push(s)
		o.fields = frame.Meta
		frame.Header = wire.Header{Service: wire.ServiceReplica, Kind: frame.Kind, Group: o.group, Partition: uint32(s.partition), Ticket: s.id}
		return memory, true
	}
	return nil, false
}
