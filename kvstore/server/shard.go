package server

import (
	"errors"
	"fmt"

	"github.com/gradwire/gradwire/core/buffer"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/round"
)

// shard is this server's part of one key.
type shard struct {
	group *group
	id    uint32
	name  string
	dtype tensor.DType
	grid  placement.Grid
	part  placement.Part

	// values are never written. An update swaps in a new buffer, so a link can borrow
	// the old one for as long as it likes, and no chunk is ever read torn.
	values  []*buffer.Buffer
	ledger  round.Ledger[sums]
	clients []client // by member
}

// forfeit is a round's failure, with the number of barriers that the member who caused it had begun.
type forfeit struct {
	error
	barriers uint64
}

func (f forfeit) Unwrap() error { return f.error }

func newShard(g *group, layout *protocol.Layout, part placement.Part) *shard {
	s := &shard{
		group: g, id: layout.ID, name: layout.Name, dtype: layout.Spec.DType, grid: placement.GridOf(layout.Spec), part: part,
		ledger: round.New[sums](part.Chunks, g.steps), clients: make([]client, len(g.members)),
	}
	for member := range s.clients {
		s.clients[member].shard, s.clients[member].member = s, member
	}
	return s
}

func (s *shard) pool() *buffer.Pool { return &s.group.server.node.Engine.Pool }

// bytes is the size of one of the shard's chunks in the given type.
func (s *shard) bytes(chunk int, dtype tensor.DType) int {
	return s.grid.Length(s.part.First+chunk) * dtype.Size()
}

func (s *shard) checkChunk(frame *wire.Frame, dtype tensor.DType) error {
	if chunk := int(frame.Chunk); chunk >= s.part.Chunks || len(frame.Payload) != s.bytes(chunk, dtype) {
		return wire.Malformed("key %s has no chunk %d of %d bytes here", s.name, chunk, len(frame.Payload))
	}
	return nil
}

func (s *shard) create(frame *wire.Frame) error {
	if int(frame.Chunk) != len(s.values) {
		return wire.Malformed("chunk %d of key %s was created out of turn", frame.Chunk, s.name)
	}
	if err := s.checkChunk(frame, s.dtype); err != nil {
		return err
	}
	value, err := s.pool().Copy(frame.Payload)
	if err != nil {
		s.fail(err)
		return nil
	}
	s.values = append(s.values, value)
	s.group.server.StoredBytes += len(value.Data)
	return nil
}

func (s *shard) fail(cause error) { s.group.fail(fmt.Errorf("key %s: %w", s.name, cause)) }

func (s *shard) handle(sender int, frame *wire.Frame) (err error) {
	switch frame.Kind {
	case protocol.Push:
		err = s.push(sender, frame)
	case protocol.Pull:
		s.clients[sender].pull(protocol.RoundOf(&frame.Header), frame.Priority)
	case protocol.Forfeit:
		reader := wire.Read(frame.Meta)
		if failure := reader.Failure(); failure != nil {
			err = s.ledger.Forfeit(sender, protocol.RoundOf(&frame.Header), forfeit{failure, frame.Ticket})
		}
	case protocol.Inquire:
		s.tellAwaited(sender)
	default:
		err = wire.Malformed("a server got a frame of kind %d", frame.Kind)
	}
	s.advance()
	return err
}

func (s *shard) push(sender int, frame *wire.Frame) error {
	dtype, chunk, turn := s.dtype, int(frame.Chunk), protocol.RoundOf(&frame.Header)
	if frame.Flags&protocol.Widened != 0 {
		dtype = dtype.Accumulator()
	}
	if err := s.checkChunk(frame, dtype); err != nil {
		return err
	}
	open, err := s.ledger.Contribute(sender, turn, chunk)
	if err != nil {
		return err
	}
	pusher := &s.clients[sender]
	if frame.Flags&protocol.ThenPull != 0 {
		pusher.pull(turn.Next(), frame.Priority)
	}
	if open != nil {
		if err := s.add(&open.State, sender, chunk, dtype, frame.Payload); err != nil {
			s.fail(err)
		}
	}
	if chunk == s.part.Chunks-1 {
		if pusher.pushes++; open != nil {
			open.State.contributors = append(open.State.contributors, sender)
		} else {
			pusher.closed++
		}
	}
	return nil
}

// advance closes what is complete, and lets every client act on that.
func (s *shard) advance() {
	if s.group.failure != nil {
		return
	}
	s.ledger.Advance(s)
	for member := range s.clients {
		s.clients[member].update()
	}
}

// Seal implements round.Sink.
func (s *shard) Seal(open *round.Open[sums], chunk int) {
	if s.group.failure != nil {
		return
	}
	value, err := s.narrow(s.total(&open.State, chunk), chunk)
	if err != nil {
		s.fail(err)
		return
	}
	s.values[chunk].Release()
	s.values[chunk] = value
}

// Close implements round.Sink.
func (s *shard) Close(open *round.Open[sums]) {
	for _, member := range open.State.contributors {
		s.clients[member].closed++
	}
	if open.Failure == nil {
		return
	}
	open.State.release()
	header := s.group.header(protocol.Fault, s.id)
	header.Step, header.Turn = open.Step, open.Turn
	if cause, ok := errors.AsType[forfeit](open.Failure); ok {
		header.Ticket = cause.barriers
	}
	for member := range s.clients {
		s.group.postFailure(member, header, open.Failure)
	}
}

func (s *shard) tellAwaited(asker int) {
	var awaited []int
	for member, node := range s.group.Members {
		if s.ledger.Reach(member).Before(s.ledger.Reach(asker)) {
			awaited = append(awaited, node)
		}
	}
	s.group.post(asker, &wire.Frame{Header: s.group.header(protocol.Awaited, s.id), Meta: wire.Fields(nil).Ints(awaited)})
}

// stranding explains why the rounds before bound can never all close, or is nil.
func (s *shard) stranding(bound round.Round) error {
	for _, member := range s.group.departed {
		if s.ledger.Reach(member).Before(bound) {
			return s.group.departure(member)
		}
	}
	return nil
}

func (s *shard) dropDepartedReaders() {
	for _, member := range s.group.departed {
		s.clients[member].dropPulls()
	}
	s.advance()
}

func (s *shard) free() {
	for member := range s.clients {
		s.clients[member].dropPulls()
	}
	for _, open := range s.ledger.Pending() {
		open.State.release()
	}
	for _, value := range s.values {
		s.group.server.StoredBytes -= len(value.Data)
		value.Release()
	}
	s.values = nil
}
