package shard

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/observe/trace"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/shard/rounds"
)

// synchronous sums each round's pushes, and makes one update of them.
type synchronous struct {
	*scope
	queue      *queue
	membership *rounds.Membership
	tracker    rounds.Tracker[sum]
	clipping   clipping
}

func newSynchronous(s *scope, q *queue) *synchronous {
	membership := s.group.Membership
	if s.layout.IsReduction() && !s.group.Elastic {
		// All-reduces do not count steps, unless a replacement needs those to find its place.
		membership = rounds.NewMembership(len(s.members))
	}
	return &synchronous{scope: s, queue: q, membership: membership, tracker: rounds.NewTracker[sum](s.part.Chunks, membership)}
}

// forfeit is a round's failure, with the number of barriers that the member who caused it had begun.
type forfeit struct {
	error
	barriers uint64
}

var errDiscarded = errors.New("a load discarded the round")

// pushChunk adds a chunk to its round's sum, or holds it until lower ranks have added theirs.
func (y *synchronous) pushChunk(from *member, chunk int, pushed *protocol.Push) error {
	open, err := y.tracker.Contribute(from.position, pushed.Round, chunk)
	if err != nil {
		return err
	}
	if open != nil && chunk == 0 {
		y.agree(open, from, &from.rule, false)
	}
	ordered, live := y.group.Ordered(from.rule.codec != nil), open != nil && open.Failure == nil && !open.IsSealed(chunk)
	if live {
		open.State.span.Bytes(len(pushed.Data))
	}
	if live && ordered && !y.inTurn(from.position, pushed.Round, chunk) {
		y.holdChunk(open, from, chunk, pushed)
	} else {
		if live {
			y.accumulate(&open.State.chunks[chunk], chunk, pushed.Data, pushed.Encoding, from.rule.codec)
		}
		if ordered {
			from.credit.Released++
		}
	}
	if chunk == y.part.Chunks-1 {
		y.pushed(from, pushed.Round, open)
	}
	return nil
}

// inTurn reports whether every lower rank has contributed a chunk or skipped it. If so, what they gave has been added.
func (y *synchronous) inTurn(member int, of protocol.Round, chunk int) bool {
	for lower := range member {
		if y.tracker.Progress(lower, of) <= chunk {
			return false
		}
	}
	return true
}

func (y *synchronous) holdChunk(open *round, from *member, chunk int, pushed *protocol.Push) {
	if open.State.heldFrom(from.position) == nil {
		open.State.hold(&push{from: from, fate: counts, chunks: make([]heldChunk, y.part.Chunks)}, len(y.members))
	}
	open.State.held[from.position].chunks[chunk] = y.hold(pushed)
}

// pushed counts a push that has all arrived. open is nil if its round has failed, or closed in an earlier epoch.
func (y *synchronous) pushed(from *member, to protocol.Round, open *round) {
	from.pushes++
	from.kept = to.Next()
	if open == nil {
		from.credit.Closed++
		return
	}
	open.State.span.From(y.node(from.position))
	open.State.pushers = append(open.State.pushers, from)
}

func (y *synchronous) pushWhole(p *push) error {
	open, err := y.tracker.ContributeWhole(p.from.position, p.round)
	if err != nil {
		return err
	}
	y.pushed(p.from, p.round, open)
	if open == nil {
		p.release()
		return nil
	}
	y.agree(open, p.from, &p.rule, p.byRows)
	open.State.hold(p, len(y.members))
	open.State.span.Bytes(p.rows.Len() * y.layout.Width() * y.layout.Spec.DType.Accumulator().Size())
	for _, held := range p.chunks {
		open.State.span.Bytes(len(held.Data))
	}
	return nil
}

// decided only gives credit. A push that counts is added to its sum by advance, or when its round closes.
func (y *synchronous) decided(p *push) {
	if !p.byRows {
		p.from.credit.Released++
	}
}

// agree compares a push's rule with its round's. No chunk is sealed before every member's has been compared.
func (y *synchronous) agree(open *round, by *member, given *rule, byRows bool) {
	s := &open.State
	if !s.hasRule {
		*s = sum{rule: *given, hasRule: true, ruleOf: by.position, nonceOf: by.position, byRows: byRows, begun: y.now, pushers: s.pushers}
		s.span = y.group.Trace.Begin(trace.Rounds, y.layout.Name, "round").Round(open.Step, open.Turn)
		open.Whole = open.Whole || given.optimizer.Clips()
		if !byRows {
			s.chunks = make([]*buffer.Buffer, y.part.Chunks)
		}
		return
	}
	if first, others, remedy := s.disagreement(given, byRows); remedy != "" {
		cause := status.Errorf(status.Mismatch, "workers disagree on key %s: rank %d pushed %s, but rank %d %s; %s",
			y.layout.Name, y.node(s.ruleOf), first, y.node(by.position), others, remedy)
		open.Failure = forfeit{cause, max(given.barriers, s.rule.barriers)}
	} else if by.position < s.nonceOf {
		s.rule.nonce = given.nonce
		s.nonceOf = by.position
	}
}

