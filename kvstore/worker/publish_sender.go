package worker

import (
	"maps"
	"slices"

	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// addressed is a request for a partition.
type addressed struct {
	partition int
	message   protocol.Message
}

// sender carries the requests of one publish. The links borrow the caller's memory, and a new epoch reads that again
// for what is unanswered, so nothing is kept. Its methods need the lock, and do nothing for nil.
type sender struct {
	store    *Store
	outboxes map[int]*outbox // by partition
	loans    int
}

// outbox has one partition's requests, until they are answered. The first sent of them have gone in this epoch.
type outbox struct {
	sender    *sender
	partition int
	stream    loop.Stream
	requests  []ticketed
	sent      int
}

type ticketed struct {
	ticket  uint64
	message protocol.Message
}

func (s *Store) newSender() *sender {
	s.publisher.sender = &sender{store: s, outboxes: map[int]*outbox{}}
	return s.publisher.sender
}

func (d *sender) send(q *query, request addressed) {
	primary, o := d.store.links.primary(request.partition), d.outboxes[request.partition]
	if o == nil {
		o = &outbox{sender: d, partition: request.partition}
		o.stream.Open(primary, o, 0)
		d.outboxes[request.partition] = o
	}
	o.forgetAnswered()
	o.requests = append(o.requests, ticketed{q.expect(primary.ID), request.message})
	o.stream.Wake()
}

func (o *outbox) forgetAnswered() {
	for o.sent > 0 && o.sender.store.queries[o.requests[0].ticket] == nil {
		o.requests = o.requests[1:]
		o.sent--
	}
}

func (d *sender) each(visit func(*outbox)) {
	if d == nil {
		return
	}
	for _, partition := range slices.Sorted(maps.Keys(d.outboxes)) {
		visit(d.outboxes[partition])
	}
}

// replay sends what is unanswered to the primaries of a new epoch.
func (d *sender) replay() {
	d.each(func(o *outbox) {
		s := d.store
		o.requests = slices.DeleteFunc(o.requests, func(request ticketed) bool { return s.queries[request.ticket] == nil })
		o.sent = 0
		o.stream.Close()
		o.stream.Open(s.links.primary(o.partition), o, 0)
		o.stream.Wake()
	})
}

// Next implements loop.Source.
func (o *outbox) Next(frame *wire.Frame) (transport.Lender, bool) {
	s := o.sender.store
	if o.sent == len(o.requests) || s.abandoned || s.recovery.phase == resuming {
		return nil, false
	}
	next := o.requests[o.sent]
	o.sent++
	s.links.encode(&s.links.streams, frame, protocol.Address{Partition: o.partition, Ticket: next.ticket}, next.message)
	o.stream.Requeue(0) // Pushes of the usual priority overtake after any block.
	o.sender.loans++
	return o.sender, true
}

// Release implements transport.Lender.
func (d *sender) Release() { d.loans-- }

// close calls then once the caller has its memory back. A link to a lost server may still have some.
func (d *sender) close(then func()) {
	if d == nil {
		then()
		return
	}
	d.each(func(o *outbox) {
		o.stream.Close()
		o.requests, o.sent = nil, 0
	})
	if d.store.publisher.sender == d {
		d.store.publisher.sender = nil
	}
	if d.loans > 0 {
		d.store.Node.Loop.Defer(d.store.Node.Loop.Reclaim)
	}
	d.store.Node.Loop.Defer(then)
}
