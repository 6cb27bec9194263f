package shard

import (
	"slices"

	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// A replicated shard lives for one epoch, and begins with its Copy alone.
//
// A prepared transaction takes effect only through a Decision, and a part decides only after all have voted. So at a new
// epoch one that any part has decided ends alike on the rest. Any other has had no effect, and is dropped and pushed again.
// A member that has left cannot push again. Its deposit counts if every part has all of it, or is past its round.

// inquiry is the coordinator's poll of the parts. It makes one in an epoch at most.
type inquiry struct {
	begun     bool
	standings []*protocol.Standing
}

// Lead makes the shard that serves a copy for the group's epoch. Recover must be its first event, unless the copy is new.
func Lead(group *Group, of *Copy) *Shard {
	s := newShard(group, of.contents)
	s.copy = of
	s.filled = of.ledger.Filled
	s.queue.proposed.byChunk = make([]int, s.part.Chunks)
	return s
}

// handleReplication takes the events that only a replicated shard has, and that may come before it is filled.
func (s *Shard) handleReplication(from *member, event Event) (handled bool, err error) {
	switch body := event.Body.(type) {
	case Applied:
		s.queue.committed(body.Refusal)
	case Recover:
		s.recover()
	case Recovered:
		s.policy.restore()
	case Settle:
		s.queue.afterCommits(func() { s.effects.Settled++ })
	case *protocol.Doubt:
		s.poll()
	case *protocol.Poll:
		s.sendToPart(coordinator, s.standing())
	case *protocol.Standing:
		s.count(protocol.Clone(body).(*protocol.Standing))
	case *protocol.Resolution:
		s.resolve(body)
	case *protocol.Confirm:
		s.confirm(from, event.Ticket)
	case *protocol.Taken:
		if from.untaken.Len() > 0 {
			from.untaken.Pop()
			s.policy.moved(from)
		}
	case *protocol.Deposit:
		if body.ID.Session != from.session() || !isContribution(body.Message) {
			return true, wire.Malformed("a deposit for key %s is not its sender's push", s.layout.Name)
		}
		s.queue.proposeMessage(body, nil)
	case *protocol.Fill:
		return body.Index < s.filled, nil
	default:
		return false, nil
	}
	return true, nil
}

func isContribution(message protocol.Message) bool {
	switch message.(type) {
	case *protocol.Push, *protocol.PushRows, *protocol.Forfeit, *protocol.Skip:
		return true
	}
	return false
}

func (s *Shard) confirm(to *member, ticket uint64) {
	s.queue.afterCommits(func() { s.queue.reply(to, ticket, new(protocol.Done), nil) })
}

func (s *Shard) recover() {
	s.doubting = s.copy.prepared.Meta != nil || len(s.copy.deposits) > 0
	switch {
	case !s.doubting:
		s.resume()
	case s.layout.Voted(&s.group.GroupSpec):
		s.sendToPart(coordinator, &protocol.Doubt{Partition: s.part.Partition})
	default:
		s.resolve(&protocol.Resolution{Deposits: s.standing().Deposits})
	}
}

// standing leaves out the deposits of a member that has resumed, since it sends those pushes again itself.
func (s *Shard) standing() *protocol.Standing {
	standing := &protocol.Standing{Decided: s.copy.ledger.Decided, Next: s.copy.ledger.Next}
	for _, held := range s.copy.deposits {
		if held.whole && !s.group.Resumed[held.id.Session] {
			standing.Deposits = append(standing.Deposits, held.id)
		}
	}
	return standing
}

func (s *Shard) poll() {
	for part := 0; !s.inquiry.begun && part < len(s.layout.Parts); part++ {
		s.sendToPart(part, &protocol.Poll{Partition: s.part.Partition})
	}
	s.inquiry.begun = true
}

func (s *Shard) count(standing *protocol.Standing) {
	all := append(s.inquiry.standings, standing)
	if len(all) < len(s.layout.Parts) {
		s.inquiry.standings = all
		return
	}
	s.inquiry.standings = nil
	resolution := new(protocol.Resolution)
	for _, own := range all {
		if !slices.ContainsFunc(resolution.Decisions, func(other protocol.Decision) bool { return other.ID == own.Decided.ID }) {
			resolution.Decisions = append(resolution.Decisions, own.Decided)
		}
		for _, id := range own.Deposits {
			lacks := func(part *protocol.Standing) bool {
				return !id.Round.Before(part.Next) && !slices.Contains(part.Deposits, id)
			}
			if !slices.Contains(resolution.Deposits, id) && !slices.ContainsFunc(all, lacks) {
				resolution.Deposits = append(resolution.Deposits, id)
			}
		}
	}
	for part := range s.layout.Parts {
		s.sendToPart(part, resolution)
	}
}

func (s *Shard) resolve(resolution *protocol.Resolution) {
	if s.doubting {
		s.doubting = false
		s.queue.proposeMessage(resolution, func(error) { s.resume() })
	}
}

// resume opens the rounds after the last that was committed, with the pushes of those who have left.
// The shell has yet to tell the membership who those are, so their pushes are taken like any other.
func (s *Shard) resume() {
	s.effects.Resolved = true
	y, hasRounds := s.policy.(*synchronous)
	if !hasRounds {
		return
	}
	y.resume()
	var from *member
	for i, held := range s.copy.deposits {
		session := held.id.Session
		if from == nil || from.session() != session {
			from = s.newMember(session.Member)
			from.incarnation, from.deposited = session.Incarnation, true
		}
		for _, record := range held.records {
			message, err := record.Message()
			if !s.check(err) || !s.check(s.handle(from, Event{Body: message.(*protocol.Deposit).Message})) {
				return
			}
		}
		if last := i+1 == len(s.copy.deposits) || s.copy.deposits[i+1].id.Session != session; last && s.group.Elastic {
			y.tracker.Forget(session.Member)
		}
	}
}
