package shard

import (
	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// A round of rows, or of staged pushes, closes all at once.

// skippers counts the members that gave a round zeros, and so count towards its mean.
func (y *synchronous) skippers(open *round) (skippers int) {
	for member := range y.members {
		if y.membership.Counts(member, open.Step) && open.State.heldFrom(member) == nil {
			skippers++
		}
	}
	return skippers
}

// closeWhole queues a round of whole pushes, which waits in its turn until all of them are decided.
func (y *synchronous) closeWhole(open *round) {
	s, skippers := &open.State, y.skippers(open)
	if y.replicated() {
		y.commitWhole(open, skippers)
		return
	}
	y.queue.exclusive(func() bool {
		pushes, decided := s.counted()
		if !decided || len(pushes) > 0 && !y.applyWhole(open, pushes, skippers+len(pushes)) {
			return false
		}
		s.release()
		s.applied()
		return true
	}, s.release)
}

// commitWhole makes one transaction of a round, so that a new epoch finds all of it committed or none.
func (y *synchronous) commitWhole(open *round, skippers int) {
	s := &open.State
	t := &transaction{done: func(refusal error) {
		y.refuse(open, refusal)
		s.applied()
	}}
	release := func() {
		s.release()
		t.release()
	}
	y.queue.exclusive(func() bool {
		if t.round == nil {
			pushes, decided := s.counted()
			if !decided {
				return false
			}
			if len(pushes) == 0 {
				release()
				s.applied()
				return true
			}
			t.rowUpdate = y.newRowUpdate(open, pushes, skippers+len(pushes))
			if !s.byRows {
				y.eachGradient(open, pushes, func(_ int, gradient *buffer.Buffer) { t.gradients = append(t.gradients, gradient) })
			}
		}
		if y.failed || !y.queue.transact(t) {
			return false
		}
		release()
		return true
	}, release)
}

func (y *synchronous) newRowUpdate(open *round, pushes []*push, contributors int) rowUpdate {
	u := rowUpdate{origin: origin{round: open}, number: open.Round, rule: open.State.rule, contributors: contributors}
	if open.State.byRows {
		u.pushes = rowsOf(pushes)
	}
	return u
}

// applyWhole returns false while it waits for a vote.
func (y *synchronous) applyWhole(open *round, pushes []*push, contributors int) bool {
	if open.State.byRows {
		u := y.newRowUpdate(open, pushes, contributors)
		done, refusal := y.queue.applyRows(&u)
		y.refuse(open, refusal)
		return done
	}
	y.eachGradient(open, pushes, func(chunk int, gradient *buffer.Buffer) {
		y.queue.apply(y.newUpdate(open, chunk, gradient, contributors))
	})
	return true
}

// eachGradient hands on each chunk of a round of whole pushes, unless the shard fails.
func (y *synchronous) eachGradient(open *round, pushes []*push, take func(chunk int, gradient *buffer.Buffer)) {
	s := &open.State
	y.foldHeld(open)
	for chunk := 0; chunk < y.part.Chunks && !y.failed; chunk++ {
		var gradient *buffer.Buffer
		if y.foldsAtClose(s) {
			gradient = y.reduce(s.rule.op, pushes, chunk)
		} else {
			gradient = y.takeSum(s, chunk, len(pushes))
		}
		if gradient != nil {
			take(chunk, gradient)
		}
	}
}

// reduce combines one chunk of every push, in rank order. It returns nil if the shard has failed.
func (y *synchronous) reduce(op reduce.Op, pushes []*push, chunk int) *buffer.Buffer {
	sources := make([][]byte, len(pushes))
	for i, p := range pushes {
		var wide *buffer.Buffer
		y.fold(&wide, chunk, &p.chunks[chunk], nil)
		p.chunks[chunk] = heldChunk{wide, protocol.Widened}
		if y.failed {
			return nil
		}
		sources[i] = wide.Data
	}
	reduce.Fold(op, y.layout.Spec.DType.Accumulator(), sources[0], sources)
	reduced := pushes[0].chunks[chunk].Buffer
	pushes[0].chunks[chunk] = heldChunk{}
	return reduced
}
