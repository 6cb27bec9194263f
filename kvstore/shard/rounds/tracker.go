// Package rounds decides when a shard's synchronous rounds close. It is pure logic, and counts chunks from the shard's first.
//
// Each member has a position: the next chunk that it could still contribute. The least of them is the frontier.
// Everything before the frontier is complete, because every member has contributed to it or skipped it.
// So a round closes chunk by chunk, while its later chunks are still arriving.
package rounds

import (
	"math"
	"slices"

	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

type position struct {
	protocol.Round
	chunk int
}

var nowhere = position{Round: protocol.Round{Step: math.MaxUint32, Turn: math.MaxUint64}}

func (p position) before(other position) bool {
	return p.Before(other.Round) || p.Round == other.Round && p.chunk < other.chunk
}

// Open is a round that has begun and not closed, with its owner's state.
type Open[T any] struct {
	protocol.Round
	// Failure, once set, makes the round change nothing.
	Failure error
	// Whole is set for a round whose chunks all close at once, and which is given no Seal.
	Whole  bool
	State  T
	sealed int
}

// IsSealed reports whether a chunk takes no more contributions.
func (o *Open[T]) IsSealed(chunk int) bool { return chunk < o.sealed }

// Sink takes a tracker's decisions, in order.
type Sink[T any] interface {
	// Seal says that no more will be contributed to a chunk of a round that has not failed.
	Seal(round *Open[T], chunk int)
	// Close follows a round's last Seal. For a failed round it comes instead, once every earlier round has closed.
	Close(round *Open[T])
}

type member struct {
	next position
	// hold keeps later rounds from changing the chunks that the member has yet to read.
	hold position
}

// Tracker is one shard's rounds.
type Tracker[T any] struct {
	chunks     int
	members    []member
	membership *Membership
	floor      protocol.Round // follows the last round that failed; every member counts as past those before it
	resumed    position       // all before it was sealed by an earlier tracker
	open       []*Open[T]
	frontier   position // as of the last Advance
}

// NewTracker makes a tracker with no open round.
func NewTracker[T any](chunks int, membership *Membership) Tracker[T] {
	t := Tracker[T]{chunks: chunks, members: make([]member, len(membership.from)), membership: membership}
	for i := range t.members {
		t.Forget(i)
	}
	return t
}

// Resume takes over from a tracker that had closed the rounds before next, and sealed so many chunks of that one.
// Members may contribute all of those again.
func (t *Tracker[T]) Resume(next protocol.Round, sealed int) {
	t.floor = next
	t.resumed = position{next, sealed}
	t.membership.Begin(next.Step)
}

var errUncounted = wire.Malformed("a member pushed to a step that it has not joined")

// Contribute records a member's chunk, and returns the round to add it to, or nil if that has failed.
func (t *Tracker[T]) Contribute(from int, round protocol.Round, chunk int) (*Open[T], error) {
	next := &t.members[from].next
	if !t.membership.Counts(from, round.Step) {
		return nil, errUncounted
	}
	if given := (position{round, chunk}); given != *next && (chunk > 0 || next.chunk > 0 || given.before(*next)) {
		return nil, wire.Malformed("chunk %d of round %v came when chunk %d of round %v was due", chunk, round, next.chunk, next.Round)
	}
	*next = position{round, chunk + 1}
	if next.chunk == t.chunks {
		*next = position{Round: round.Next()}
	}
	return t.find(round), nil
}

// ContributeWhole is Contribute for all of a round's chunks at once.
func (t *Tracker[T]) ContributeWhole(from int, round protocol.Round) (*Open[T], error) {
	open, err := t.Contribute(from, round, 0)
	if err == nil {
		t.members[from].next = position{Round: round.Next()}
	}
	if open != nil {
		open.Whole = true
	}
	return open, err
}

// Forget clears a departed member's position, for its replacement.
func (t *Tracker[T]) Forget(leaver int) { t.members[leaver] = member{hold: nowhere} }

// find opens the round if need be. It returns nil for one that has failed.
func (t *Tracker[T]) find(round protocol.Round) *Open[T] {
	t.membership.Begin(round.Step)
	if round.Before(t.floor) {
		return nil
	}
	index, found := slices.BinarySearchFunc(t.open, round, func(open *Open[T], round protocol.Round) int { return open.Compare(round) })
	if !found {
		t.open = slices.Insert(t.open, index, &Open[T]{Round: round})
		if round == t.resumed.Round {
			t.open[index].sealed = t.resumed.chunk
		}
	}
	if t.open[index].Failure != nil {
		return nil
	}
	return t.open[index]
}

// Hold says that a member is reading the value left by the rounds before bound, and has yet to read from chunk on.
// The reader with the least bound is held up by no other, so holds cannot deadlock. An absent member holds nothing up.
func (t *Tracker[T]) Hold(reader int, bound protocol.Round, chunk int) {
	if t.membership.Present(reader) {
		t.members[reader].hold = position{bound, chunk}
	}
}

// Unhold ends Hold.
func (t *Tracker[T]) Unhold(reader int) { t.members[reader].hold = nowhere }

// reach is the first chunk that a member has neither contributed nor skipped. The end of its step skips no push
// that it has begun.
func (t *Tracker[T]) reach(of int) position {
	if !t.membership.Present(of) {
		return nowhere
	}
	next, passed := t.members[of].next, position{Round: t.floor}
	if next.chunk == 0 {
		passed.Round = protocol.Later(t.floor, protocol.Round{Step: t.membership.ended[of]})
	}
	if passed.before(next) {
		return next
	}
	return passed
}

// Reach is the first round that a member has neither finished nor skipped.
func (t *Tracker[T]) Reach(of int) protocol.Round { return t.reach(of).Round }

// Progress counts the chunks of a round that a member has contributed or skipped.
func (t *Tracker[T]) Progress(of int, round protocol.Round) int {
	switch reached := t.reach(of); {
	case round.Before(reached.Round):
		return t.chunks
	case round == reached.Round:
		return reached.chunk
	}
	return 0
}

func (t *Tracker[T]) findFrontier() {
	t.frontier = nowhere
	for i := range t.members {
		for _, limit := range [...]position{t.reach(i), t.members[i].hold} {
			if limit.before(t.frontier) {
				t.frontier = limit
			}
		}
	}
	for _, open := range t.open {
		if open.Whole && open.Round == t.frontier.Round {
			t.frontier.chunk = 0
		}
	}
}

// Advance gives sink all that has become complete. Call it after any change, also of the membership.
func (t *Tracker[T]) Advance(sink Sink[T]) {
	t.findFrontier()
	for len(t.open) > 0 && !t.frontier.Before(t.open[0].Round) {
		oldest := t.open[0]
		if oldest.Failure != nil {
			t.floor = oldest.Next()
			t.findFrontier()
		}
		for ; oldest.Failure == nil && oldest.sealed < t.chunks; oldest.sealed++ {
			if !(position{oldest.Round, oldest.sealed}).before(t.frontier) {
				return
			}
			if oldest.Whole {
				break
			}
			sink.Seal(oldest, oldest.sealed)
		}
		t.open = slices.Delete(t.open, 0, 1)
		sink.Close(oldest)
	}
}

// Sealed reports whether a chunk has been sealed in every round before bound.
func (t *Tracker[T]) Sealed(bound protocol.Round, chunk int) bool {
	if bound.Turn == 0 {
		return !t.frontier.Before(bound)
	}
	return (position{protocol.Round{Step: bound.Step, Turn: bound.Turn - 1}, chunk}).before(t.frontier)
}

// Pending lists the open rounds, oldest first, until the next change.
func (t *Tracker[T]) Pending() []*Open[T] { return t.open }
