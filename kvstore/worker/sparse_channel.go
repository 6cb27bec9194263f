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
	a.sumRows(numbers, batch, format.RowBytes)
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

func (a *access) sumRows(numbers []int32, into protocol.RowBatch, sumBytes int) {
	dtype, rowBytes := a.form.Spec.DType, a.key.ValueFormat().RowBytes
	for i, number := range numbers {
		found, sum := a.rows.Occurrences[number], into.Rows[i*sumBytes:][:sumBytes]
		if into.Counts != nil {
			into.Counts[i] = found.Count
		}
		if first := rowAt(a.values, found.First, rowBytes); sumBytes == rowBytes {
			copy(sum, first)
		} else {
			reduce.Widen(dtype, sum, first)
		}
		for at := a.rows.Next[found.First]; at != rows.End; at = a.rows.Next[at] {
			reduce.Accumulate(dtype, sum, rowAt(a.values, at, rowBytes))
		}
	}
}

// scatterRows copies each row of an answer to every position that asked for it. It reports whether the size was right.
func (c *channel) scatterRows(a *access, payload []byte) bool {
	format := a.key.ValueFormat()
	numbers := c.numbersIn(a, format, c.answered)
	if len(payload) != format.Bytes(len(numbers)) {
		return false
	}
	for i := 0; i < len(numbers) && !a.void; i++ {
		for at := a.rows.Occurrences[numbers[i]].First; at != rows.End; at = a.rows.Next[at] {
			copy(rowAt(a.outs, at, format.RowBytes), payload[i*format.RowBytes:])
		}
	}
	return true
}
