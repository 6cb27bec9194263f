package server

import (
	"fmt"

	"github.com/gradwire/gradwire/core/buffer"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/rows"
)

// rowPush is one member's push of rows to a shard, in the accumulator's type.
type rowPush struct {
	batches []heldBatch
	count   int
}

type heldBatch struct {
	protocol.RowBatch
	memory *buffer.Buffer
}

func (p *rowPush) release() {
	for _, batch := range p.batches {
		batch.memory.Release()
	}
	*p = rowPush{}
}

// readRows checks a frame, and that its ids are this shard's. earlier counts those of its call that came before it.
func (s *shard) readRows(frame *wire.Frame, format protocol.RowFormat, earlier int) (batch protocol.RowBatch, err error) {
	if !protocol.HasRows(s.layout.Spec) || earlier+int(frame.Chunk) > rows.MaxIDs/len(s.clients) {
		return batch, wire.Malformed("key %s has no rows, or was sent too many", s.name)
	}
	if err := format.Check(frame); err != nil {
		return batch, err
	}
	if batch = format.View(frame.Payload, int(frame.Chunk)); s.table != nil {
		return batch, nil
	}
	s.indexRows()
	first := int64(s.part.First * s.chunkRows)
	end := min(first+int64(s.part.Chunks*s.chunkRows), s.layout.Spec.Shape[0])
	for _, id := range batch.IDs {
		if id < first || id >= end {
			return batch, wire.Malformed("row %d of key %s is not here", id, s.name)
		}
	}
	return batch, nil
}

func (s *shard) rowFormat(dtype tensor.DType) protocol.RowFormat {
	return protocol.PushFormat(s.layout.Table, s.width*dtype.Size())
}

// pushRows keeps a push's frames until the last, since a push of rows is applied whole or not at all.
func (c *client) pushRows(frame *wire.Frame) error {
	s, dtype := c.shard, c.shard.sentType(frame)
	given, err := s.readRows(frame, s.rowFormat(dtype), c.arriving.count)
	if err != nil {
		return err
	}
	wide, count := s.rowFormat(dtype.Accumulator()), len(given.IDs)
	memory, err := s.pool().Get(wide.Bytes(count))
	if err != nil {
		s.fail(err)
		return nil
	}
	held := heldBatch{wide.View(memory.Data, count), memory}
	copy(held.IDs, given.IDs)
	copy(held.Counts, given.Counts)
	reduce.Widen(dtype, held.Rows, given.Rows)
	c.arriving.batches, c.arriving.count = append(c.arriving.batches, held), c.arriving.count+count
	if frame.Flags&protocol.Last == 0 {
		return nil
	}
	defer c.arriving.release() // unless it was handed on
	if s.async {
		return c.finishRowsAsync(frame)
	}
	return c.finishRowsSync(frame)
}

func (c *client) takeArrived() (arrived rowPush) {
	arrived, c.arriving = c.arriving, rowPush{}
	return arrived
}

func (c *client) finishRowsSync(frame *wire.Frame) error {
	s := c.shard
	open, err := s.ledger.ContributeWhole(c.member, protocol.RoundOf(&frame.Header))
	if err == nil && open != nil {
		err = s.agree(open, contribution{c.member, frame.Ticket, true}, frame)
	}
	if err != nil {
		return err
	}
	if c.pushed(open); open != nil {
		if open.State.rows == nil {
			open.State.rows = make([]rowPush, len(s.clients))
		}
		open.State.span.Bytes(c.arriving.count * s.wideRowBytes())
		open.State.rows[c.member] = c.takeArrived()
	}
	return nil
}

// finishRowsAsync counts the push as one of every chunk.
func (c *client) finishRowsAsync(frame *wire.Frame) error {
	s := c.shard
	given, err := s.readTerms(frame)
	if err != nil {
		return err
	}
	if c.pushes%uint64(s.part.Chunks) != 0 {
		return wire.Malformed("rows of key %s came in the middle of a push", s.name)
	}
	c.pushes += uint64(s.part.Chunks)
	s.submitRows(&rowUpdate{pushes: []rowPush{c.takeArrived()}, settings: given.settings, sender: c})
	return nil
}

// finishRows tells those who pushed how an update of rows went.
func (s *shard) finishRows(u *rowUpdate, refusal error) {
	if refusal != nil {
		node, what := s.group.server.node, "this push"
		if u.round != nil {
			what = "an earlier round"
		}
		refusal = fmt.Errorf("%s refused %s of key %s: %w", node.Roster.Name(node.ID), what, s.name, refusal)
	}
	if open := u.round; open != nil {
		if refusal != nil {
			s.announceFault(open.Round, open.State.founder.barriers, protocol.Refusal, refusal)
		}
		open.State.unapplied--
		s.creditIfApplied(&open.State)
		return
	}
	sender := u.sender
	if sender.closed += uint64(s.part.Chunks); refusal != nil {
		header := s.group.header(protocol.Fault, s.id)
		header.Turn = sender.closed
		s.group.postFailure(sender.member, header, refusal)
	}
}

func (c *client) pullRows(frame *wire.Frame) error {
	asked, err := c.shard.readRows(frame, protocol.RowFormat{IDs: true}, len(c.asking))
	if err != nil {
		return err
	}
	if c.asking = append(c.asking, asked.IDs...); frame.Flags&protocol.Last != 0 {
		c.pull(pull{bound: protocol.RoundOf(&frame.Header), priority: frame.Priority, byRows: true, ids: c.asking})
		c.asking = nil
	}
	return nil
}

func (s *shard) answerFormat() protocol.RowFormat {
	return protocol.RowFormat{RowBytes: s.width * s.dtype.Size()}
}

// gatherRows makes one frame of the answer to a pull of rows. It returns nil if the group has failed.
func (s *shard) gatherRows(ids []int64, index int, frame *wire.Frame) transport.Lender {
	format := s.answerFormat()
	first, end := format.Span(index, len(ids))
	answer, err := s.pool().Get(format.Bytes(end - first))
	if err != nil {
		s.fail(err)
		return nil
	}
	if frame.Payload = answer.Data; s.table != nil {
		s.table.Read(ids[first:end], tensor.View[float32](answer.Data))
		return answer
	}
	const ahead = 16
	var found [ahead][]byte
	for i := 0; i < end-first+ahead; i++ {
		if i >= ahead {
			copy(answer.Data[(i-ahead)*format.RowBytes:], found[i%ahead])
		}
		if first+i < end {
			chunk, row := s.locate(ids[first+i])
			found[i%ahead] = s.rowIndex.row(protocol.ValuePlane, chunk, row, format.RowBytes)
			buffer.PrefetchRow(found[i%ahead])
		}
	}
	return answer
}
