package worker

import (
	"bytes"
	"errors"

	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// channel carries one key's accesses to one of its parts and back, in call order.
type channel struct {
	key    *entry
	index  int // of part, in the layout
	part   placement.Part
	peer   *loop.Peer // the part's primary
	stream loop.Stream

	sends, pulls   fifo.Queue[*access]
	sent, answered int // frames of the oldest of each
	asked          int // pulls that have gone to the server

	credit
	coding
	history
}

// nextMessages are reused for every frame, so that sending allocates nothing.
type nextMessages struct {
	push     protocol.Push
	pull     protocol.Pull
	pushRows protocol.PushRows
	pullRows protocol.PullRows
}

func (c *channel) open(key *entry, index int) {
	c.key = key
	c.index = index
	c.part = key.layout.Parts[index]
	c.bind()
}

// bind follows the store's routes.
func (c *channel) bind() {
	s, priority := c.key.store, int32(0)
	c.peer = s.links.primary(c.part.Partition)
	c.window = s.windowAt(c.peer.ID)
	if c.sends.Len() > 0 {
		priority = (*c.sends.At(0)).call.priority
	}
	c.stream.Open(c.peer, c, priority)
}

func (c *channel) address(ticket uint64) protocol.Address {
	return protocol.Address{Key: c.key.layout.ID, Partition: c.part.Partition, Ticket: ticket}
}

// post sends a request whose reply nobody reads.
func (c *channel) post(message protocol.Message) {
	var ticket uint64
	if s := c.key.store; s.Replicated() {
		ticket = s.newTicket()
	}
	c.request(ticket, message)
}

func (c *channel) request(ticket uint64, message protocol.Message) {
	if s := c.key.store; s.Replicated() {
		s.keepRequest(c, ticket, message, nil)
	} else {
		s.links.post(c.peer, c.address(ticket), message)
	}
}

// notify sends what matters only within the present epoch.
func (c *channel) notify(message protocol.Message) {
	if s := c.key.store; s.recovery.phase != resuming {
		s.links.post(c.peer, c.address(0), message)
	}
}

func (c *channel) frames(a *access) int {
	switch {
	case a.forfeit == nil && a.rows != nil:
		return a.requestFormat().Frames(len(a.rows.Part(c.index)))
	case a.values == nil || a.forfeit != nil:
		return 1
	case a.call.verb == verbInit:
		return 1 + c.part.Chunks
	}
	return c.part.Chunks
}

func (c *channel) answers(a *access) int {
	if a.rows != nil {
		return c.key.ValueFormat().Frames(len(a.rows.Part(c.index)))
	}
	return c.part.Chunks
}

func (c *channel) enqueue(a *access) {
	a.expect(c.frames(a), 0)
	if c.key.async() && a.pushes() {
		a.expect(0, 1)
	}
	if a.outs != nil {
		a.expect(0, c.answers(a))
		c.pulls.Push(a)
	}
	c.sends.Push(a)
	if c.sends.Len() == 1 {
		c.stream.Requeue(a.call.priority)
	}
	c.stream.Wake()
}

// resume has the loop ask again for what could not be sent.
func (c *channel) resume() {
	if c.sends.Len() > 0 {
		c.stream.Wake()
	}
}

func anyAccess(queue *fifo.Queue[*access], from int, wanted func(*access) bool) bool {
	for i := from; i < queue.Len(); i++ {
		if wanted(*queue.At(i)) {
			return true
		}
	}
	return false
}

func (c *channel) carries(of *call) bool {
	its := func(a *access) bool { return a.call == of }
	return anyAccess(&c.sends, 0, its) || anyAccess(&c.pulls, 0, its)
}

func (c *channel) owesRestOfPush() bool {
	return anyAccess(&c.sends, 0, func(a *access) bool { return a.begun })
}

// Next implements loop.Source.
func (c *channel) Next(frame *wire.Frame) (transport.Lender, bool) {
	s := c.key.store
	if c.resent.Len() > 0 {
		return c.nextResent(frame), true
	}
	if c.sends.Len() == 0 || s.abandoned || s.recovery.phase == resuming {
		return nil, false
	}
	a, units := *c.sends.At(0), c.held.Len()
	if a.pushes() {
		if a.codec != nil && !c.encodeAhead(a) || !c.takeCredit(a) {
			return nil, false
		}
		a.begun = true
	}
	message, lender := c.nextMessage(a)
	s.links.encode(&s.links.streams, frame, c.address(0), message)
	if s.Replicated() && a.values != nil {
		lender = c.keep(a, c.held.Len()-units, message, frame, lender)
	}
	if c.parked == nil {
		a.span.Sent(len(frame.Payload))
		if lender != transport.Lender(a.call) {
			a.call.releaseSoon()
		}
	}
	if c.sent == 0 && a.outs != nil {
		c.asked++
	}
	c.sent++
	if c.sent == c.frames(a) {
		c.finishSending()
	}
	return lender, true
}

// nextMessage also returns the owner of the message's data, or nil if the link must copy that.
func (c *channel) nextMessage(a *access) (protocol.Message, transport.Lender) {
	switch {
	case errors.Is(a.forfeit, errSkipped):
		return &protocol.Skip{Round: a.round}, a.call
	case a.forfeit != nil:
		return &protocol.Forfeit{Round: a.round, Barriers: a.call.barriers, Cause: a.forfeit}, a.call
	case a.rows != nil:
		return c.nextRows(a, c.sent)
	case a.pushes():
		return c.nextPush(a)
	case a.values != nil:
		return c.nextOfCreation(a.values[0], a.call.loading), a.call
	}
	pull := &c.key.store.next.pull
	*pull = protocol.Pull{Round: a.round, Priority: a.call.priority}
	return pull, a.call
}

func (c *channel) finishSending() {
	finished := c.sends.Pop()
	c.sent = 0
	if c.sending != nil {
		c.sending.whole = true
		c.sending = nil
		c.commit(c.committed)
	}
	c.unpark()
	c.restoreServer()
	if c.sends.Len() > 0 {
		c.stream.Requeue((*c.sends.At(0)).call.priority)
	}
	if finished.call.verb == verbInit && finished.forfeit == nil {
		c.confirmCreation(finished)
	}
}

// zeros is never written.
var zeros [wire.MaxPayloadBytes]byte

// byteRange locates one of the part's chunks in a whole value.
func (c *channel) byteRange(index int) (first, end int) {
	first, end = c.key.grid.Span(c.part.First + index)
	return first * c.key.Spec.DType.Size(), end * c.key.Spec.DType.Size()
}

func (c *channel) chunk(of tensor.Tensor, index int) []byte {
	first, end := c.byteRange(index)
	return of.Data[first:end]
}

func (c *channel) chunkBytes(index int, dtype tensor.DType) int {
	return c.key.grid.Length(c.part.First+index) * dtype.Size()
}

// nextOfCreation sends no zeros. A tensor with no data stands for those, which is how a load creates a key.
func (c *channel) nextOfCreation(value tensor.Tensor, loading bool) protocol.Message {
	if c.sent == 0 {
		return &protocol.Create{Layout: c.key.layout}
	}
	if value.Data != nil {
		if data := c.chunk(value, c.sent-1); !bytes.Equal(data, zeros[:len(data)]) {
			return &protocol.Fill{Index: c.sent - 1, Data: data}
		}
	}
	return &protocol.Fill{Index: c.sent - 1, Loading: loading}
}

// confirmCreation follows the last of the part's first value.
func (c *channel) confirmCreation(init *access) {
	s, peer := c.key.store, c.peer
	if s.Replicated() {
		s.keepRequest(c, s.newTicket(), new(protocol.Confirm), func() {
			c.forget(init)
			c.key.partCreated(init)
		})
		return
	}
	loop.Fence([]*loop.Peer{peer}, func() {
		// If the link broke the part may not exist, and the loss of its server will fail the store.
		if !peer.Broken() && !s.abandoned {
			c.key.partCreated(init)
		}
	})
}

func (c *channel) nextPush(a *access) (protocol.Message, transport.Lender) {
	s := c.key.store
	push := &s.next.push
	*push = protocol.Push{Round: a.round, Chunk: c.part.First + c.sent}
	if c.sent == 0 {
		push.Rule = a.rule()
		push.ThenPull = a.outs != nil
		push.Priority = a.call.priority
	}
	if a.codec != nil {
		data, encoding := c.takeEncoded()
		push.Data, push.Encoding = data.Data, encoding
		return push, data
	}
	if carried := c.key.carried.chunks; carried != nil {
		carried[push.Chunk].Drop()
	}
	if len(a.values) > 1 {
		push.Data = s.scratch(c.chunkBytes(c.sent, c.key.Spec.DType.Accumulator()))
		push.Encoding = protocol.Widened
		c.sumChunk(push.Data, a, c.sent)
		return push, nil
	}
	push.Data = c.pushed(a, 0, c.sent)
	if c.parked != nil {
		return push, nil
	}
	return push, a.call
}

// pushed is a chunk of one of the oldest push's values.
func (c *channel) pushed(a *access, value, index int) []byte {
	if c.parked == nil {
		return c.chunk(a.values[value], index)
	}
	first, end := c.byteRange(index)
	return c.parked.values[value][first-c.parked.offset : end-c.parked.offset]
}

// sumChunk adds up a repeated key's values in the accumulator's type, so that only the server rounds them.
func (c *channel) sumChunk(sum []byte, a *access, index int) {
	reduce.Widen(c.key.Spec.DType, sum, c.pushed(a, 0, index))
	for value := 1; value < len(a.values); value++ {
		reduce.Accumulate(c.key.Spec.DType, sum, c.pushed(a, value, index))
	}
}

// scratch is valid until its next call.
func (s *Store) scratch(size int) []byte {
	if len(s.scratchWords)*8 < size {
		s.scratchWords = make([]uint64, wire.MaxPayloadBytes/8)
	}
	return tensor.BytesOf(s.scratchWords)[:size]
}
