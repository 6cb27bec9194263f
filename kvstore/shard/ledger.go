package shard

import (
	"cmp"
	"slices"

	"github.com/gradwire/gradwire/kvstore/protocol"
)

const (
	// rememberedFailures bounds the failed rounds that are announced again at each epoch.
	rememberedFailures = 64
	// rememberedRefusals is more than the pushes of one key that a member keeps.
	rememberedRefusals = 8
)

// ledger tells what has been committed from what is sent for the first time.
type ledger struct{ protocol.Ledger }

func appendRecent[T any](recent []T, item T, most int) []T {
	return append(recent[max(0, len(recent)+1-most):], item)
}

func (l *ledger) find(member int) (int, bool) {
	return slices.BinarySearchFunc(l.Marks, member, func(mark protocol.Mark, member int) int { return cmp.Compare(mark.Session.Member, member) })
}

// markOf is empty for a session that has committed nothing.
func (l *ledger) markOf(session protocol.Session) protocol.Mark {
	if at, found := l.find(session.Member); found && l.Marks[at].Session == session {
		return l.Marks[at]
	}
	return protocol.Mark{}
}

// mark returns a session's mark to be changed. That of a process which has been replaced is kept nowhere.
func (l *ledger) mark(session protocol.Session) *protocol.Mark {
	at, found := l.find(session.Member)
	switch {
	case !found:
		l.Marks = slices.Insert(l.Marks, at, protocol.Mark{Session: session})
	case l.Marks[at].Session.Incarnation < session.Incarnation:
		l.Marks[at] = protocol.Mark{Session: session}
	case l.Marks[at].Session.Incarnation > session.Incarnation:
		return new(protocol.Mark)
	}
	return &l.Marks[at]
}

// advance says that a change has reached the first done of the part's chunks.
func (l *ledger) advance(change *protocol.Change, done, chunks int, refusal error) {
	if change.Clipping != (protocol.Clipping{}) {
		l.Clipping = change.Clipping
	}
	switch round := change.Origin.Round; {
	case change.Origin.Async:
		mark := l.mark(change.Origin.Session)
		mark.Chunks = int(round.Turn)*chunks + done
		mark.Head = change.Origin.Head
		if refusal != nil && refusalAmong(mark.Pushes, round.Turn) == nil {
			mark.Pushes = appendRecent(mark.Pushes, protocol.Refused{Number: round.Turn, Cause: refusal}, rememberedRefusals)
		}
	case refusal != nil:
		l.fail(protocol.Failed{Round: round, Barriers: change.Rule.Barriers, Cause: refusal, Refused: true})
	case done < chunks:
		l.Next, l.Sealed = round, done
	default:
		l.Next, l.Sealed = round.Next(), 0
	}
}

func (l *ledger) fail(failed protocol.Failed) {
	l.Next, l.Sealed = failed.Round.Next(), 0
	l.Failed = appendRecent(l.Failed, failed, rememberedFailures)
}

func (l *ledger) wrote(write *protocol.Write, refusal error) {
	mark := l.mark(write.Session)
	mark.Ticket = write.Ticket
	if refusal != nil {
		mark.Writes = appendRecent(mark.Writes, protocol.Refused{Number: write.Ticket, Cause: refusal}, rememberedRefusals)
	}
}

func refusalAmong(recent []protocol.Refused, number uint64) error {
	if at := slices.IndexFunc(recent, func(refused protocol.Refused) bool { return refused.Number == number }); at >= 0 {
		return recent[at].Cause
	}
	return nil
}

// deposits are the pushes that closing members have left for rounds that are still open, by session and then round.
type deposits []deposit

type deposit struct {
	id      protocol.DepositID
	records []Record
	whole   bool
}

func (d *deposits) add(message *protocol.Deposit, record Record) {
	at, found := slices.BinarySearchFunc(*d, message.ID, func(held deposit, id protocol.DepositID) int {
		own := held.id.Session
		return cmp.Or(cmp.Compare(own.Member, id.Session.Member), cmp.Compare(own.Incarnation, id.Session.Incarnation), held.id.Round.Compare(id.Round))
	})
	if !found {
		*d = slices.Insert(*d, at, deposit{id: message.ID})
	}
	held := &(*d)[at]
	held.records = append(held.records, record)
	held.whole = message.Last
}

func (d *deposits) drop(unwanted func(protocol.DepositID) bool) {
	*d = slices.DeleteFunc(*d, func(held deposit) bool {
		drops := unwanted(held.id)
		for i := 0; drops && i < len(held.records); i++ {
			held.records[i].Release()
		}
		return drops
	})
}

func (d *deposits) records() (all []Record) {
	for _, held := range *d {
		all = append(all, held.records...)
	}
	return all
}
