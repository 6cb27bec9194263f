package server

import (
	"bytes"
	"cmp"

	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// terms are protocol.Terms, decoded. Settings and codec are nil for none.
type terms struct {
	settings *optim.Settings
	codec    *compress.Settings
	nonce    uint64
	op       reduce.Op
}

// decoded remembers recent settings, which every push repeats.
type decoded[T any] map[string]*T

func (d decoded[T]) get(encoded []byte, decode func([]byte) (*T, error)) (*T, error) {
	const mostCached = 1024
	if known := d[string(encoded)]; known != nil || len(encoded) == 0 {
		return known, nil
	}
	settings, err := decode(encoded)
	if err == nil {
		if len(d) >= mostCached {
			clear(d)
		}
		d[string(encoded)] = settings
	}
	return settings, err
}

func (s *shard) readTerms(frame *wire.Frame) (read terms, err error) {
	given, err := protocol.ReadTerms(frame)
	if err != nil {
		return read, err
	}
	settings, settingsErr := s.group.settings.get(given.Optimizer, optim.Decode)
	codec, codecErr := s.group.codecs.get(given.Codec, compress.Decode)
	if settings != nil && !s.dtype.IsFloat() || codec != nil && s.dtype.Accumulator() != tensor.Float32 ||
		given.Op != reduce.Sum && (!s.reduction || reduce.Check(given.Op, s.dtype) != nil) {
		return read, wire.Malformed("a push of key %s, which holds %v, has terms that do not suit it", s.name, s.dtype)
	}
	return terms{settings, codec, given.Nonce, given.Op}, cmp.Or(settingsErr, codecErr)
}

func (t *terms) checkEncoding(frame *wire.Frame) error {
	if t.codec == nil && frame.Flags&protocol.Encoded != 0 {
		return wire.Malformed("a chunk is encoded, but its push names no codec")
	}
	return nil
}

type encodable interface {
	comparable
	Encoded() []byte
	String() string
}

func alike[T encodable](a, b T) bool {
	var none T
	return a == b || a != none && b != none && bytes.Equal(a.Encoded(), b.Encoded())
}

func describe[T encodable](settings T, lacking string) string {
	var none T
	if settings == none {
		return lacking
	}
	return settings.String()
}
