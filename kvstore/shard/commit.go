package shard

import (
	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage"
)

// A replicated shard changes nothing itself. Where a shard with one copy would, it proposes a record, and goes on
// once that has been applied to its Copy. So no credit, value or reply rests on what a backup lacks.

// wholePart stands for every chunk.
const wholePart = -1

// proposals are a shard's records that have yet to commit.
type proposals struct {
	oldestFirst fifo.Queue[proposal]
	// They are counted by the chunk that they change, or else as whole.
	byChunk []int
	whole   int
}

type proposal struct {
	chunk int
	then  func(refusal error) // or nil
}

func (p *proposals) none() bool { return p.oldestFirst.Len() == 0 }

// spare reports whether none of them changes a range of chunks.
func (p *proposals) spare(first, last int) bool {
	return p.none() || first == last && p.whole == 0 && p.byChunk[first] == 0
}

func (p *proposals) count(chunk, change int) {
	if chunk == wholePart {
		p.whole += change
	} else {
		p.byChunk[chunk] += change
	}
}

// propose takes the record's buffers.
func (q *queue) propose(record Record, chunk int, then func(refusal error)) {
	q.effects.Records = append(q.effects.Records, record)
	q.proposed.oldestFirst.Push(proposal{chunk, then})
	q.proposed.count(chunk, 1)
}

// proposeMessage is for a record with no gradient.
func (q *queue) proposeMessage(message protocol.Message, then func(refusal error)) {
	if record, err := NewRecord(q.group.Pool, message); q.check(err) {
		q.propose(record, wholePart, then)
	}
}

func (q *queue) committed(refusal error) {
	oldest := q.proposed.oldestFirst.Pop()
	q.proposed.count(oldest.chunk, -1)
	if oldest.then != nil {
		oldest.then(refusal)
	}
}

// afterCommits runs then in its turn, once all that was queued before has committed.
func (q *queue) afterCommits(then func()) {
	q.exclusive(func() bool {
		if q.proposed.none() {
			then()
			return true
		}
		return false
	}, nil)
}

func (q *queue) change(of origin, given *rule, contributors int) protocol.Change {
	change := protocol.Change{Rule: given.encode(), Contributors: contributors}
	if of.round != nil {
		change.Origin.Round = of.round.Round
		change.Clipping = of.round.State.clipping
	} else {
		change.Origin = protocol.Origin{Async: true, Round: protocol.Round{Turn: of.turn}, Session: of.sender.session(), Head: of.sender.progress.head}
	}
	return change
}

// proposeUpdate is apply for a replicated shard. An update with no gradient has been refused.
func (q *queue) proposeUpdate(u update) {
	message := protocol.Update{Change: q.change(u.origin, &u.rule, u.contributors), Index: u.chunk}
	var record Record
	if u.gradient != nil {
		record.Payload = []*buffer.Buffer{u.gradient}
	} else {
		message.Refusal = u.refusal
	}
	record.Meta, _ = protocol.Marshal(&message)
	of := u.origin
	q.propose(record, u.chunk, func(refusal error) {
		q.reject(of, refusal)
		of.applied()
	})
}

// write commits a request, unless an earlier epoch has.
func (q *queue) write(from *member, ticket uint64, request protocol.Message) {
	reply := func(refusal error) { q.reply(from, ticket, &protocol.Done{Refusal: refusal}, nil) }
	if mark := q.copy.ledger.markOf(from.session()); ticket <= mark.Ticket {
		q.afterCommits(func() { reply(refusalAmong(mark.Writes, ticket)) })
		return
	}
	record, err := NewRecord(q.group.Pool, &protocol.Write{Session: from.session(), Ticket: ticket, Request: request})
	if q.check(err) {
		if q.tiered() {
			request = protocol.Clone(request)
		}
		q.exclusive(func() bool {
			if !q.hasRequested(request) {
				return false
			}
			q.propose(record, wholePart, reply)
			return true
		}, record.Release)
	}
}

// transaction is an update of a whole part. It has pushes of rows, or else a gradient for each chunk.
type transaction struct {
	rowUpdate
	gradients []*buffer.Buffer
	// refusal is set if it is to change nothing.
	refusal error
	// done follows its commit. A refusal reaches it on one part at least.
	done     func(refusal error)
	prepared bool
}

func (t *transaction) release() {
	for _, gradient := range t.gradients {
		gradient.Release()
	}
	t.gradients = nil
}

// transact is for a task that has the whole shard. It returns true once the transaction needs only to commit.
func (q *queue) transact(t *transaction) bool {
	id := protocol.TransactionID{Epoch: q.group.Epoch, Number: t.number}
	switch outcome := q.vote.outcome; {
	case !q.layout.Voted(&q.group.GroupSpec):
		if !q.hasPushed(t.pushes) {
			return false
		}
		q.propose(q.recordOf(t, protocol.TransactionID{}), wholePart, t.done)
		return true
	case outcome != nil:
		q.vote = vote{}
		q.proposeMessage(&protocol.Decision{ID: id, Outcome: *outcome}, t.done)
		return true
	case !t.prepared && (q.proposed.none() || !q.layout.MayRefuse()) && q.hasPushed(t.pushes): // A table's room depends on every earlier record.
		t.prepared = true
		q.propose(q.recordOf(t, id), wholePart, func(error) {
			q.vote.cast = true
			q.sendToPart(coordinator, &protocol.Ballot{Part: q.index, Round: t.number, Refusal: t.refusal})
		})
	}
	return false
}

// recordOf sums a transaction's rows, and refuses it if they do not fit a table that votes on that.
func (q *queue) recordOf(t *transaction, id protocol.TransactionID) (record Record) {
	message := protocol.Transaction{Change: q.change(t.origin, &t.rule, t.contributors), ByRows: t.pushes != nil, ID: id}
	if message.ByRows && t.refusal == nil {
		message.Server = q.group.Server
		sum := &q.group.rowSum
		defer sum.Shrink()
		sum.Sum(q.layout.Form, t.pushes)
		switch rule := q.how(&t.rule, t.contributors); {
		case q.layout.MayRefuse():
			t.refusal = q.refusal(&t.rowUpdate, q.table.Fits(sum, rule))
		case q.tiered():
			t.refusal = q.refusal(&t.rowUpdate, q.table.FitsDisk(sum, rule))
		}
		var err error
		t.gradients, err = sum.Encode(q.group.Pool, q.layout.Form)
		q.check(err)
	}
	message.Refusal = t.refusal
	if t.refusal != nil {
		t.release()
	}
	record.Meta, _ = protocol.Marshal(&message)
	record.Payload, t.gradients = t.gradients, nil
	return record
}

func rowsOf(pushes []*push) (rows []*storage.RowPush) {
	for _, p := range pushes {
		rows = append(rows, &p.rows)
	}
	return rows
}
