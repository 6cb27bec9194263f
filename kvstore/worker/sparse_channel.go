package worker

import (
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/rows"
)

// sentType is wider than the key's if repeated ids' rows are summed here, since only the server may round them.
func (a *access) sentType() tensor.DType {
	if a.rows.Repeats() {
		return a.form.Spec.DType.Accumulator()
	}
	return a.form.Spec.DType
}

func (a *access) requestFormat() protocol.RowFormat {
	if a.values == nil {
		return protocol.IDFormat
	}
	return a.key.PushFormat(a.sentType())
}

// numbersIn lists the distinct ids of one frame of an access.
func (c *channel) numbersIn(a *access, format protocol.RowFormat, frame int) []int32 {
	numbers := a.rows.Part(c.index)
	first, end := format.Span(frame, len(numbers))
	return numbers[first:end]
}

// nextRows gathers one message of a push or a pull of rows.
func (c *channel) nextRows(a *access, frame int) (protocol.Message, transport.Lender) {
	s, format := c.key.store, a.requestFormat()
	numbers, last := c.numbersIn(a, format, frame), frame == c.frames(a)-1
	var data []byte
	var lender transport.Lender
	if gathered, err := s.Node.Loop.Pool.Get(format.Bytes(len(numbers))); err == nil {
		data, lender = gathered.Data, gathered
	} else {
		data = s.scratch(format.Bytes(len(numbers))) // The link copies it.
	}
	batch := format.View(data, len(numbers))
	for i, number := range numbers {
		batch.IDs[i] = a.rows.IDs[number]
	}
	if a.values == nil {
		s.next.pullRows = protocol.PullRows{Pull: protocol.Pull{Round: a.round, Priority: a.call.priority}, Last: last, Data: data}
		return &s.next.pullRows, lender
	}
	a.sumRows(numbers, batch, a.sentType() != a.form.Spec.DType)
	push := &s.next.pushRows
	*push = protocol.PushRows{Round: a.round, Count: len(numbers), Last: last, Data: data}
	if last {
		push.Rule = a.rule()
	}
	if a.sentType() != a.form.Spec.DType {
		push.Encoding = protocol.Widened
	}
	return push, lender
}

// sumRows adds an id's rows in the order of their positions.
func (a *access) sumRows(numbers []int32, into protocol.RowBatch, widens bool) {
	op := reduce.CopyRow
	if widens {
		op = reduce.WidenRow
	}
	values := a.cursor(op, into.Rows)
	for i, number := range numbers {
		found := a.rows.Occurrences[number]
		if into.Counts != nil {
			into.Counts[i] = found.Count
		}
		values.mover.Move(int32(i), values.row(found.First), 1)
	}
	if a.rows.Repeats() {
		values = a.cursor(reduce.AddRow, into.Rows)
		for i, number := range numbers {
			for at := a.rows.Next[a.rows.Occurrences[number].First]; at != rows.End; at = a.rows.Next[at] {
				values.mover.Move(int32(i), values.row(at), 1)
			}
		}
	}
	values.mover.End()
}

// scatterRows copies each row of an answer to every position that asked for it. It reports whether the size was right.
func (c *channel) scatterRows(a *access, payload []byte) bool {
	format := a.key.ValueFormat()
	numbers := c.numbersIn(a, format, c.answered)
	if len(payload) != format.Bytes(len(numbers)) {
		return false
	}
	outs := a.cursor(reduce.CopyRow, payload)
	for i := 0; i < len(numbers) && !a.void; i++ {
		for at := a.rows.Occurrences[numbers[i]].First; at != rows.End; at = a.rows.Next[at] {
			outs.mover.Move(outs.row(at), int32(i), 1)
		}
	}
	outs.mover.End()
	return true
}

// rowCursor points a mover at a frame, and at whichever of an access's tensors holds a position. There are several if
// the key is repeated in its call.
type rowCursor struct {
	*access
	mover      *reduce.RowMover
	op         reduce.RowOp
	tensors    []tensor.Tensor
	frame      []byte
	first, end int32 // the positions of the tensor in use
}

func (a *access) cursor(op reduce.RowOp, frame []byte) rowCursor {
	tensors := a.values
	if tensors == nil {
		tensors = a.outs
	}
	return rowCursor{access: a, mover: &a.key.store.mover, op: op, tensors: tensors, frame: frame}
}

// row returns a position's row in the tensor that the mover then has.
func (c *rowCursor) row(position int32) int32 {
	if position < c.first || position >= c.end {
		c.seek(position)
	}
	return position - c.first
}

func (c *rowCursor) seek(position int32) {
	var data []byte
	c.end = 0
	for i := 0; c.end <= position; i++ {
		data = c.tensors[i].Data
		c.first = c.end
		c.end += int32(len(data) / c.key.ValueFormat().RowBytes)
	}
	if c.values == nil {
		c.mover.Begin(c.op, c.form.Spec.DType, c.key.Width(), data, c.frame)
	} else {
		c.mover.Begin(c.op, c.form.Spec.DType, c.key.Width(), c.frame, data)
	}
}