// foldsAtClose reports whether a round needs all its pushes at once, as an all-reduce's minimum or exact mean does.
func (y *synchronous) foldsAtClose(s *sum) bool {
	return s.byRows || y.layout.IsReduction() && s.rule.codec == nil && y.group.Elastic
}

// foldHeld adds what is held and may now be added: in rank order, if the round is summed so.
func (y *synchronous) foldHeld(open *round) {
	s := &open.State
	if open.Failure != nil || y.foldsAtClose(s) {
		return
	}
	ordered, limit := y.group.Ordered(s.rule.codec != nil), y.part.Chunks
	for member, p := range s.held {
		reached := min(limit, y.tracker.Progress(member, open.Round))
		if p != nil && p.fate == undecided {
			reached = 0
		}
		for ; p != nil && p.folded < reached; p.folded++ {
			if held := &p.chunks[p.folded]; held.Buffer != nil {
				y.fold(&s.chunks[p.folded], p.folded, held, s.rule.codec)
				y.releaseChunk(p)
			}
		}
		if ordered {
			limit = reached
		}
	}
}

// releaseChunk gives credit for a chunk that was held out of turn. A staged push has its credit once it is decided.
func (y *synchronous) releaseChunk(of *push) {
	if !y.layout.Staged(&y.group.GroupSpec) {
		of.from.credit.Released++
	}
}

func (y *synchronous) newUpdate(open *round, chunk int, gradient *buffer.Buffer, contributors int) update {
	open.State.unapplied++
	return update{origin: origin{round: open}, chunk: chunk, gradient: gradient, rule: open.State.rule, contributors: contributors}
}

// takeSum returns a complete chunk of a round that had so many pushes.
func (y *synchronous) takeSum(s *sum, chunk, pushes int) *buffer.Buffer {
	taken := s.take(chunk)
	if s.rule.op == reduce.Mean {
		reduce.Divide(y.layout.Spec.DType.Accumulator(), taken.Data, pushes)
	}
	return taken
}

// Seal implements rounds.Sink. Only a group that cannot lose a member streams its rounds, so all of them count.
func (y *synchronous) Seal(open *round, chunk int) {
	if !y.failed {
		y.queue.submit(y.newUpdate(open, chunk, y.takeSum(&open.State, chunk, len(y.members)), len(y.members)))
	}
}

// Close implements rounds.Sink.
func (y *synchronous) Close(open *round) {
	y.effects.ClosedRounds++
	s := &open.State
	s.span.End(open.Failure)
	s.closed = true
	s.unapplied++
	switch {
	case open.Failure != nil || !s.hasRule:
		y.fail(open)
	case s.rule.optimizer.Clips():
		y.closeClipped(open)
	case open.Whole:
		y.closeWhole(open)
	default:
		s.applied()
	}
}

// fail also ends a round that every member has skipped.
func (y *synchronous) fail(open *round) {
	for _, p := range open.State.held {
		for i := 0; p != nil && i < len(p.chunks); i++ {
			if p.chunks[i].Buffer != nil {
				y.releaseChunk(p)
			}
		}
	}
	open.State.release()
	cause, _ := errors.AsType[forfeit](open.Failure)
	failed := protocol.Failed{Round: open.Round, Barriers: cause.barriers, Cause: cause.error, Skipped: open.Failure == nil}
	if !y.replicated() {
		y.queue.abstain(open.Round)
		y.announce(failed)
		open.State.applied()
		return
	}
	y.queue.exclusive(func() bool {
		y.queue.proposeMessage(&failed, func(error) {
			if y.layout.Voted(&y.group.GroupSpec) {
				y.queue.sendAbstention(failed.Round)
			}
			y.announce(failed)
			open.State.applied()
		})
		return true
	}, nil)
}

// announce tells every member of a round that changed nothing.
func (y *synchronous) announce(failed protocol.Failed) {
	if failed.Skipped {
		return
	}
	var message protocol.Message = &protocol.Discarded{Round: failed.Round}
	if failed.Cause != nil {
		message = &protocol.Fault{Forfeit: protocol.Forfeit{Round: failed.Round, Barriers: failed.Barriers, Cause: failed.Cause}, Refused: failed.Refused}
	}
	for member := range y.members {
		if y.membership.Counts(member, failed.Round.Step) {
			y.send(member, message)
		}
	}
}

// refuse does nothing for a nil refusal.
func (y *synchronous) refuse(open *round, refusal error) {
	if refusal != nil {
		y.announce(protocol.Failed{Round: open.Round, Barriers: open.State.rule.barriers, Cause: refusal, Refused: true})
	}
}

// resume skips the rounds that earlier epochs committed. Another part may have yet to vote on the last, if it failed here.
func (y *synchronous) resume() {
	committed := &y.copy.ledger
	y.tracker.Resume(committed.Next, committed.Sealed)
	y.clipping.last = committed.Clipping
	if committed.Next.Turn > 0 && len(committed.Failed) > 0 && y.layout.Voted(&y.group.GroupSpec) {
		y.queue.sendAbstention(protocol.Round{Step: committed.Next.Step, Turn: committed.Next.Turn - 1})
	}
}

