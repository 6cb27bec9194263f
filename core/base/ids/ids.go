// Package ids encodes lists of node IDs by their runs, so that a message about a range of nodes is as short in a
// large job as in a small one.
package ids

import (
	"encoding/base64"
	"encoding/binary"
	"errors"
)

// Limit bounds both an ID and the length of a list.
const Limit = 1 << 16

// ErrMalformed is the error of bytes that are no list.
var ErrMalformed = errors.New("a list of nodes is cut short or out of range")

// shortestRun is the fewest steps for which a count is shorter than repeating the step.
const shortestRun = 2

// List holds node IDs, in any order.
type List []int

// Append encodes the list as the steps from each ID to the next, from 0. A step's lowest bit says that a count of
// equal steps follows. So a range takes at most 9 bytes, whatever its stride, and no list takes over 3 for each ID.
func (l List) Append(encoded []byte) []byte {
	for at, last := 0, 0; at < len(l); last = l[at-1] {
		step, count := l[at]-last, 1
		for at+count < len(l) && l[at+count]-l[at+count-1] == step {
			count++
		}
		if count < shortestRun {
			encoded = binary.AppendVarint(encoded, int64(step)<<1)
		} else {
			encoded = binary.AppendVarint(encoded, int64(step)<<1|1)
			encoded = binary.AppendUvarint(encoded, uint64(count))
		}
		at += count
	}
	return encoded
}

// Parse undoes Append.
func Parse(encoded []byte) (list List, err error) {
	for id := int64(0); len(encoded) > 0; {
		step, used := binary.Varint(encoded)
		if used <= 0 {
			return nil, ErrMalformed
		}
		encoded = encoded[used:]
		count := uint64(1)
		if step&1 != 0 {
			if count, used = binary.Uvarint(encoded); used <= 0 {
				return nil, ErrMalformed
			}
			encoded = encoded[used:]
		}
		if count > uint64(Limit-len(list)) {
			return nil, ErrMalformed
		}
		for range count {
			id += step >> 1
			if id < 0 || id >= Limit {
				return nil, ErrMalformed
			}
			list = append(list, int(id))
		}
	}
	return list, nil
}

// MarshalText implements encoding.TextMarshaler.
func (l List) MarshalText() ([]byte, error) {
	return base64.RawStdEncoding.AppendEncode(nil, l.Append(nil)), nil
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (l *List) UnmarshalText(text []byte) error {
	encoded, err := base64.RawStdEncoding.AppendDecode(nil, text)
	if err == nil {
		*l, err = Parse(encoded)
	}
	return err
}
