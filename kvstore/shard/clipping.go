package shard

import (
	"slices"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// A round whose optimizer has max_grad_norm closes all at once, and then waits at the head of the queue for its norm.
// Every member measures it and brings that norm, and the first to do so lets it go on.
//
// Records carry gradients that are clipped already. The ledger keeps the last norm, so a member that finds some parts
// clipped and others not, after a failover or another member's death, can finish the round by the same norm.

// clipping is a shard's side of that.
type clipping struct {
	// held is the round that waits for its norm, or nil.
	held    *round
	squares float64
	last    protocol.Clipping
	// requests has at most one from each member's process.
	requests []normRequest
}

// normRequest is a Measure, or with hasNorm a Clip.
type normRequest struct {
	from   *member
	ticket uint64
	protocol.Clip
	hasNorm bool
}

func (s *Shard) takeNormRequest(request normRequest) error {
	y, is := s.policy.(*synchronous)
	if !is || slices.ContainsFunc(y.clipping.requests, func(other normRequest) bool { return other.from == request.from }) {
		return wire.Malformed("the norm of key %s was asked for out of turn", s.layout.Name)
	}
	y.clipping.requests = append(y.clipping.requests, request)
	return nil
}

// closeClipped queues the wait for a round's norm, and then its updates.
func (y *synchronous) closeClipped(open *round) {
	s := &open.State
	if s.byRows || y.layout.Staged(&y.group.GroupSpec) {
		skippers := y.skippers(open)
		y.queue.exclusive(func() bool {
			pushes, decided := s.counted()
			if !decided || len(pushes) == 0 {
				return decided
			}
			y.foldHeld(open)
			return y.clip(open, s.chunks, pushes, skippers+len(pushes))
		}, nil)
		y.closeWhole(open)
		return
	}
	sums := slices.Clone(s.chunks) // The updates own them.
	y.queue.exclusive(func() bool { return y.clip(open, sums, nil, len(y.members)) }, nil)
	for chunk := range sums {
		if !open.IsSealed(chunk) {
			y.Seal(open, chunk)
		}
	}
	s.applied()
}

// clip scales a round's gradient, which is in its pushes if they are of rows. It returns false until it has the norm.
func (y *synchronous) clip(open *round, sums []*buffer.Buffer, pushes []*push, contributors int) bool {
	c, s := &y.clipping, &open.State
	if y.failed || !y.queue.proposed.none() {
		return false // So a round that is held shows that all before it are committed.
	}
	if c.last.Next != open.Next() {
		at := slices.IndexFunc(c.requests, func(r normRequest) bool { return r.hasNorm && r.Round == open.Round })
		if at < 0 {
			if c.held != open {
				c.held = open
				c.squares = s.rule.optimizer.ScaledSquares(y.squares(s.byRows, sums, pushes), contributors)
			}
			return false
		}
		c.last = protocol.Clipping{Next: open.Next(), Norm: c.requests[at].Norm}
	}
	c.held = nil
	s.clipping = c.last
	if factor := s.rule.optimizer.ClipFactor(c.last.Norm); factor != 1 {
		y.scale(s.byRows, sums, pushes, factor)
	}
	return true
}

func (y *synchronous) squares(byRows bool, sums []*buffer.Buffer, pushes []*push) (squares float64) {
	if byRows {
		return y.group.rowSum.Squares(y.layout.Form, rowsOf(pushes))
	}
	for _, sum := range sums {
		squares += optim.Squares(y.layout.Spec.DType.Accumulator(), sum.Data)
	}
	return squares
}

func (y *synchronous) scale(byRows bool, sums []*buffer.Buffer, pushes []*push, factor float64) {
	dtype := y.layout.Spec.DType.Accumulator()
	if byRows {
		// A part that was never measured must come to the same bits as one that was, which has summed its rows.
		y.group.rowSum.Merge(y.layout.Form, rowsOf(pushes))
		for _, p := range pushes {
			p.rows.Scale(dtype, factor)
		}
	}
	for _, sum := range sums {
		if sum != nil { // An earlier epoch may have committed the first chunks.
			optim.Scale(dtype, sum.Data, factor)
		}
	}
}

// answerNormRequests replies to those that can be answered, and reports whether any is left.
func (y *synchronous) answerNormRequests() bool {
	c := &y.clipping
	c.requests = slices.DeleteFunc(c.requests, func(request normRequest) bool {
		if y.members[request.from.position] != request.from {
			return true
		}
		reply := y.answerNormRequest(&request)
		if reply != nil {
			y.queue.reply(request.from, request.ticket, reply, nil)
		}
		return reply != nil
	})
	return len(c.requests) > 0
}

// mayMeasure leaves a step to its own members while any is present, since a newcomer may not know every key yet.
func (y *synchronous) mayMeasure(asker *member, step uint32) bool {
	counts := func(m *member) bool { return y.membership.Counts(m.position, step) }
	return counts(asker) || !slices.ContainsFunc(y.members, counts)
}

// firstUnclipped is the first round that may yet need a norm, if one is held or the queue is idle.
func (y *synchronous) firstUnclipped() protocol.Round {
	if held := y.clipping.held; held != nil {
		return held.Round
	}
	var firsts []protocol.Round
	for member := range y.members {
		firsts = append(firsts, y.tracker.Reach(member))
	}
	for _, open := range y.tracker.Pending() {
		firsts = append(firsts, open.Round)
	}
	return protocol.Round{Step: slices.MinFunc(firsts, protocol.Round.Compare).Step}
}

// answerNormRequest returns nil if the request must wait.
func (y *synchronous) answerNormRequest(r *normRequest) protocol.Message {
	c, bound := &y.clipping, r.Round.Next()
	committed := bound.Before(c.last.Next) || c.held != nil && r.Round.Before(c.held.Round) ||
		y.tracker.Sealed(bound, y.part.Chunks-1) && !y.queue.busy()
	switch {
	case r.hasNorm && committed:
		return new(protocol.Done)
	case r.hasNorm:
	case bound.Before(c.last.Next):
		return &protocol.Measured{Stage: protocol.Passed, Round: c.last.Next}
	case bound == c.last.Next:
		return &protocol.Measured{Stage: protocol.Clipped, Value: c.last.Norm}
	case c.held != nil && c.held.Round == r.Round && y.mayMeasure(r.from, r.Round.Step):
		return &protocol.Measured{Stage: protocol.Waiting, Value: c.squares}
	case committed:
		return &protocol.Measured{Stage: protocol.Empty, Round: y.firstUnclipped()}
	}
	if cause := y.stranding(bound); cause != nil {
		return &protocol.Done{Refusal: cause}
	}
	return nil
}
