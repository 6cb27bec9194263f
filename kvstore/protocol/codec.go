// Package protocol defines the messages of a store: from workers to servers, back, and between a key's partitions.
//
// Each kind of message is a struct, and a field means the same wherever it appears. A Chunk counts from the start of
// its key, and a Member is a position in its group. A message's Data is lent for the call that delivers it.
package protocol

import (
	"math"
	"reflect"
	"slices"

	"github.com/gradwire/gradwire/core/base/ids"
	"github.com/gradwire/gradwire/core/wire"
)

// Message is a pointer to one of the package's message structs.
type Message interface {
	// code writes the message's fields or reads them, so that the two cannot disagree.
	code(c *codec)
}

// Address says what a message is about. Messages about a whole group leave Key and Partition at zero.
type Address struct {
	Group uint64
	// Epoch is that of the sender's partition map.
	Epoch     uint16
	Key       uint32
	Partition int
	// Ticket, unless it is zero, asks for a reply, which carries it back.
	Ticket uint64
}

// kinds has every message, at its number on the wire.
var kinds = []Message{
	(*Push)(nil), (*Pull)(nil), (*PushRows)(nil), (*PullRows)(nil), (*Value)(nil), (*Credit)(nil),
	(*Forfeit)(nil), (*Fault)(nil), (*Rejected)(nil), (*Stranded)(nil), (*Inquire)(nil), (*Awaited)(nil),
	(*SetClass)(nil), (*Discard)(nil), (*Discarded)(nil),
	(*Greet)(nil), (*EndStep)(nil), (*Reserve)(nil), (*Reserved)(nil), (*Admit)(nil), (*Command)(nil), (*Failure)(nil),
	(*Declare)(nil), (*Placed)(nil), (*Create)(nil), (*Fill)(nil), (*Commit)(nil), (*Release)(nil), (*Detach)(nil), (*Drop)(nil),
	(*Received)(nil), (*Certified)(nil), (*Ballot)(nil), (*Outcome)(nil),
	(*Done)(nil), (*Describe)(nil), (*State)(nil), (*Reset)(nil), (*Export)(nil), (*Import)(nil),
	(*DescribeResidual)(nil), (*Residual)(nil), (*SetResidual)(nil), (*DropResiduals)(nil), (*UndoResiduals)(nil),
	(*Page)(nil), (*ImportTable)(nil), (*ImportEnd)(nil), (*Initialize)(nil), (*Loaded)(nil),
	(*SetRows)(nil), (*DeleteRows)(nil), (*CountRows)(nil), (*Room)(nil), (*ReserveRows)(nil), (*ScanRows)(nil),
	(*HoldSnapshot)(nil), (*ReleaseSnapshot)(nil), (*DescribeSnapshot)(nil), (*Held)(nil), (*ReadSnapshot)(nil), (*SnapshotRead)(nil),
	(*Resume)(nil), (*Replay)(nil), (*Replayed)(nil), (*Fence)(nil), (*Leave)(nil), (*Confirm)(nil), (*Taken)(nil), (*Deposit)(nil),
	(*Skip)(nil), (*Measure)(nil), (*Measured)(nil), (*Clip)(nil),
	(*Doubt)(nil), (*Poll)(nil), (*Standing)(nil), (*Resolution)(nil),
	(*Update)(nil), (*Transaction)(nil), (*Decision)(nil), (*Failed)(nil), (*Write)(nil), (*Choice)(nil), (*Ledger)(nil),
	(*PutBlock)(nil), (*Publish)(nil), (*Numbered)(nil), (*Orphaned)(nil), (*Fate)(nil),
}

func kindOf(message Message) int {
	wanted := reflect.TypeOf(message)
	return slices.IndexFunc(kinds, func(kind Message) bool { return reflect.TypeOf(kind) == wanted })
}

func newMessage(kind int) Message {
	return reflect.New(reflect.TypeOf(kinds[kind]).Elem()).Interface().(Message)
}

// Encoder makes frames without allocating. The zero value is ready.
type Encoder struct{ codec codec }

