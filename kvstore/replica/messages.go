package replica

import (
	"math"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/wire"
)

// The kinds of frame. Each has its session's id as its Ticket.
const (
	// From a follower.
	kindHello = iota
	kindAck

	// From a primary.
	kindProbe  // asks for a hello, in case the first came too early
	kindBegin  // opens the session. Its position is where the follower must cut its tail
	kindCommit // its position is the last committed record
	kindFilled // ends a fill. Its position is the last record that the learner now reflects

	// These begin a record, from a primary too.
	kindAppend // the next of the log
	kindReplay // a committed one, for a learner
	kindHead   // a snapshot's head
	kindPiece  // a piece of its body
	kindEnd    // an empty one, after the body
	kindMore   // continues a record that does not fit one frame
)

func readNumber(r *wire.Reader) uint64 { return uint64(r.Int(math.MaxInt)) }

// hello says which map a follower knows, and where its log ends.
type hello struct {
	version uint32
	last    uint64
}

func (m hello) encode(frame *wire.Frame, fields wire.Fields) {
	frame.Kind = kindHello
	frame.Meta = fields.Int(int(m.version)).Int(int(m.last))
}

func readHello(frame *wire.Frame) (hello, error) {
	r := wire.Read(frame.Meta)
	m := hello{version: uint32(r.Int(math.MaxUint32)), last: readNumber(&r)}
	return m, r.Err()
}

// ack says all that a follower has. last means nothing unless whole is set.
type ack struct {
	whole     bool
	last      uint64
	fillBytes int // received so far
}

func (m ack) encode(frame *wire.Frame, fields wire.Fields) {
	frame.Kind = kindAck
	frame.Meta = fields.Bool(m.whole).Int(int(m.last)).Int(m.fillBytes)
}

func readAck(frame *wire.Frame) (ack, error) {
	r := wire.Read(frame.Meta)
	m := ack{whole: r.Bool(), last: readNumber(&r), fillBytes: r.Int(math.MaxInt)}
	return m, r.Err()
}

func encodePosition(frame *wire.Frame, fields wire.Fields, kind uint8, position uint64) {
	frame.Kind = kind
	frame.Meta = fields.Int(int(position))
}

func readPosition(frame *wire.Frame) (uint64, error) {
	r := wire.Read(frame.Meta)
	position := readNumber(&r)
	return position, r.Err()
}

func frameBytes(frame *wire.Frame) int {
	return wire.HeaderBytes + len(frame.Meta) + len(frame.Payload)
}

// metaPerFrame leaves room for the fields that begin a record.
const metaPerFrame = wire.MaxMetaBytes - 64

// cutter sends a record in frames. Each has the next of its buffers, and the next piece of its Meta, while they last.
type cutter struct{ sent int }

// next also says how far the log is committed, which mostly spares a frame for that.
func (c *cutter) next(frame *wire.Frame, fields wire.Fields, kind uint8, record *Record, committed uint64) (memory *buffer.Buffer, done bool) {
	frame.Kind = kindMore
	if c.sent == 0 {
		frame.Kind = kind
		fields = fields.Int(int(committed)).Int(int(record.Object >> 32)).Int(int(uint32(record.Object)))
		fields = fields.Int(len(record.Meta)).Int(len(record.Payload))
	}
	meta := record.Meta[min(c.sent*metaPerFrame, len(record.Meta)):]
	frame.Meta = append(fields, meta[:min(metaPerFrame, len(meta))]...)
	if c.sent < len(record.Payload) {
		memory = record.Payload[c.sent].Retain()
		frame.Payload = memory.Data
	}
	c.sent++
	done = len(meta) <= metaPerFrame && c.sent >= len(record.Payload)
	if done {
		c.sent = 0
	}
	return memory, done
}

// assembler puts a record together again.
type assembler struct {
	entry *entry // nil between records
	// These are from the record's first frame.
	kind               uint8
	committed          uint64
	metaBytes, buffers int
}

// check reads a frame's fields, and returns its piece of the record's Meta.
func (a *assembler) check(frame *wire.Frame, from *entries) (meta []byte, err error) {
	if (frame.Kind == kindMore) != (a.entry != nil) {
		return nil, wire.Malformed("the frames of a replicated record are out of order")
	}
	r := wire.Read(frame.Meta)
	if a.entry == nil {
		a.kind = frame.Kind
		a.committed = readNumber(&r)
		a.entry = from.adopt(Record{Object: uint64(r.Int(math.MaxUint32))<<32 | uint64(r.Int(math.MaxUint32))})
		a.metaBytes = r.Int(math.MaxInt)
		a.buffers = r.Int(math.MaxInt)
	}
	if len(a.entry.Meta)+len(r.Rest()) > a.metaBytes || len(frame.Payload) > 0 && len(a.entry.Payload) == a.buffers {
		return nil, wire.Malformed("a replicated record is longer than it claimed")
	}
	return r.Rest(), r.Err()
}

// add copies what check has passed. It returns the record, for the caller to free, once that is whole.
func (a *assembler) add(meta, payload []byte, pool *buffer.Pool) (*entry, error) {
	e := a.entry
	e.Meta = append(e.Meta, meta...)
	if len(e.Payload) < a.buffers {
		memory, err := pool.Copy(payload)
		if err != nil {
			return nil, err
		}
		e.Payload = append(e.Payload, memory)
	}
	if len(e.Meta) < a.metaBytes || len(e.Payload) < a.buffers {
		return nil, nil
	}
	a.entry = nil
	return e, nil
}
