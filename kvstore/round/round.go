// Package round decides when a shard's synchronous rounds close. It is pure logic.
//
// Each member has a place: the next chunk that it could still contribute. The least of them is the frontier, and
// everything before the frontier is complete, because every member has either contributed to it or skipped it.
// So a round closes chunk by chunk, while its later chunks are still arriving.
package round

import (
	"cmp"
	"math"
	"slices"

	"github.com/gradwire/gradwire/core/wire"
)

// Round is a worker's Turn-th push of a key, from 0, within its Step.
type Round struct {
	Step uint32
	Turn uint64
}

// Next is the round after r in the same step.
func (r Round) Next() Round { return Round{r.Step, r.Turn + 1} }

// Compare orders rounds by step, then turn.
func (r Round) Compare(other Round) int {
	if r.Step != other.Step {
		return cmp.Compare(r.Step, other.Step)
	}
	return cmp.Compare(r.Turn, other.Turn)
}

// Before reports whether r is the earlier.
func (r Round) Before(other Round) bool { return r.Compare(other) < 0 }

// Later returns the later of two rounds.
func Later(a, b Round) Round {
	if a.Before(b) {
		return b
	}
	return a
}

type place struct {
	Round
	chunk int
}

var nowhere = place{Round: Round{math.MaxUint32, math.MaxUint64}}

func (p place) before(other place) bool {
	return p.Before(other.Round) || p.Round == other.Round && p.chunk < other.chunk
}

// Open is a round that has begun and not closed, with its owner's state.
type Open[T any] struct {
	Round
	// Failure, once set, makes the round change nothing.
	Failure error
	// Whole is set for a round whose chunks all close at once, and which is given no Seal.
	Whole  bool
	State  T
	sealed int
	// leavers has, for each member that departed while the round was open, the chunks that it had contributed or skipped.
	leavers []int
}

// Sink takes a ledger's decisions, in order.
type Sink[T any] interface {
	// Seal says that no more will be contributed to a chunk of a round that has not failed.
	Seal(round *Open[T], chunk int)
	// Close follows a round's last Seal. For a failed round it comes instead, once every earlier round has closed.
	Close(round *Open[T])
}

type member struct {
	next place
	// hold keeps later rounds from changing the chunks that the member has yet to read.
	hold place
}

// Ledger is one shard's rounds.
type Ledger[T any] struct {
	chunks  int
	members []member
	roll    *Roll
	floor   Round // every member counts as past the rounds before it, the last of which failed
	open    []*Open[T]
	// frontier is as of the last Advance.
	frontier place
}

// New makes a ledger.
func New[T any](chunks int, roll *Roll) Ledger[T] {
	ledger := Ledger[T]{chunks: chunks, members: make([]member, roll.Members()), roll: roll}
	for i := range ledger.members {
		ledger.members[i].hold = nowhere
	}
	return ledger
}

// Contribute records a member's chunk, and returns the round to add it to, or nil if that has failed.
func (l *Ledger[T]) Contribute(from int, round Round, chunk int) (*Open[T], error) {
	next := &l.members[from].next
	if !l.roll.Counts(from, round.Step) {
		return nil, errUncounted
	}
	if given := (place{round, chunk}); given != *next && (chunk > 0 || next.chunk > 0 || given.before(*next)) {
		return nil, wire.Malformed("chunk %d of round %v came when chunk %d of round %v was due", chunk, round, next.chunk, next.Round)
	}
	if *next = (place{round, chunk + 1}); next.chunk == l.chunks {
		*next = place{Round: round.Next()}
	}
	if open := l.find(round); open != nil && open.Failure == nil {
		return open, nil
	}
	return nil, nil
}

// ContributeWhole is Contribute for all of a round's chunks at once.
func (l *Ledger[T]) ContributeWhole(from int, round Round) (*Open[T], error) {
	next := &l.members[from].next
	if !l.roll.Counts(from, round.Step) {
		return nil, errUncounted
	}
	if next.chunk > 0 || round.Before(next.Round) {
		return nil, wire.Malformed("all of round %v came when chunk %d of round %v was due", round, next.chunk, next.Round)
	}
	*next = place{Round: round.Next()}
	if open := l.find(round); open != nil && open.Failure == nil {
		open.Whole = true
		return open, nil
	}
	return nil, nil
}

