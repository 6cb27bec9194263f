package worker

import (
	"slices"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// history is what a replicated store's channel needs to go on with another primary.
type history struct {
	// kept is in the order in which it was sent. sending is the entry of the oldest send, once that has begun.
	kept    []*kept
	sending *kept
	// committed is the first round that the part may need again.
	committed protocol.Round
	// resent goes before anything new. replays is set while it holds up the store's replay.
	resent  fifo.Queue[resent]
	replays bool
	// repeated counts the pieces of the oldest pull's answer that have come in an earlier epoch, and are to come again.
	repeated int
}

type resent struct {
	message protocol.Message
	data    *buffer.Buffer // or nil
	ticket  uint64
}

// keep takes the next frame of a push or an init. It copies a push, and has the link borrow the copy in place of the caller's memory.
func (c *channel) keep(a *access, units int, message protocol.Message, frame *wire.Frame, lender transport.Lender) transport.Lender {
	s := c.key.store
	if c.sent == 0 {
		c.sending = &kept{channel: c, access: a}
		if !c.sending.isOpen() {
			c.sending.uncommitted = s.recovery.uncommitted.join()
		}
		c.kept = append(c.kept, c.sending)
	}
	c.sending.units += units
	if !c.sending.hasRound() {
		fields, data := protocol.Marshal(message)
		c.sending.messages = append(c.sending.messages, keptMessage{fields: fields, borrowed: data})
		return lender
	}
	if data := s.add(c.sending, message, lender); data != nil && lender != transport.Lender(data) {
		frame.Payload = data.Data
		return data.Retain()
	}
	return lender
}

func (c *channel) keptPushes() (count int) {
	for _, k := range c.kept {
		if k.hasRound() {
			count++
		}
	}
	return count
}

// commit forgets the pushes that have all gone, and whose rounds are before the given one. The parts of a staged key
// count each push together, so they must all be sent it again if any must.
func (c *channel) commit(before protocol.Round) {
	c.committed = protocol.Later(c.committed, before)
	for {
		at := slices.IndexFunc(c.kept, func(k *kept) bool {
			return k.hasRound() && k.whole && !k.committed && k.access.round.Before(c.committed)
		})
		if at < 0 {
			return
		}
		c.kept[at].committed = true
		a := c.kept[at].access
		a.committedParts++
		if !c.key.staged {
			c.forget(a)
		}
		for i := 0; c.key.staged && a.committedParts == len(c.key.channels) && i < len(c.key.channels); i++ {
			c.key.channels[i].forget(a)
		}
	}
}

func (c *channel) forget(a *access) {
	at := slices.IndexFunc(c.kept, func(k *kept) bool { return k.access == a })
	c.key.store.discard(c.kept[at])
	c.kept = slices.Delete(c.kept, at, at+1)
	c.resume()
}

func (c *channel) resend(message protocol.Message, data *buffer.Buffer, ticket uint64) {
	if data != nil {
		data.Retain()
	}
	c.resent.Push(resent{message, data, ticket})
	c.stream.Wake()
}

func (c *channel) nextResent(frame *wire.Frame) transport.Lender {
	s, next := c.key.store, c.resent.Pop()
	s.links.encode(&s.links.streams, frame, c.address(next.ticket), next.message)
	if c.resent.Len() == 0 && c.replays {
		c.replays = false
		s.replayed()
	}
	if next.data == nil {
		return nil
	}
	return next.data
}

func (c *channel) dropResent() {
	for c.resent.Len() > 0 {
		c.resent.Pop().data.Release()
	}
	c.replays = false
}

// replay sends a new primary all that the last may have lost, without waiting for credit, which it had before.
// The pulls go first, so that they hold back the rounds that the pushes may close.
func (c *channel) replay() {
	for i := range c.asked {
		c.askAgain(*c.pulls.At(i))
	}
	c.repeated = c.answered
	var pushes uint64
	units := 0
	for _, k := range c.kept {
		for _, held := range k.messages {
			c.resend(held.message(), held.data, k.ticket)
		}
		k.repeated = k.pages
		units += k.units
		if k.access != nil && k.access.pushes() {
			pushes++
		}
	}
	c.restartCredit(pushes, units)
	if c.resent.Len() > 0 {
		c.replays = true
		c.key.store.recovery.unsent++
	}
	c.resume()
}

func (c *channel) askAgain(a *access) {
	if a.rows == nil {
		c.resend(&protocol.Pull{Round: a.bound, Priority: a.call.priority}, nil, 0)
		return
	}
	frames := c.frames(a)
	if c.sends.Len() > 0 && *c.sends.At(0) == a {
		frames = c.sent
	}
	for frame := range frames {
		message, lender := c.nextRows(a, frame)
		c.resend(protocol.Clone(message), nil, 0)
		if lender != nil {
			lender.Release()
		}
	}
}

// deposit has the part commit the pushes whose rounds may be open.
func (c *channel) deposit() {
	s, deposited := c.key.store, false
	session := protocol.Session{Member: s.Rank, Incarnation: s.links.greet().Incarnation}
	for _, k := range c.kept {
		for i := 0; k.isOpen() && i < len(k.messages); i++ {
			id, last := protocol.DepositID{Session: session, Round: k.access.round}, k.whole && i == len(k.messages)-1
			c.resend(&protocol.Deposit{ID: id, Last: last, Message: k.messages[i].message()}, k.messages[i].data, 0)
			deposited = true
		}
	}
	if deposited {
		c.post(new(protocol.Confirm))
	}
}

func (c *channel) dropHistory() {
	c.dropResent()
	for _, k := range c.kept {
		c.key.store.discard(k)
	}
	c.kept = nil
}
