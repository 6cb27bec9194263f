package shard

import (
	"cmp"
	"slices"

	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage"
)

// A table with a budget may be full in one part and not in another. So before each update every part sends the key's
// coordinator a ballot, and waits for the outcome. The update is applied only if all have room for it.
// The parts of a replicated key vote in the same way on each transaction that they have prepared.

// coordinator is the part that counts a key's receipts and ballots.
const coordinator = 0

// vote is a part's side of the ballot in progress.
type vote struct {
	cast    bool
	outcome *protocol.Outcome
	sum     *storage.RowSum // The loop's own would not last until the outcome.
}

func (q *queue) applyRowsByVote(u *rowUpdate, rule storage.Rule) (done bool, refusal error) {
	v := &q.vote
	if !v.cast {
		v.cast = true
		v.sum = cmp.Or(v.sum, new(storage.RowSum))
		v.sum.Sum(q.layout.Form, u.pushes)
		q.sendToPart(coordinator, &protocol.Ballot{Part: q.index, Round: u.number, Refusal: q.refusal(u, q.table.Fits(v.sum, rule))})
	}
	outcome := v.outcome
	if outcome == nil {
		return false, nil
	}
	*v = vote{sum: v.sum}
	switch {
	case outcome.Apply:
		q.check(q.updateRows(v.sum, rule, q.beginSpan("update rows", u.origin)))
	case outcome.Refusal != nil:
		q.table.Skip()
	}
	if q.index != coordinator {
		return true, nil
	}
	return true, outcome.Refusal
}

// abstain tells the coordinator, in its turn, of a round that has failed here. Another part may be waiting to apply it.
func (q *queue) abstain(failed protocol.Round) {
	if q.layout.MayRefuse() {
		q.exclusive(func() bool {
			q.sendAbstention(failed)
			return true
		}, nil)
	}
}

func (q *queue) sendAbstention(failed protocol.Round) {
	q.sendToPart(coordinator, &protocol.Ballot{Part: q.index, Round: failed, Failed: true})
}

func (q *queue) handleVote(message any) error {
	switch message := message.(type) {
	case *protocol.Outcome:
		if q.vote.cast {
			q.vote.outcome = new(*message)
			return nil
		}
	case *protocol.Ballot:
		if q.index == coordinator && message.Part < len(q.layout.Parts) {
			q.ballots.count(q.scope, *message)
			return nil
		}
	}
	return wire.Malformed("a vote on key %s came out of turn", q.layout.Name)
}

// ballots are the votes that the coordinator has yet to decide on.
type ballots struct {
	// By part: the round after its latest ballot, and that ballot while the part waits for the outcome.
	passed  []protocol.Round
	waiting []*protocol.Ballot
}

func (b *ballots) count(s *scope, ballot protocol.Ballot) {
	if b.passed == nil {
		b.passed = make([]protocol.Round, len(s.layout.Parts))
		b.waiting = make([]*protocol.Ballot, len(s.layout.Parts))
	}
	b.passed[ballot.Part] = ballot.Round.Next()
	if !ballot.Failed {
		b.waiting[ballot.Part] = &ballot
	}
	// A round can be decided once every part has voted on it, or has gone past it.
	for {
		decidable := slices.MinFunc(b.passed, protocol.Round.Compare)
		at := slices.IndexFunc(b.waiting, func(cast *protocol.Ballot) bool { return cast != nil && cast.Round.Before(decidable) })
		if at < 0 {
			return
		}
		b.decide(s, b.waiting[at].Round)
	}
}

func (b *ballots) decide(s *scope, round protocol.Round) {
	outcome := &protocol.Outcome{Apply: true}
	for part, ballot := range b.waiting {
		if ballot == nil || ballot.Round != round {
			outcome.Apply = false
			continue
		}
		outcome.Apply = outcome.Apply && ballot.Refusal == nil
		outcome.Refusal = cmp.Or(outcome.Refusal, ballot.Refusal)
		b.waiting[part] = nil
		s.sendToPart(part, outcome)
	}
}
