// Package compress turns a chunk of float32 gradients into fewer bytes, and adds such bytes to a sum.
//
// It is pure arithmetic, and gives the same bits on every CPU. Products are wrapped in float32() so that no
// compiler fuses them with an addition. Encode and Add allocate nothing. Payloads are little-endian.
package compress

//go:generate go run -C ../../core/generate . -pkg compress -out ../../kvstore/compress/kernels_amd64.s -stubs ../../kvstore/compress/kernels_amd64.go

import (
	"encoding/binary"
	"math"

	"github.com/gradwire/gradwire/core/wire"
)

const (
	maxElements = 1 << 16 // in a chunk, so that an index fits a uint16
	floatBytes  = 4
)

// Chunk says which part of which push is being encoded.
type Chunk struct {
	// First and KeyElements say where the chunk lies in its key, which shares out an absolute k.
	First, KeyElements int
	// Nonce differs by key and push. In one round it is equal on all workers and the server.
	Nonce uint64
	// Sender is a worker's rank, or -1 for the server.
	Sender int
	// Carry multiplies the old residual. It is 1 unless the learning rate has changed.
	Carry float32
	// Limit, unless it is 0, lowers the largest magnitude that is encoded.
	Limit float32
}

// A codec is one format. It sees only chunks that are not empty.
type codec interface {
	// limit is the largest magnitude that encode takes.
	limit() float32
	maxBytes(elements int, at Chunk) int
	// encode returns how many bytes of dst it wrote.
	encode(dst []byte, values []float32, at Chunk) int
	// add adds the decoded values times sign, which is 1 or -1.
	add(sum []float32, payload []byte, sign float32) error
}

// MaxBytes is the room that Encode needs for 0 to 65,536 elements. It is at most wire.MaxPayloadBytes.
func (s *Settings) MaxBytes(elements int, at Chunk) int {
	if elements == 0 {
		return 0
	}
	return s.codec.maxBytes(elements, at)
}

// Encode applies momentum, adds the residual, writes the result's code to dst, and keeps what the code lost as the
// new residual. dst has MaxBytes. residual and momentum are as long as values, or nil if unused. It may overwrite
// values.
//
// If a result is not finite, or too large for the codec, Encode changes nothing and ok is false: the chunk should
// then travel whole. With the parameter "flush" it always should, and finite results move from residual to values.
func (s *Settings) Encode(dst []byte, values, residual, momentum []float32, at Chunk) (bytes int, ok bool) {
	if len(values) == 0 {
		return 0, true
	}
	input := correction{values, residual, momentum, s.mu, at.Carry}
	input.requireLengths()
	if s.flush {
		input.flush()
		return 0, false
	}
	limit := s.codec.limit()
	if at.Limit > 0 {
		limit = min(limit, at.Limit)
	}
	if input.peakBits() > math.Float32bits(limit) {
		return 0, false
	}
	bytes = s.codec.encode(dst, input.apply(), at)
	if residual != nil {
		if err := s.codec.add(residual, dst[:bytes], -1); err != nil {
			panic(err) // A codec reads what it has just written.
		}
	}
	return bytes, true
}

// Add decodes a chunk of len(sum) elements and adds it to sum. After an error, sum may hold a part of it.
func (s *Settings) Add(sum []float32, payload []byte) error {
	if len(sum) > maxElements {
		return wire.Malformed("a compressed chunk has %d elements, and the limit is %d", len(sum), maxElements)
	}
	if len(sum) == 0 {
		return checkLength(payload, 0)
	}
	return s.codec.add(sum, payload, 1)
}

func checkLength(payload []byte, want int) error {
	if len(payload) != want {
		return wire.Malformed("a compressed chunk has %d bytes where %d belong", len(payload), want)
	}
	return nil
}

func putFloat(dst []byte, value float32) { binary.LittleEndian.PutUint32(dst, math.Float32bits(value)) }

func readFloat(data []byte) float32 { return math.Float32frombits(binary.LittleEndian.Uint32(data)) }

func readScale(data []byte) (float32, error) {
	scale := readFloat(data)
	if scale >= 0 && scale <= math.MaxFloat32 {
		return scale, nil
	}
	return 0, wire.Malformed("a compressed chunk has the scale %v", scale)
}
