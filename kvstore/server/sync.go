package server

import (
	"errors"
	"time"

	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/trace"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/round"
)

// forfeit is a round's failure, with the number of barriers that the member who caused it had begun.
type forfeit struct {
	error
	barriers uint64
}

func (f forfeit) Unwrap() error { return f.error }

// contribution is who pushed, after how many barriers, and whether it was rows.
type contribution struct {
	member   int
	barriers uint64
	byRows   bool
}

func (c contribution) what() string {
	if c.byRows {
		return "rows"
	}
	return "a whole value"
}

func (c *client) pushSync(frame *wire.Frame) error {
	s, index := c.shard, int(frame.Chunk)
	open, err := s.ledger.Contribute(c.member, protocol.RoundOf(&frame.Header), index)
	if err == nil && open != nil && index == 0 {
		err = s.agree(open, contribution{c.member, frame.Ticket, false}, frame)
	}
	if err != nil {
		return err
	}
	if open != nil && open.Failure == nil {
		if err := open.State.checkEncoding(frame); err != nil {
			return err
		}
		open.State.span.Bytes(len(frame.Payload))
		if err := s.add(&open.State, c.member, frame); err != nil {
			s.fail(err)
		}
	}
	if index == s.part.Chunks-1 {
		c.pushed(open)
	}
	return nil
}

// pushed counts a push that has all arrived. Its round is nil if that has failed.
func (c *client) pushed(open *round.Open[sums]) {
	if c.pushes++; open != nil {
		open.State.span.From(c.shard.group.Members[c.member])
		open.State.contributors = append(open.State.contributors, c)
	} else {
		c.closed++
	}
}

// agree compares a push's terms with its round's. No chunk can be sealed before every member's have been.
func (s *shard) agree(open *round.Open[sums], by contribution, frame *wire.Frame) error {
	given, err := s.readTerms(frame)
	state := &open.State
	disagree := func(founders, own, remedy string) {
		members := s.group.Members
		open.Failure = forfeit{status.Errorf(status.Mismatch, "workers disagree on key %s: rank %d pushed %s, but rank %d %s; %s",
			s.name, members[state.founder.member], founders, members[by.member], own, remedy), max(by.barriers, state.founder.barriers)}
	}
	switch {
	case err != nil:
		return err
	case !state.founded:
		state.span = s.beginSpan(trace.Rounds, "round", open, nil)
		state.terms, state.founder, state.founded, state.nonceOf = given, by, true, by.member
		state.begun = time.Now()
	case by.byRows != state.founder.byRows:
		disagree(state.founder.what(), by.what(), "use push on every worker, or row_sparse_push on every worker")
	case !alike(given.settings, state.settings):
		disagree("with "+describe(state.settings, "no optimizer"), "with "+describe(given.settings, "no optimizer"),
			"make the same set_optimizer and set_learning_rate calls on every worker")
	case !alike(given.codec, state.codec):
		disagree("with "+describe(state.codec, "no compression"), "with "+describe(given.codec, "no compression"),
			"make the same set_gradient_compression calls on every worker")
	case by.member < state.nonceOf:
		state.nonce, state.nonceOf = given.nonce, by.member
	}
	return nil
}

// Seal implements round.Sink.
func (s *shard) Seal(open *round.Open[sums], index int) {
	if s.group.failure == nil {
		u := s.newUpdate(index)
		u.terms, u.round, u.contributors = open.State.terms, open, s.ledger.Contributors(open, index)
		if s.takeSum(u, &open.State); u.gradient == nil && len(u.shares) == 0 {
			u.recycle() // the only member to push departed before this chunk
			return
		}
		open.State.unapplied++
		u.submit()
	}
}

// Close implements round.Sink.
func (s *shard) Close(open *round.Open[sums]) {
	s.group.server.closedRounds++
	state := &open.State
	state.span.End(open.Failure)
	if state.closed = true; open.Whole && open.Failure == nil {
		state.unapplied++
		s.submitRows(&rowUpdate{pushes: state.rows, settings: state.settings, round: open, contributors: s.ledger.Contributors(open, 0)})
		return
	}
	if s.creditIfApplied(state); open.Failure != nil {
		state.release()
		cause, _ := errors.AsType[forfeit](open.Failure)
		s.announceFault(open.Round, cause.barriers, 0, open.Failure)
	}
}

func (s *shard) announceFault(failed round.Round, barriers uint64, flags uint16, failure error) {
	header := s.group.header(protocol.Fault, s.id)
	header.Step, header.Turn, header.Ticket, header.Flags = failed.Step, failed.Turn, barriers, flags
	for member := range s.clients {
		if !s.group.Elastic || s.group.roll.Counts(member, failed.Step) {
			s.group.postFailure(member, header, failure)
		}
	}
}

// creditIfApplied waits for the updates too, so that a slow one slows its workers instead of queueing their rounds.
func (s *shard) creditIfApplied(state *sums) {
	if state.closed && state.unapplied == 0 {
		for _, contributor := range state.contributors {
			contributor.closed++
		}
	}
}