// Forfeit records that a member has nothing for a round, which therefore fails.
func (l *Ledger[T]) Forfeit(from int, round Round, failure error) error {
	open, err := l.ContributeWhole(from, round)
	if open != nil {
		open.Failure = failure
	}
	return err
}

var errUncounted = wire.Malformed("a member pushed to a step that it has not joined")

// Forget lets the rounds close without a member. What it has contributed still counts.
func (l *Ledger[T]) Forget(leaver int) {
	reached := l.reach(leaver)
	for _, open := range l.open {
		switch {
		case !l.roll.Counts(leaver, open.Step):
		case open.Before(reached.Round):
			open.leavers = append(open.leavers, l.chunks)
		case open.Round == reached.Round:
			open.leavers = append(open.leavers, reached.chunk)
		}
	}
	l.members[leaver] = member{hold: nowhere}
}

// Contributors counts the members whose values are in a chunk that is being sealed. One that skipped it gave zeros.
func (l *Ledger[T]) Contributors(open *Open[T], chunk int) (count int) {
	for member := range l.members {
		if l.roll.Counts(member, open.Step) {
			count++
		}
	}
	for _, chunks := range open.leavers {
		if chunk < chunks {
			count++
		}
	}
	return count
}

func (l *Ledger[T]) find(round Round) *Open[T] {
	l.roll.latest = max(l.roll.latest, round.Step)
	if round.Before(l.floor) {
		return nil
	}
	index, found := slices.BinarySearchFunc(l.open, round, func(open *Open[T], round Round) int { return open.Compare(round) })
	if !found {
		l.open = slices.Insert(l.open, index, &Open[T]{Round: round})
	}
	return l.open[index]
}

// Hold says that a member is reading the value left by the rounds before bound, and has yet to read from chunk on.
// The reader with the least bound is held up by no other, so holds cannot deadlock. An absent member holds nothing up.
func (l *Ledger[T]) Hold(reader int, bound Round, chunk int) {
	if l.roll.Present(reader) {
		l.members[reader].hold = place{bound, chunk}
	}
}

// Unhold ends Hold.
func (l *Ledger[T]) Unhold(reader int) { l.members[reader].hold = nowhere }

func (l *Ledger[T]) reach(of int) place {
	if !l.roll.Present(of) {
		return nowhere
	}
	passed := place{Round: Later(l.floor, Round{Step: l.roll.ended[of]})}
	if next := l.members[of].next; passed.before(next) {
		return next
	}
	return passed
}

// Reach is the first round that a member has neither finished nor skipped.
func (l *Ledger[T]) Reach(of int) Round { return l.reach(of).Round }

func (l *Ledger[T]) findFrontier() {
	l.frontier = nowhere
	for i := range l.members {
		for _, limit := range [...]place{l.reach(i), l.members[i].hold} {
			if limit.before(l.frontier) {
				l.frontier = limit
			}
		}
	}
	for _, open := range l.open {
		if open.Whole && open.Round == l.frontier.Round {
			l.frontier.chunk = 0
		}
	}
}

// Advance gives sink all that has become complete. Call it after any change.
func (l *Ledger[T]) Advance(sink Sink[T]) {
	l.findFrontier()
	for len(l.open) > 0 && !l.frontier.Before(l.open[0].Round) {
		oldest := l.open[0]
		if oldest.Failure != nil {
			l.floor = oldest.Next()
			l.findFrontier()
		}
		for ; oldest.Failure == nil && oldest.sealed < l.chunks; oldest.sealed++ {
			if !(place{oldest.Round, oldest.sealed}).before(l.frontier) {
				return
			}
			if oldest.Whole {
				break
			}
			sink.Seal(oldest, oldest.sealed)
		}
		l.open = slices.Delete(l.open, 0, 1)
		sink.Close(oldest)
	}
}

// Sealed reports whether a chunk has been sealed in every round before bound.
func (l *Ledger[T]) Sealed(bound Round, chunk int) bool {
	if bound.Turn == 0 {
		return !l.frontier.Before(bound)
	}
	return (place{Round{bound.Step, bound.Turn - 1}, chunk}).before(l.frontier)
}

// Pending lists the open rounds, oldest first, until the next change.
func (l *Ledger[T]) Pending() []*Open[T] { return l.open }
