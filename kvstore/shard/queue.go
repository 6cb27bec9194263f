package shard

import (
	"fmt"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/observe/trace"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// origin is what an update came from: a round, or else the unit of a member's asynchronous pushes with the given number.
type origin struct {
	round  *round
	sender *member
	unit   uint64
	turn   uint64 // of the push that has the unit
}

func (o origin) applied() {
	if o.round != nil {
		o.round.State.applied()
	} else {
		o.sender.applied(o.unit)
	}
}

// update changes one chunk. Its gradient is of the accumulator's type.
type update struct {
	origin
	chunk        int
	gradient     *buffer.Buffer
	rule         rule
	contributors int
	// refusal takes the place of the gradient in a replicated shard, which commits that too.
	refusal error
}

// task is an update of one chunk or, if try is set, work that has the whole shard to itself.
type task struct {
	update update
	// try returns false while the task waits for another part. drop, if set, frees a task that will never finish.
	try  func() bool
	drop func()
}

// queue applies a shard's updates and serves its requests, in order. Most run at once. A task waits only for
// the server's program, for the disk, or for a word from the key's coordinator.
type queue struct {
	*scope
	adds bool // a gradient that has no optimizer is added to the weights

	tasks    []task
	offered  map[int]*Offer // by chunk
	vote     vote
	ballots  ballots
	proposed proposals
	fetch    table.Fetch // for the oldest task
	// loading is that of a shard with one copy. A replicated one has it in its ledger.
	loading bool
}

// clear reports whether nothing that is queued comes before an update of a range of chunks.
func (q *queue) clear(first, last int) bool {
	return len(q.tasks) == 0 && (len(q.offered) == 0 || first == last && q.offered[first] == nil)
}

// settled reports whether a range of chunks has had every update that was queued.
func (q *queue) settled(first, last int) bool {
	return q.clear(first, last) && q.proposed.spare(first, last)
}

func (q *queue) submit(u update) {
	if q.clear(u.chunk, u.chunk) {
		q.apply(u)
	} else {
		q.tasks = append(q.tasks, task{update: u})
	}
}

func (q *queue) idle() bool { return len(q.tasks) == 0 && len(q.offered) == 0 }

// busy reports whether anything is queued, or has yet to commit.
func (q *queue) busy() bool { return !q.idle() || !q.proposed.none() }

// exclusive queues work on the whole shard.
func (q *queue) exclusive(try func() bool, drop func()) {
	if !q.idle() || !try() {
		q.tasks = append(q.tasks, task{try: try, drop: drop})
	}
}

// run does what can now be done. An update may overtake those of other chunks, and nothing overtakes other work.
func (q *queue) run() {
	kept, blocked := q.tasks[:0], false
	for _, next := range q.tasks {
		switch {
		case blocked || q.failed:
		case next.try != nil:
			blocked = len(kept) > 0 || len(q.offered) > 0 || !next.try()
			if !blocked {
				continue
			}
		case q.offered[next.update.chunk] == nil:
			q.apply(next.update)
			continue
		}
		kept = append(kept, next)
	}
	clear(q.tasks[len(kept):])
	q.tasks = kept
}

func (q *queue) beginSpan(name string, of origin) *trace.Span {
	span := q.group.Trace.Begin(trace.Updates, q.layout.Name, name)
	if of.round != nil {
		return span.Round(of.round.Step, of.round.Turn)
	}
	return span.From(q.node(of.sender.position))
}

func (q *queue) programmed(r *rule) bool {
	return q.group.Programmed && r.optimizer == nil && !q.layout.IsReduction()
}

// apply makes an update whose turn has come.
func (q *queue) apply(u update) {
	switch {
	case q.replicated():
		q.proposeUpdate(u)
	case q.programmed(&u.rule):
		q.offer(u)
	default:
		q.precedeUpdate(&u)
		if q.check(q.updateChunk(u.chunk, u.gradient, &u.rule, q.how(&u.rule, u.contributors), q.beginSpan("update", u.origin))) {
			u.applied()
		}
	}
}

func (q *queue) how(given *rule, contributors int) storage.Rule {
	return storage.Rule{Optimizer: given.optimizer, Adds: q.adds, Contributors: contributors}
}

// reject fails an asynchronous push, unless refusal is nil.
func (q *queue) reject(of origin, refusal error) {
	if refusal != nil {
		q.tell(of.sender, &protocol.Rejected{Released: of.unit, Cause: refusal})
	}
}

func (q *queue) offer(u update) {
	weights, err := q.dense.Weights(u.chunk)
	offer := &Offer{Gradient: u.gradient, Weights: weights, Sender: -1, update: u}
	offer.Offset, _ = q.layout.Grid.Span(q.part.First + u.chunk)
	if u.round == nil {
		offer.Sender = u.sender.position
	}
	if q.offered == nil {
		q.offered = map[int]*Offer{}
	}
	q.offered[u.chunk] = offer
	if q.check(err) {
		q.effects.Offers = append(q.effects.Offers, offer)
	}
}

// BeginSpan starts the span of the program's work on one of the shard's offers.
func (s *Shard) BeginSpan(offer *Offer) *trace.Span {
	u := &offer.update
	return s.queue.beginSpan("updater", u.origin).Chunk(s.part.First + u.chunk).Bytes(len(u.gradient.Data))
}

func (q *queue) takeBack(offer *Offer) {
	delete(q.offered, offer.update.chunk)
	offer.Weights.Release()
	q.precedeUpdate(&offer.update)
	if q.check(q.dense.Replace(offer.update.chunk, offer.Gradient)) {
		offer.update.applied()
	}
}

// request serves a request for stored state in its turn.
func (q *queue) request(from *member, ticket uint64, request protocol.Message) {
	if q.replicated() && protocol.IsWrite(request) {
		q.write(from, ticket, request)
		return
	}
	if q.busy() || q.tiered() {
		request = protocol.Clone(request)
	}
	q.exclusive(func() bool {
		if !q.proposed.none() || !q.hasRequested(request) {
			return false
		}
		replied := false
		reply := func(message protocol.Message, memory *buffer.Buffer) {
			replied = true
			q.reply(from, ticket, message, memory)
		}
		if q.check(q.serve(request, &q.loading, reply)) && !replied {
			reply(new(protocol.Done), nil)
		}
		return true
	}, nil)
}

func (q *queue) reply(to *member, ticket uint64, message protocol.Message, memory *buffer.Buffer) {
	if ticket == 0 || q.members[to.position] != to {
		memory.Release()
		return
	}
	q.effects.Sends = append(q.effects.Sends, Send{To: to.position, Ticket: ticket, Message: message, Memory: memory})
}

// rowUpdate changes rows by the sum of some pushes, in their order.
type rowUpdate struct {
	origin
	// number is the same on every part of the key, and grows from one update to the next.
	number       protocol.Round
	pushes       []*storage.RowPush
	rule         rule
	contributors int
}

// applyRows is for a task that has the whole shard. It returns false while it waits for the disk or for votes.
// A refusal means that no row has changed on any part, and is returned on one part at least.
func (q *queue) applyRows(u *rowUpdate) (done bool, refusal error) {
	if q.programmed(&u.rule) {
		return true, q.refusal(u, status.Errorf(status.Argument, "its program's updater takes whole values, not rows; call set_optimizer for this key"))
	}
	if !q.vote.cast && !q.hasPushed(u.pushes) {
		return false, nil
	}
	rule := q.how(&u.rule, u.contributors)
	if q.layout.MayRefuse() {
		return q.applyRowsByVote(u, rule)
	}
	sum := &q.group.rowSum
	span := q.beginSpan("update rows", u.origin)
	sum.Sum(q.layout.Form, u.pushes)
	if q.tiered() {
		if err := q.table.FitsDisk(sum, rule); err != nil {
			span.End(err)
			q.table.Skip()
			return true, q.refusal(u, err)
		}
	}
	err := q.updateRows(sum, rule, span)
	if len(q.layout.Parts) > 1 && (q.table == nil || !q.layout.Table.Budgeted()) {
		// Memory has run out, and the other parts have gone ahead.
		q.check(err)
		return true, nil
	}
	return true, q.refusal(u, err)
}

func (q *queue) refusal(u *rowUpdate, cause error) error {
	return refusalOf(q.group.Server, q.layout, u.round == nil, cause)
}

func refusalOf(server string, key *protocol.Layout, async bool, cause error) error {
	switch {
	case cause == nil:
		return nil
	case async:
		return fmt.Errorf("%s refused this push of key %s: %w", server, key.Name, cause)
	}
	return fmt.Errorf("%s refused an earlier round of key %s: %w", server, key.Name, cause)
}

func (q *queue) free() {
	for _, waiting := range q.tasks {
		waiting.update.gradient.Release()
		if waiting.drop != nil {
			waiting.drop()
		}
	}
	for _, offer := range q.offered {
		offer.Gradient.Release()
		offer.Weights.Release()
	}
	q.tasks, q.offered = nil, nil
}
