package worker

import (
	"slices"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// workers routes servers' frames to a node's stores.
type workers struct {
	stores  map[uint64]*Store
	decoder protocol.Decoder
}

// Departed implements node.Service. Only a server knows whether a departed member is still needed.
func (*workers) Departed(uint64) {}

// Dissolved implements node.Service. A store goes when it is abandoned.
func (*workers) Dissolved(uint64) {}

func (w *workers) receive(_ *loop.Peer, frame *wire.Frame) error {
	s := w.stores[frame.Group]
	if s == nil || s.Replicated() && frame.Epoch != s.links.routes.Epoch {
		return nil
	}
	address, message, err := w.decoder.Decode(frame)
	switch {
	case err != nil:
		return err
	case address.Ticket == 0:
		return s.receive(address, message)
	}
	return s.takeReply(address.Ticket, message)
}

// takeReply ignores one to a query that was withdrawn.
func (s *Store) takeReply(ticket uint64, reply protocol.Message) error {
	if request := s.recovery.requests[ticket]; request != nil && !s.answered(request, reply) {
		return nil
	}
	if asker := s.queries[ticket]; asker != nil {
		return asker.takeReply(ticket, reply)
	}
	if part := s.clipper.partOf(ticket); part != nil {
		return s.takeMeasured(part, reply)
	}
	return s.answerRollCall(ticket, reply)
}

func (s *Store) receive(address protocol.Address, message protocol.Message) error {
	switch message := message.(type) {
	case *protocol.Placed:
		return s.takeLayout(message)
	case *protocol.Replay:
		return s.loopReady()
	case *protocol.Awaited:
		s.awaited = message.Nodes
	case *protocol.Failure:
		s.Fail(message.Cause)
	case *protocol.Fault:
		s.takeFault(address, message)
	case *protocol.Discarded:
		if key := s.placed[address.Key]; key != nil {
			key.next = protocol.Later(key.next, message.Round.Next())
			key.clipped.skipTo(message.Round.Next())
			s.clipper.ready = 0
		}
	default:
		if c := s.channel(address); c != nil {
			return c.receive(message)
		}
		return wire.Malformed("partition %d spoke of key %d, which it does not hold", address.Partition, address.Key)
	}
	return nil
}

func (c *channel) receive(message protocol.Message) error {
	switch message := message.(type) {
	case *protocol.Value:
		return c.takeValue(message)
	case *protocol.Credit:
		c.grant(*message)
	case *protocol.Rejected:
		c.reject(message)
	case *protocol.Stranded:
		c.stranded = message
		c.resume()
	default:
		return wire.Malformed("a worker got a message of type %T", message)
	}
	return nil
}

// takeValue takes the next piece of the answer to the oldest pull.
func (c *channel) takeValue(value *protocol.Value) error {
	if c.asked == 0 {
		return c.errOutOfTurn()
	}
	if c.repeated > 0 {
		c.repeated--
		c.grant(value.Credit)
		return nil
	}
	a := *c.pulls.At(0)
	if a.rows == nil && (len(value.Codec) > 0 || c.incoming.Len() > 0) {
		a.expect(0, 1) // until it is decoded
		if err := c.decode(a, value); err != nil {
			return err
		}
	} else if !c.deliver(a, value.Data) {
		return c.errOutOfTurn()
	}
	c.answered++
	if c.answered == c.answers(a) {
		c.answered = 0
		c.asked--
		c.pulls.Pop()
		if c.key.store.Replicated() && !c.key.async() {
			c.notify(new(protocol.Taken))
		}
		c.resume()
	}
	c.grant(value.Credit)
	a.answered(len(value.Data))
	return nil
}

// deliver copies a piece of an answer to the outputs. It reports whether the size was right.
func (c *channel) deliver(a *access, data []byte) bool {
	if a.rows != nil {
		return c.scatterRows(a, data)
	}
	if len(data) != c.chunkBytes(c.answered, c.key.Spec.DType) {
		return false
	}
	for i := 0; i < len(a.outs) && !a.void; i++ {
		buffer.Copy(c.chunk(a.outs[i], c.answered), data)
	}
	return true
}

func (c *channel) errOutOfTurn() error {
	return wire.Malformed("a value of key %s came unasked, or at the wrong size", c.key.name)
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

// channel is nil for a key whose layout has yet to come.
func (s *Store) channel(address protocol.Address) *channel {
	if key := s.placed[address.Key]; key != nil {
		for i := range key.channels {
			if key.channels[i].part.Partition == address.Partition {
				return &key.channels[i]
			}
		}
	}
	return nil
}

func (s *Store) takeLayout(placed *protocol.Placed) error {
	key := s.placing[placed.Layout.Name]
	unknown := func(part placement.Part) bool { return part.Partition >= len(s.links.routes.Primaries) }
	if key == nil || slices.ContainsFunc(placed.Layout.Parts, unknown) {
		return wire.Malformed("key %s was placed unasked, or in partitions that do not exist", placed.Layout.Name)
	}
	key.place(placed)
	return nil
}

func (s *Store) takeFault(address protocol.Address, message *protocol.Fault) {
	known, failed := s.faultsOf(address.Key), fault{message.Round, message.Cause, message.Barriers}
	hear := known.hear
	if message.Refused {
		hear = known.hearRefusal
	}
	switch c := s.channel(address); {
	case known.isRepeat(address.Partition, failed.round) || !hear(failed.round):
	case c == nil:
		known.keep(failed)
	default:
		c.key.faults = known
		c.takeFault(failed)
	}
}
