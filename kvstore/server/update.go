package server

import (
	"github.com/gradwire/gradwire/core/buffer"
	"github.com/gradwire/gradwire/core/fifo"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/trace"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/feedback"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/round"
)

// chunk is the unit of storage, and of atomic update.
type chunk struct {
	// value is never written while it is shared. A dense update swaps in a new buffer, so a link can borrow
	// the old one for as long as it likes, and no chunk is ever read torn.
	value *buffer.Buffer
	// master is the float32 value of a 16-bit key, once an update has built on it.
	master *buffer.Buffer

	// encoded is the value as codec wrote it, if that is where the value came from.
	encoded  *buffer.Buffer
	codec    *compress.Settings
	feedback feedback.State

	class string // of the optimizer that made state
	state [optim.MaxSlots]*buffer.Buffer
	steps uint64

	queue fifo.Queue[*update] // the first is in progress
}

func (c *chunk) dropState() {
	for slot := range c.state {
		c.state[slot].Release()
		c.state[slot] = nil
	}
	c.class, c.steps = "", 0
}

func swap(held **buffer.Buffer, next *buffer.Buffer) {
	(*held).Release()
	*held = next
}

// update is one change to a chunk, or one visit to it between changes.
type update struct {
	shard *shard
	index int
	visit func(*chunk)

	// gradient is of the accumulator's type. The new weights are written over it.
	gradient *buffer.Buffer
	// shares, if there are any, are what the compute pool makes the gradient from.
	shares  []share
	sources [][]byte // scratch
	terms
	// It is the sum of round, or if that is nil, the sequence-th chunk that sender has pushed here.
	round        *round.Open[sums]
	sender       *client
	contributors int
	sequence     uint64

	// weights and narrowed belong to the update, and it holds state, so that a shard can be freed while it runs.
	weights, narrowed *buffer.Buffer
	state             [optim.MaxSlots]*buffer.Buffer
	work              optim.Update
	encoding          feedback.Encoding
	failure           error // of Run
	away              bool  // with the compute pool or the server program
}

func (s *shard) newUpdate(index int) *update {
	u := s.group.server.spareUpdates.Take()
	u.shard, u.index = s, index
	return u
}

func (u *update) recycle() {
	const mostSpare = 1024
	server := u.shard.group.server
	for _, held := range [...]*buffer.Buffer{u.gradient, u.weights, u.narrowed} {
		held.Release()
	}
	for _, held := range u.state {
		held.Release()
	}
	u.dropShares()
	u.encoding.Release()
	*u = update{shares: u.shares, sources: u.sources[:0]}
	server.spareUpdates.Give(u, mostSpare)
}

func (u *update) dropShares() {
	for _, given := range u.shares {
		given.Release()
	}
	clear(u.shares)
	u.shares = u.shares[:0]
}

// inTurn calls visit once the chunk's earlier updates are done.
func (s *shard) inTurn(index int, visit func(*chunk)) {
	u := s.newUpdate(index)
	u.visit = visit
	u.submit()
}

// runQueue goes through a chunk's updates until one has to finish elsewhere.
func (s *shard) runQueue(index int) {
	for queue := &s.chunks[index].queue; queue.Len() > 0 && s.group.failure == nil; {
		u := *queue.At(0)
		if u.visit != nil {
			u.visit(&s.chunks[index])
			s.dequeue(index)
			continue
		}
		if err := u.prepare(); err != nil {
			s.fail(err)
			return
		}
		switch server := s.group.server; {
		case u.settings != nil || len(u.shares) > 0:
			u.away = true
			server.node.Engine.Compute(u)
			return
		case s.programmed():
			u.away = true
			server.program.offerUpdate(u)
			return
		}
		u.Run()
		u.commit()
	}
}

// replaces reports whether the update ignores the present value.
func (u *update) replaces() bool {
	return u.settings == nil && !u.shard.async && !u.shard.programmed()
}

