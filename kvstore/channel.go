package kvstore

import (
	"bytes"

	"github.com/gradwire/gradwire/core/buffer"
	"github.com/gradwire/gradwire/core/engine"
	"github.com/gradwire/gradwire/core/fifo"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// channel carries one key's accesses to one server and back, in call order.
type channel struct {
	key    *entry
	part   placement.Part
	index  int // among the key's channels
	peer   *engine.Peer
	stream engine.Stream

	sends, pulls   fifo.Queue[*access]
	sent, answered int // frames of the oldest of each
	asked          int // pulls that have gone to the server

	credit
	coding
}

func (e *entry) openChannels() {
	e.grid = placement.GridOf(e.spec)
	e.channels = make([]channel, len(e.layout.Parts))
	for i, part := range e.layout.Parts {
		c := &e.channels[i]
		c.key, c.part, c.index, c.peer = e, part, i, e.store.server(part.Server)
		c.stream.Open(c.peer, c, 0)
	}
}

func (a *access) pushes() bool { return a.values != nil && a.forfeit == nil && a.call.verb != verbInit }

func (c *channel) frames(a *access) int {
	switch {
	case a.forfeit == nil && a.rows != nil:
		return a.requestFormat().Frames(len(a.rows.Part(c.index)))
	case a.values == nil || a.forfeit != nil:
		return 1
	}
	return c.part.Chunks
}

func (c *channel) answers(a *access) int {
	if a.rows != nil {
		return a.answerFormat().Frames(len(a.rows.Part(c.index)))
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
	if c.sends.Push(a); c.sends.Len() == 1 {
		c.stream.Requeue(a.call.priority)
		c.stream.Wake()
	}
}

func (c *channel) carries(of *call) bool {
	for _, queue := range []*fifo.Queue[*access]{&c.sends, &c.pulls} {
		for i := range queue.Len() {
			if (*queue.At(i)).call == of {
				return true
			}
		}
	}
	return false
}

// Next implements engine.Source.
func (c *channel) Next(frame *wire.Frame) (transport.Lender, bool) {
	s := c.key.store
	if c.sends.Len() == 0 || s.abandoned {
		return nil, false
	}
	a := *c.sends.At(0)
	if a.pushes() && (a.codec != nil && !c.encodeAhead(a) || !c.takeCredit(a)) {
		return nil, false
	}
	frame.Header = s.header(protocol.Pull, c.key.layout.ID)
	frame.Step, frame.Turn, frame.Chunk, frame.Priority = a.round.Step, a.round.Turn, uint32(c.sent), a.call.priority
	var lender transport.Lender = a.call
	switch {
	case a.rows != nil && a.forfeit == nil:
		lender = c.fillRows(a, frame)
	case a.pushes():
		lender = c.fillPush(a, frame)
	case a.forfeit != nil:
		frame.Kind, frame.Ticket, frame.Meta = protocol.Forfeit, a.call.barriers, wire.Fields(nil).Failure(a.forfeit)
	case a.values != nil:
		c.fillCreate(a.values[0], frame)
	}
	a.span.Sent(len(frame.Payload))
	if c.sent == 0 && a.outs != nil {
		c.asked++
	}
	if c.sent++; c.sent == c.frames(a) {
		c.finishSending(frame.Kind == protocol.Create)
	}
	return lender, true
}

func (c *channel) finishSending(created bool) {
	finished := c.sends.Pop()
	if c.sent = 0; c.sends.Len() > 0 {
		c.stream.Requeue((*c.sends.At(0)).call.priority)
	}
	if created {
		c.key.created(finished.call)
	}
}

// zeros is never written.
var zeros [wire.MaxPayloadBytes]byte

func (c *channel) chunk(of tensor.Tensor, index int) []byte {
	return c.key.grid.Slice(of.Data, c.key.spec.DType, c.part.First+index)
}

// fillCreate sends no zeros. A tensor with no data stands for those, which is how a load creates a key.
func (c *channel) fillCreate(value tensor.Tensor, frame *wire.Frame) {
	if frame.Kind = protocol.Create; c.sent == 0 {
		frame.Meta = c.key.layout.Append(nil)
	}
	if value.Data != nil {
		if data := c.chunk(value, c.sent); !bytes.Equal(data, zeros[:len(data)]) {
			frame.Payload = data
		}
	}
}

func (a *access) terms() protocol.Terms {
	terms := protocol.Terms{Nonce: a.nonce, Op: a.call.op}
	if a.settings != nil {
		terms.Optimizer = a.settings.Encoded()
	}
	if a.codec != nil {
		terms.Codec = a.codec.Encoded()
	}
	return terms
}

func (c *channel) fillPush(a *access, frame *wire.Frame) transport.Lender {
	frame.Kind, frame.Ticket = protocol.Push, a.call.barriers
	if c.sent == 0 {
		if a.terms().Put(frame); a.outs != nil {
			frame.Flags |= protocol.ThenPull
		}
	}
	if a.codec != nil {
		return c.fillEncoded(a, frame)
	}
	if carried := c.key.carried.chunks; carried != nil {
		carried[c.part.First+c.sent].Drop()
	}
	if len(a.values) == 1 {
		frame.Payload = c.chunk(a.values[0], c.sent)
		return a.call
	}
	s := c.key.store
	frame.Flags |= protocol.Widened
	frame.Payload = s.scratch(c.key.grid.Length(c.part.First+c.sent) * c.key.spec.DType.Accumulator().Size())
	c.sumChunk(frame.Payload, a, c.sent)
	a.call.releaseSoon() // the link copies the sum
	return nil
}

// sumChunk adds up a repeated key's values in the accumulator's type, so that only the server rounds them.
func (c *channel) sumChunk(sum []byte, a *access, index int) {
	reduce.Widen(c.key.spec.DType, sum, c.chunk(a.values[0], index))
	for _, value := range a.values[1:] {
		reduce.Accumulate(c.key.spec.DType, sum, c.chunk(value, index))
	}
}

// scratch is valid until its next call.
func (s *Store) scratch(size int) []byte {
	if len(s.scratchWords)*8 < size {
		s.scratchWords = make([]uint64, wire.MaxPayloadBytes/8)
	}
	return tensor.BytesOf(s.scratchWords)[:size]
}

// deliver copies the next frame of an answer to the outputs. It reports whether the size was right.
func (c *channel) deliver(a *access, payload []byte) bool {
	if a.rows != nil {
		return c.scatterRows(a, payload)
	}
	if len(payload) != c.valueBytes(c.answered) {
		return false
	}
	for i := 0; i < len(a.outs) && !a.void; i++ {
		buffer.Copy(c.chunk(a.outs[i], c.answered), payload)
	}
	return true
}

func (c *channel) valueBytes(index int) int {
	return c.key.grid.Length(c.part.First+index) * c.key.spec.DType.Size()
}

func (c *channel) errOutOfTurn(frame *wire.Frame) error {
	return wire.Malformed("chunk %d of key %s came out of turn", frame.Chunk, c.key.name)
}

func (c *channel) takeValue(frame *wire.Frame) error {
	if c.asked == 0 || int(frame.Chunk) != c.answered {
		return c.errOutOfTurn(frame)
	}
	a := *c.pulls.At(0)
	if a.rows == nil && (frame.Flags&protocol.Encoded != 0 || c.incoming.Len() > 0) {
		a.expect(0, 1) // until it is decoded
		if err := c.decode(a, frame); err != nil {
			return err
		}
	} else if !c.deliver(a, frame.Payload) {
		return c.errOutOfTurn(frame)
	}
	if c.answered++; c.answered == c.answers(a) {
		c.answered, c.asked = 0, c.asked-1
		c.pulls.Pop()
		c.resume()
	}
	c.grant(frame.Turn)
	a.answered(len(frame.Payload))
	return nil
}

// resume has the engine ask again for what could not be sent.
func (c *channel) resume() {
	if c.sends.Len() > 0 {
		c.stream.Wake()
	}
}

// takeFault reports a failed round to the first pull that waits for it, or else keeps it for the next call.
func (c *channel) takeFault(failed fault) {
	for i := range c.pulls.Len() {
		if a := *c.pulls.At(i); failed.round.Before(a.bound) && !a.call.Completed() {
			a.fail(failed.failure)
			return
		}
	}
	c.key.faults.keep(failed)
}
