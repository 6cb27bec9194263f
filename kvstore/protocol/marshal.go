package protocol

import (
	"cmp"
	"slices"

	"github.com/gradwire/gradwire/core/wire"
)

// Marshal encodes a message outside any frame, for a log. data is the message's own, and not a copy.
func Marshal(message Message) (fields, data []byte) {
	c := codec{fields: make(wire.Fields, 0, 64)}
	c.message(&message)
	return c.fields, c.payload
}

// Unmarshal undoes Marshal. The message points into both arguments.
func Unmarshal(fields, data []byte) (message Message, err error) {
	c := codec{reading: true, reader: wire.Read(fields), payload: data}
	c.message(&message)
	return message, cmp.Or(c.err, c.reader.Err())
}

// Append encodes a message among other fields, with its data.
func Append(to wire.Fields, message Message) wire.Fields {
	fields, data := Marshal(message)
	return to.Bytes(fields).Bytes(data)
}

// Read undoes Append. The message shares no memory with the reader.
func Read[M Message](from *wire.Reader) (M, error) {
	message, err := Unmarshal(slices.Clone(from.Bytes()), slices.Clone(from.Bytes()))
	typed, expected := message.(M)
	if err == nil && !expected {
		err = wire.Malformed("a record holds a message of type %T", message)
	}
	return typed, cmp.Or(from.Err(), err)
}

// message codes one message within another, with which it shares the payload. Messages nest two deep at most.
func (c *codec) message(field *Message) {
	kind := 0
	if !c.reading {
		kind = kindOf(*field)
	}
	number(c, &kind)
	if kind >= len(kinds) || c.depth == 2 {
		c.check(wire.Malformed("a message holds one of the unknown kind %d, or holds too many", kind))
		*field = new(Done)
		return
	}
	if c.reading {
		*field = newMessage(kind)
	}
	c.depth++
	(*field).code(c)
	c.depth--
}

// list codes items of at least a byte each.
func list[T any](c *codec, items *[]T, item func(*codec, *T)) {
	if !c.reading {
		c.fields = c.fields.Int(len(*items))
	} else if count := c.reader.Int(len(c.reader.Rest())); count > 0 {
		*items = make([]T, count)
	} else {
		*items = nil
	}
	for i := range *items {
		item(c, &(*items)[i])
	}
}

// inPayload codes fields as the payload, which has room for a list as long as a job.
func (c *codec) inPayload(code func(*codec)) {
	inner := codec{reading: c.reading, reader: wire.Read(c.payload)}
	code(&inner)
	if c.reading {
		c.check(cmp.Or(inner.err, inner.reader.Err()))
	} else {
		c.payload = inner.fields
	}
}
