package kvstore

import (
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/rows"
)

// sentType is wider than the key's if repeated ids' rows are summed here, since only the server may round them.
func (a *access) sentType() tensor.DType {
	if a.rows.Repeats() {
		return a.spec.DType.Accumulator()
	}
	return a.spec.DType
}

func (a *access) requestFormat() protocol.RowFormat {
	if a.values == nil {
		return protocol.RowFormat{IDs: true}
	}
	return protocol.PushFormat(a.key.table, a.key.width()*a.sentType().Size())
}

func (a *access) answerFormat() protocol.RowFormat {
	return protocol.RowFormat{RowBytes: a.key.width() * a.spec.DType.Size()}
}

// numbersIn lists the distinct ids of one frame of an access.
func (c *channel) numbersIn(a *access, format protocol.RowFormat, frame int) []int32 {
	numbers := a.rows.Part(c.index)
	first, end := format.Span(frame, len(numbers))
	return numbers[first:end]
}

// fillRows gathers the next frame of a push or a pull of rows.
func (c *channel) fillRows(a *access, frame *wire.Frame) transport.Lender {
	s, format := c.key.store, a.requestFormat()
	numbers := c.numbersIn(a, format, c.sent)
	frame.Kind, frame.Chunk = protocol.PullRows, uint32(len(numbers))
	if c.sent == c.frames(a)-1 {
		frame.Flags = protocol.Last
	}
	var lender transport.Lender
	if gathered, err := s.Node.Engine.Pool.Get(format.Bytes(len(numbers))); err == nil {
		frame.Payload, lender = gathered.Data, gathered
	} else {
		frame.Payload = s.scratch(format.Bytes(len(numbers))) // which the link copies
	}
	batch := format.View(frame.Payload, len(numbers))
	for i, number := range numbers {
		batch.IDs[i] = a.rows.IDs[number]
	}
	if a.values != nil {
		frame.Kind, frame.Ticket = protocol.PushRows, a.call.barriers
		if frame.Flags == protocol.Last {
			a.terms().Put(frame)
		}
		if a.sentType() != a.spec.DType {
			frame.Flags |= protocol.Widened
		}
		a.sumRows(numbers, batch, format.RowBytes)
	}
	a.call.releaseSoon()
	return lender
}

func (a *access) sumRows(numbers []int32, into protocol.RowBatch, sumBytes int) {
	dtype, rowBytes := a.spec.DType, a.answerFormat().RowBytes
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
	format := a.answerFormat()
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
