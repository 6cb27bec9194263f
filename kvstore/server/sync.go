package server

import (
	"bytes"
	"errors"

	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/optim"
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

func (c *client) pushSync(frame *wire.Frame, dtype tensor.DType) error {
	s, index := c.shard, int(frame.Chunk)
	open, err := s.ledger.Contribute(c.member, protocol.RoundOf(&frame.Header), index)
	if err == nil && open != nil && index == 0 {
		err = s.agree(open, contribution{c.member, frame.Ticket, false}, frame.Meta)
	}
	if err != nil {
		return err
	}
	if open != nil {
		if err := s.add(&open.State, c.member, index, dtype, frame.Payload); err != nil {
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
		open.State.contributors = append(open.State.contributors, c.member)
	} else {
		c.closed++
	}
}

func describeSettings(settings *optim.Settings) string {
	if settings == nil {
		return "no optimizer"
	}
	return settings.String()
}

// agree compares a push's settings with its round's. No chunk can be sealed before every member's have been.
func (s *shard) agree(open *round.Open[sums], by contribution, encoded []byte) error {
	settings, err := s.readSettings(encoded)
	state, members := &open.State, s.group.Members
	switch {
	case err != nil:
		return err
	case !state.founded:
		state.settings, state.founder, state.founded = settings, by, true
	case by.byRows != state.founder.byRows:
		open.Failure = forfeit{status.Errorf(status.Mismatch, "workers disagree on key %s: rank %d pushed %s, but rank %d %s; "+
			"use push on every worker, or row_sparse_push on every worker", s.name, members[state.founder.member],
			state.founder.what(), members[by.member], by.what()), max(by.barriers, state.founder.barriers)}
	case settings != state.settings && (settings == nil || state.settings == nil || !bytes.Equal(encoded, state.settings.Encoded())):
		open.Failure = forfeit{status.Errorf(status.Mismatch, "workers disagree on key %s: rank %d pushed with %s, but rank %d with %s; "+
			"make the same set_optimizer and set_learning_rate calls on every worker", s.name, members[state.founder.member],
			describeSettings(state.settings), members[by.member], describeSettings(settings)), max(by.barriers, state.founder.barriers)}
	}
	return nil
}

// Seal implements round.Sink.
func (s *shard) Seal(open *round.Open[sums], index int) {
	if s.group.failure == nil {
		u := s.newUpdate(index)
		u.gradient, u.settings, u.round = s.total(&open.State, index), open.State.settings, open
		open.State.unapplied++
		u.submit()
	}
}

// Close implements round.Sink.
func (s *shard) Close(open *round.Open[sums]) {
	state := &open.State
	if state.closed = true; open.Whole && open.Failure == nil {
		state.unapplied++
		s.submitRows(&rowUpdate{pushes: state.rows, settings: state.settings, round: open})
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
		s.group.postFailure(member, header, failure)
	}
}

// creditIfApplied waits for the updates too, so that a slow one slows its workers instead of queueing their rounds.
func (s *shard) creditIfApplied(state *sums) {
	if state.closed && state.unapplied == 0 {
		for _, member := range state.contributors {
			s.clients[member].closed++
		}
	}
}
