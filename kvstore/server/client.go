package server

import (
	"fmt"
	"slices"

	"github.com/gradwire/gradwire/core/engine"
	"github.com/gradwire/gradwire/core/fifo"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/round"
)

// client is what a shard owes one member: answers to its pulls, in order, and credit for its pushes.
type client struct {
	shard  *shard
	member int

	pulls     fifo.Queue[pull]
	sent      int // frames of the oldest pull
	stream    engine.Stream
	streaming bool

	// The member's pushes, those whose rounds have closed, and those of which it has been told so.
	pushes, closed, told uint64
	stranded             bool

	// In an asynchronous group: the terms of the push that is arriving, and which chunks after closed are applied.
	terms    terms
	applying fifo.Queue[bool]
	head     int // pushes that a replacement is taken to have made before it joined

	// A push and a pull of rows, until their last frames.
	arriving rowPush
	asking   []int64
}

type pull struct {
	bound    round.Round
	priority int32
	byRows   bool
	ids      []int64
}

func (c *client) pull(asked pull) {
	if !c.streaming {
		c.streaming = true
		c.stream.Open(c.shard.group.members[c.member].peer, c, asked.priority)
	}
	if c.pulls.Push(asked); c.pulls.Len() == 1 {
		c.beginOldest()
	} else {
		c.hold()
	}
}

// hold keeps later rounds off what has yet to be sent. A second pull of the same value needs every chunk again.
func (c *client) hold() {
	bound, chunk := c.pulls.At(0).bound, c.sent
	if c.pulls.At(0).byRows || c.pulls.Len() > 1 && c.pulls.At(1).bound == bound {
		chunk = 0
	}
	c.shard.ledger.Hold(c.member, bound, chunk)
}

func (c *client) beginOldest() {
	if c.sent = 0; c.pulls.Len() == 0 {
		c.shard.ledger.Unhold(c.member)
		return
	}
	c.stream.Requeue(c.pulls.At(0).priority)
	c.hold()
}

func (c *client) dropPulls() {
	c.pulls = fifo.Queue[pull]{}
	c.beginOldest()
}

// retire drops what a member that has departed left unfinished.
func (c *client) retire() {
	c.dropPulls()
	c.arriving.release()
}

func (c *client) answerable() bool {
	s := c.shard
	switch {
	case c.pulls.Len() == 0 || s.group.failure != nil:
		return false
	case s.async:
		return c.freshEnough()
	}
	if !s.ledger.Sealed(c.pulls.At(0).bound, c.lastNeeded()) || s.line.Len() > 0 {
		return false
	}
	if c.pulls.At(0).byRows {
		return s.updating == 0
	}
	return s.chunks[c.sent].queue.Len() == 0
}

// lastNeeded is the last chunk that the oldest pull's next frame may read.
func (c *client) lastNeeded() int {
	if c.pulls.At(0).byRows {
		return c.shard.part.Chunks - 1
	}
	return c.sent
}

// Next implements engine.Source.
func (c *client) Next(frame *wire.Frame) (transport.Lender, bool) {
	if !c.answerable() {
		return nil, false
	}
	s, frames := c.shard, c.shard.part.Chunks
	var lender transport.Lender
	frame.Header = s.group.header(protocol.Value, s.id)
	if oldest := c.pulls.At(0); oldest.byRows {
		if lender, frames = s.gatherRows(oldest.ids, c.sent, frame), s.answerFormat().Frames(len(oldest.ids)); lender == nil {
			*frame = wire.Frame{}
			return nil, false
		}
	} else {
		lender, s.lent = s.chunks[c.sent].answer(frame), true
	}
	frame.Chunk, frame.Turn, c.told = uint32(c.sent), c.closed, c.closed
	if c.sent++; c.sent < frames {
		c.hold()
	} else {
		c.pulls.Pop()
		c.beginOldest()
	}
	s.advance()
	return lender, true
}

// update acts on a change in the shard's rounds.
func (c *client) update() {
	s := c.shard
	answerable := c.answerable()
	if answerable {
		c.stream.Wake()
	}
	// Values carry credit too, so a member that pulls every round is never sent this.
	if c.closed > c.told && (s.async && !answerable || !s.async && c.pushes-c.told >= protocol.MaxOpenRounds) {
		frame := wire.Frame{Header: s.group.header(protocol.Credit, s.id)}
		frame.Turn, c.told = c.closed, c.closed
		s.group.post(c.member, &frame)
	}
	if len(s.group.departed) > 0 && !s.async {
		c.checkStranded()
	}
}

func (c *client) checkStranded() {
	s := c.shard
	if c.pulls.Len() > 0 {
		if cause := s.stranding(c.pulls.At(0).bound); cause != nil {
			s.group.postFailure(c.member, s.group.header(protocol.Failure, s.id), fmt.Errorf("pull of key %s cannot complete: %w", s.name, cause))
			c.dropPulls()
		}
	}
	// Rounds that have closed and are still being applied will bring credit.
	if open := s.ledger.Pending(); !c.stranded && c.openRounds() >= protocol.MaxOpenRounds {
		if cause := s.stranding(open[0].Next()); cause != nil {
			header := s.group.header(protocol.Stranded, s.id)
			header.Turn, c.stranded = c.pushes-uint64(c.openRounds()), true
			s.group.postFailure(c.member, header, cause)
		}
	}
}

func (c *client) openRounds() (count int) {
	for _, open := range c.shard.ledger.Pending() {
		if slices.Contains(open.State.contributors, c) {
			count++
		}
	}
	return count
}