// Encode fills in a zeroed frame. Its Meta is valid until the next call, and its Payload is the message's Data.
func (e *Encoder) Encode(frame *wire.Frame, service wire.Service, to Address, message Message) {
	e.codec = codec{fields: e.codec.fields[:0]}
	message.code(&e.codec)
	frame.Header = wire.Header{
		Service: service, Kind: uint8(kindOf(message)),
		Group: to.Group, Epoch: to.Epoch, Key: to.Key, Partition: uint32(to.Partition), Ticket: to.Ticket,
	}
	frame.Meta = e.codec.fields
	frame.Payload = e.codec.payload
}

// Decoder reads frames without allocating. The zero value is ready.
type Decoder struct {
	codec    codec
	messages [math.MaxUint8 + 1]Message
}

// Decode returns a message that is valid until the next call, and no longer than the frame.
func (d *Decoder) Decode(frame *wire.Frame) (Address, Message, error) {
	if int(frame.Kind) >= len(kinds) {
		return Address{}, nil, wire.Malformed("a store's frame is of the unknown kind %d", frame.Kind)
	}
	if d.messages[frame.Kind] == nil {
		d.messages[frame.Kind] = newMessage(int(frame.Kind))
	}
	message := d.messages[frame.Kind]
	d.codec = codec{reading: true, reader: wire.Read(frame.Meta), payload: frame.Payload}
	message.code(&d.codec)
	d.codec.check(d.codec.reader.Err())
	return Address{frame.Group, frame.Epoch, frame.Key, int(frame.Partition), frame.Ticket}, message, d.codec.err
}

// Clone returns a copy that shares no memory with message.
func Clone(message Message) Message {
	var written codec
	message.code(&written)
	clone := newMessage(kindOf(message))
	// Rounding the capacity up keeps the allocator from packing a few bytes at an unaligned address.
	payload := append(make([]byte, 0, (len(written.payload)+15)&^15), written.payload...)
	clone.code(&codec{reading: true, reader: wire.Read(written.fields), payload: payload})
	return clone
}

// codec is one pass over a message's fields. Reading overwrites every field.
type codec struct {
	reading bool
	fields  wire.Fields
	reader  wire.Reader
	payload []byte
	depth   int // of messages within others
	err     error
}

func (c *codec) check(err error) {
	if c.err == nil {
		c.err = err
	}
}

// number codes a value that is not negative.
func number[T ~int | ~int64 | ~uint8 | ~uint32 | ~uint64](c *codec, value *T) {
	if c.reading {
		*value = T(c.reader.Int(math.MaxInt))
	} else {
		c.fields = c.fields.Int(int(*value))
	}
}

func (c *codec) signed(value *int32) {
	bits := uint32(*value)
	number(c, &bits)
	*value = int32(bits)
}

// field codes a value by a pair of methods of package wire.
func field[T any](c *codec, value *T, write func(wire.Fields, T) wire.Fields, read func(*wire.Reader) T) {
	if c.reading {
		*value = read(&c.reader)
	} else {
		c.fields = write(c.fields, *value)
	}
}

func (c *codec) flag(value *bool)     { field(c, value, wire.Fields.Bool, (*wire.Reader).Bool) }
func (c *codec) text(value *string)   { field(c, value, wire.Fields.Text, (*wire.Reader).Text) }
func (c *codec) bytes(value *[]byte)  { field(c, value, wire.Fields.Bytes, (*wire.Reader).Bytes) }
func (c *codec) failure(value *error) { field(c, value, wire.Fields.Failure, (*wire.Reader).Failure) }

// nodes codes a list of node IDs in a place, which is bytes or data. Only the payload has room for every list.
func (c *codec) nodes(values *[]int, place func(*codec, *[]byte)) {
	var encoded []byte
	if !c.reading {
		encoded = ids.List(*values).Append(nil)
	}
	place(c, &encoded)
	if c.reading {
		var err error
		if *values, err = ids.Parse(encoded); err != nil {
			c.check(wire.Malformed("%v", err))
		}
	}
}

// cause is failure for a message that must have one.
func (c *codec) cause(value *error) {
	c.failure(value)
	if *value == nil {
		c.check(wire.Malformed("a message about a failure has no cause"))
	}
}

// data codes the frame's payload. A message has at most one.
func (c *codec) data(value *[]byte) {
	if c.reading {
		*value = c.payload
	} else {
		c.payload = *value
	}
}
