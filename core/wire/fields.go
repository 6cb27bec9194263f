package wire

import (
	"encoding/binary"
	"strings"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
)

// maxMessageBytes keeps an error's text, with other fields beside it, within a frame's Meta.
const maxMessageBytes = 8 << 10

// Fields builds a frame's Meta: varints and length-prefixed bytes, read back in order by a Reader.
type Fields []byte

// Int appends a number that is not negative.
func (f Fields) Int(value int) Fields { return binary.AppendUvarint(f, uint64(value)) }

// Text appends a string.
func (f Fields) Text(value string) Fields { return append(f.Int(len(value)), value...) }

// Bytes appends a byte string.
func (f Fields) Bytes(value []byte) Fields { return append(f.Int(len(value)), value...) }

// Ints appends a list of numbers that are not negative.
func (f Fields) Ints(values []int) Fields {
	f = f.Int(len(values))
	for _, value := range values {
		f = f.Int(value)
	}
	return f
}

// Spec appends a dtype and shape.
func (f Fields) Spec(spec tensor.Spec) Fields {
	f = f.Int(int(spec.DType)).Int(len(spec.Shape))
	for _, extent := range spec.Shape {
		f = f.Int(int(extent))
	}
	return f
}

// Failure appends an error, which may be nil.
func (f Fields) Failure(err error) Fields {
	if err == nil {
		return f.Int(int(status.OK))
	}
	message := err.Error()
	if len(message) > maxMessageBytes {
		message = strings.ToValidUTF8(message[:maxMessageBytes], "") + "..."
	}
	return f.Int(int(status.CodeOf(err))).Text(message)
}

// Reader decodes Fields. After the first bad field every read returns zero, so check Err once, at the end.
type Reader struct {
	rest   []byte
	failed bool
}

// Read starts decoding.
func Read(encoded []byte) Reader { return Reader{rest: encoded} }

// Err reports whether any read so far ran past the end or out of range.
func (r *Reader) Err() error {
	if r.failed {
		return Malformed("a message's fields are cut short or out of range")
	}
	return nil
}

// Rest returns what has not been read.
func (r *Reader) Rest() []byte { return r.rest }

func (r *Reader) fail() { r.failed, r.rest = true, nil }

// Int reads a number from 0 to limit.
func (r *Reader) Int(limit int) int {
	value, used := binary.Uvarint(r.rest)
	if used <= 0 || limit < 0 || value > uint64(limit) {
		r.fail()
		return 0
	}
	r.rest = r.rest[used:]
	return int(value)
}

// Bytes reads a byte string, without a copy.
func (r *Reader) Bytes() []byte {
	length := r.Int(len(r.rest))
	if length > len(r.rest) {
		r.fail()
		return nil
	}
	value := r.rest[:length]
	r.rest = r.rest[length:]
	return value
}

// Text reads a string.
func (r *Reader) Text() string { return string(r.Bytes()) }

// Ints reads a list of numbers, each from 0 to limit.
func (r *Reader) Ints(limit int) []int {
	values := make([]int, r.Int(len(r.rest)))
	for i := range values {
		values[i] = r.Int(limit)
	}
	return values
}

// Spec reads a dtype and shape that pass Check.
func (r *Reader) Spec() tensor.Spec {
	spec := tensor.Spec{DType: tensor.DType(r.Int(255))}
	spec.Shape = make([]int64, r.Int(tensor.MaxDimensions))
	for i := range spec.Shape {
		spec.Shape[i] = int64(r.Int(tensor.MaxBytes))
	}
	if spec.Check() != nil {
		r.fail()
		return tensor.Spec{DType: tensor.Uint8}
	}
	return spec
}

// Failure reads an error, which may be nil.
func (r *Reader) Failure() error {
	code := status.Code(r.Int(int(status.Internal)))
	if code == status.OK {
		return nil
	}
	return &status.Error{Code: code, Message: r.Text()}
}

// Bool appends a flag.
func (f Fields) Bool(value bool) Fields {
	if value {
		return f.Int(1)
	}
	return f.Int(0)
}

// Bool reads a flag.
func (r *Reader) Bool() bool { return r.Int(1) == 1 }