// prepare gets all the memory that the update needs, since the pool is not for use without the lock.
func (u *update) prepare() (err error) {
	s := u.shard
	c := &s.chunks[u.index]
	if !u.returns() {
		c.feedback.Drop()
	}
	if len(u.shares) > 0 {
		if err = u.prepareShares(); err != nil {
			return err
		}
	}
	if s.dtype.IsHalf() {
		if u.narrowed, err = s.pool().Get(len(c.value.Data)); err != nil {
			return err
		}
	}
	if !u.replaces() {
		if u.weights, err = s.wideValue(c); err != nil {
			return err
		}
	}
	if u.settings == nil || u.settings.Class() != c.class {
		c.dropState()
	}
	if u.settings == nil {
		return nil
	}
	c.class, c.steps = u.settings.Class(), c.steps+1
	u.work = optim.Update{
		DType: s.dtype.Accumulator(), Weights: u.weights.Data, Gradient: u.gradient.Data, Width: s.width, Step: c.steps, Contributors: max(1, u.contributors),
	}
	for slot := range c.state {
		if u.settings.Slots()&(1<<slot) == 0 {
			continue
		}
		if c.state[slot] == nil {
			if c.state[slot], err = s.pool().Get(s.stateBytes(u.index, c.class)); err != nil {
				return err
			}
			u.work.Fresh |= 1 << slot
		}
		u.state[slot], u.work.State[slot] = c.state[slot].Retain(), c.state[slot].Data
	}
	return nil
}

// wideValue returns the chunk's value in the accumulator's type, for the caller to release.
func (s *shard) wideValue(c *chunk) (*buffer.Buffer, error) {
	switch {
	case !s.dtype.IsHalf():
		return c.value.Retain(), nil
	case c.master != nil:
		return c.master.Retain(), nil
	}
	wide, err := s.pool().Get(2 * len(c.value.Data))
	if err == nil {
		reduce.Widen(s.dtype, wide.Data, c.value.Data)
	}
	return wide, err
}

func (u *update) narrow() {
	if u.narrowed != nil {
		reduce.Narrow(u.shard.dtype, u.narrowed.Data, u.gradient.Data)
	}
}

// Bytes implements engine.Job.
func (u *update) Bytes() int { return len(u.gradient.Data) }

// Run implements engine.Job.
func (u *update) Run() {
	span := u.beginSpan("update")
	if len(u.shares) > 0 {
		span.Enter(trace.Decode)
		u.failure = u.combine()
		span.Enter(trace.Apply)
	}
	switch s := u.shard; {
	case u.failure != nil:
	case u.settings != nil:
		u.settings.Apply(&u.work)
	case s.programmed():
	case s.async:
		reduce.Accumulate(s.dtype.Accumulator(), u.gradient.Data, u.weights.Data)
	case u.returns():
		span.Enter(trace.Encode)
		u.failure = u.recompress()
	}
	u.narrow()
	span.End(u.failure)
}

// Finish implements engine.Job.
func (u *update) Finish() {
	s, index := u.shard, u.index
	switch decodedOnly := len(u.shares) > 0 && u.settings == nil && s.programmed(); {
	case s.freed():
		u.recycle()
		return
	case u.failure != nil:
		s.fail(u.failure)
		u.abort()
		return
	case decodedOnly:
		u.dropShares()
		s.group.server.program.offerUpdate(u)
		return
	}
	u.commit()
	s.runQueue(index)
	s.runLine()
	s.advance()
}

// abort takes back an update that is away, from a group that has failed.
func (u *update) abort() {
	if u.away = false; u.shard.freed() {
		u.recycle()
	}
}

// commit swaps in the new value, and ends the update.
func (u *update) commit() {
	s := u.shard
	c := &s.chunks[u.index]
	swap(&c.encoded, u.encoding.Finish(&c.feedback))
	switch c.codec = u.codec; {
	case u.narrowed == nil:
		swap(&c.value, u.gradient.Retain())
	case u.replaces():
		swap(&c.value, u.narrowed.Retain())
		swap(&c.master, nil)
	default:
		swap(&c.value, u.narrowed.Retain())
		swap(&c.master, u.gradient.Retain())
	}
	if u.round != nil {
		u.round.State.unapplied--
		s.creditIfApplied(&u.round.State)
	} else {
		u.sender.applied(u.sequence)
	}
	s.dequeue(u.index)
}

// free leaves an update that is away to its Finish.
func (c *chunk) free() {
	for c.queue.Len() > 0 {
		if u := c.queue.Pop(); !u.away {
			u.recycle()
		}
	}
	c.dropState()
	c.feedback.Drop()
	swap(&c.encoded, nil)
	swap(&c.master, nil)
	swap(&c.value, nil)
}