// restore repeats the news that an earlier epoch may have lost. Members know what they have heard.
func (y *synchronous) restore() {
	for _, failed := range y.copy.ledger.Failed {
		y.announce(failed)
	}
}

func (y *synchronous) handle(from *member, body any) error {
	switch body := body.(type) {
	case Departed:
		y.tracker.Forget(from.position)
	case *protocol.Forfeit:
		from.kept = body.Round.Next()
		open, err := y.tracker.ContributeWhole(from.position, body.Round)
		if open != nil {
			open.Failure = forfeit{body.Cause, body.Barriers}
		}
		return err
	case *protocol.Skip:
		from.kept = body.Round.Next()
		_, err := y.tracker.ContributeWhole(from.position, body.Round)
		return err
	case *protocol.Discard:
		// Only a replacement that is about to join can have pushed to a later step, and that push stays.
		for _, open := range y.tracker.Pending() {
			if open.Step <= body.Step && open.Failure == nil {
				open.Failure = errDiscarded
			}
		}
	}
	return nil
}

// moved keeps later rounds off what has yet to be sent. A second pull of the same value needs every chunk again.
// So does a pull from a replicated shard, until the member has taken its answer.
func (y *synchronous) moved(reader *member) {
	if reader.untaken.Len() > 0 {
		y.tracker.Hold(reader.position, *reader.untaken.At(0), 0)
		return
	}
	if reader.pulls.Len() == 0 {
		y.tracker.Unhold(reader.position)
		return
	}
	bound := reader.oldestPull().bound
	first, _ := reader.needs(y.part.Chunks)
	if y.replicated() || reader.pulls.Len() > 1 && reader.pulls.At(1).bound == bound {
		first = 0
	}
	y.tracker.Hold(reader.position, bound, first)
}

func (y *synchronous) answerable(reader *member) bool {
	first, last := reader.needs(y.part.Chunks)
	return y.tracker.Sealed(reader.oldestPull().bound, last) && y.queue.settled(first, last)
}

func (y *synchronous) advance() bool {
	for _, open := range y.tracker.Pending() {
		y.foldHeld(open)
	}
	y.tracker.Advance(y)
	for i := 0; len(y.group.Departures) > 0 && i < len(y.members); i++ {
		y.checkStranded(y.members[i])
	}
	return len(y.tracker.Pending()) > 0
}

// stranding explains why the rounds before bound can never all close, or is nil.
func (y *synchronous) stranding(bound protocol.Round) error {
	for member := range y.members {
		if departure := y.group.Departures[member]; departure != nil && y.tracker.Reach(member).Before(bound) {
			return departure
		}
	}
	return nil
}

// checkStranded tells a member of the waits that a departed member will never end.
func (y *synchronous) checkStranded(m *member) {
	if m.pulls.Len() > 0 {
		if cause := y.stranding(m.oldestPull().bound); cause != nil {
			y.send(m.position, &protocol.Failure{Cause: fmt.Errorf("pull of key %s cannot complete: %w", y.layout.Name, cause)})
			m.dropPulls()
			y.moved(m)
		}
	}
	pending, open := y.tracker.Pending(), uint64(0)
	for _, round := range pending {
		if slices.Contains(round.State.pushers, m) {
			open++
		}
	}
	// Rounds that have closed and are still being applied will bring credit. Chunks that wait for lower ranks use it up too.
	outOfTurn := len(pending) > 0 && !pending[0].State.byRows && pending[0].State.heldFrom(m.position) != nil
	if m.stranded || open < protocol.MaxOpenRounds && !outOfTurn {
		return
	}
	if cause := y.stranding(pending[0].Next()); cause != nil {
		m.stranded = true
		y.send(m.position, &protocol.Stranded{Closed: m.pushes - open, Cause: cause})
	}
}

func (y *synchronous) shortOf(bound protocol.Round) []int {
	return y.nodesWhere(func(member int) bool { return y.tracker.Reach(member).Before(bound) })
}

func (y *synchronous) awaited(asker *member) []int {
	bound := y.tracker.Reach(asker.position)
	if asker.pulls.Len() > 0 {
		bound = protocol.Later(bound, asker.oldestPull().bound)
	}
	return slices.DeleteFunc(y.shortOf(bound), func(node int) bool { return node == y.node(asker.position) })
}

func (y *synchronous) wait() (nodes []int, since int64) {
	if pending := y.tracker.Pending(); len(pending) > 0 {
		return y.shortOf(pending[0].Next()), pending[0].State.begun
	}
	for i := 0; i < len(y.members) && len(nodes) == 0; i++ {
		if reader := y.members[i]; reader.pulls.Len() > 0 {
			nodes = y.shortOf(reader.oldestPull().bound)
		}
	}
	return nodes, since
}

func (y *synchronous) free() {
	for _, open := range y.tracker.Pending() {
		open.State.span.End(nil)
		open.State.release()
	}
}
