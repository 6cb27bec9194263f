package table

import (
	"fmt"
	"math"
	"slices"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/reduce"
)

// Precision is the type in which a table stores its weights. Callers, and optimizer state, use float32 in any case.
type Precision uint8

// The precisions.
const (
	Float32 Precision = iota
	Float16
	BFloat16
)

var precisionTypes = []tensor.DType{tensor.Float32, tensor.Float16, tensor.BFloat16}

// PrecisionOf refuses a type that no table can have.
func PrecisionOf(dtype tensor.DType) (Precision, error) {
	found := slices.Index(precisionTypes, dtype)
	if found < 0 {
		return 0, unknownPrecision(dtype.String())
	}
	return Precision(found), nil
}

func unknownPrecision(name string) error {
	return status.Errorf(status.Argument, "a table's dtype cannot be %s; use float32, float16 or bfloat16", name)
}

// DType is that of a stored element.
func (p Precision) DType() tensor.DType { return precisionTypes[p] }

func (p Precision) String() string {
	if p > BFloat16 {
		return fmt.Sprint(uint8(p))
	}
	return p.DType().String()
}

// MarshalText gives the name.
func (p Precision) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// UnmarshalText takes a name.
func (p *Precision) UnmarshalText(text []byte) error {
	found := slices.IndexFunc(precisionTypes, func(dtype tensor.DType) bool { return dtype.String() == string(text) })
	if found < 0 {
		return unknownPrecision(string(text))
	}
	*p = Precision(found)
	return nil
}

func (p Precision) largest() float64 {
	return [...]float64{math.MaxFloat32, 65504, 0x1.fep127}[p]
}

func (s *Spec) storedBytes() int { return s.Dim * s.DType.DType().Size() }

// ReadWeights copies a row as float32.
func (t *Table) ReadWeights(slot int32, into []float32) {
	if t.spec.DType == Float32 {
		copy(tensor.BytesOf(into), t.Stored(slot))
	} else {
		reduce.Widen(t.spec.DType.DType(), tensor.BytesOf(into), t.Stored(slot))
	}
}

// Narrow rounds a row to the nearest stored values. The result lasts until the next call of the table.
func (t *Table) Narrow(row []float32) []byte {
	if t.spec.DType == Float32 {
		return tensor.BytesOf(row)
	}
	reduce.Narrow(t.spec.DType.DType(), t.narrowedRow(), tensor.BytesOf(row))
	return t.narrowed
}

func (t *Table) narrowedRow() []byte {
	if t.narrowed == nil && t.spec.DType != Float32 {
		t.narrowed = make([]byte, t.spec.storedBytes())
	}
	return t.narrowed
}

// Convert is Narrow for a row of any precision and alignment.
func (t *Table) Convert(from Precision, row []byte) []byte {
	if from == t.spec.DType {
		return row
	}
	if t.widened == nil {
		t.widened = make([]float32, t.spec.Dim)
	}
	reduce.Widen(from.DType(), tensor.BytesOf(t.widened), slices.Clone(row))
	return t.Narrow(t.widened)
}

func (t *Table) storeFirst(id int64, slot int32) {
	if t.spec.DType == Float32 {
		t.spec.firstValue(id, tensor.View[float32](t.Stored(slot)))
		return
	}
	if t.widened == nil {
		t.widened = make([]float32, t.spec.Dim)
	}
	t.spec.firstValue(id, t.widened)
	copy(t.Stored(slot), t.Narrow(t.widened))
}

// Rounding stores the results of one update in 16 bits. Each goes to one of its two neighbors, with odds that make its
// expectation exact, so that updates smaller than the gap between them still add up.
//
// The draws depend only on the seed, the id and the number of the update. So they are the same on every copy, on any
// number of servers, and after a load.
type Rounding struct {
	precision Precision
	stream    uint64
}

// Rounding is for the update that Steps has just counted. Updates with no optimizer have draws of their own.
func (t *Table) Rounding(optimized bool) Rounding {
	number := t.Steps
	if !optimized {
		number = ^number
	}
	return Rounding{t.spec.DType, mix(mix(t.spec.Seed) + number*golden)}
}

// Store spoils row.
func (r Rounding) Store(id int64, into []byte, row []float32) {
	stream, bits := mix(r.stream^mix(uint64(id)+golden)), tensor.View[uint32](tensor.BytesOf(row))
	lost, least := uint32(1<<16-1), uint32(0)
	if r.precision == Float16 {
		lost, least = 1<<13-1, math.Float32bits(smallestNormalFloat16)
	}
	for ; len(bits) >= 4; bits = bits[4:] {
		stream += golden
		word := mix(stream)
		if isPlain(bits[0], least) && isPlain(bits[1], least) && isPlain(bits[2], least) && isPlain(bits[3], least) {
			bits[0] = roundPlain(bits[0], uint32(word), lost)
			bits[1] = roundPlain(bits[1], uint32(word>>16), lost)
			bits[2] = roundPlain(bits[2], uint32(word>>32), lost)
			bits[3] = roundPlain(bits[3], uint32(word>>48), lost)
		} else {
			roundAny(bits[:4], word, lost, least)
		}
	}
	roundAny(bits, mix(stream+golden), lost, least)
	reduce.Narrow(r.precision.DType(), into, tensor.BytesOf(row))
}

const (
	smallestNormalFloat16 = 0x1p-14
	signBit               = 1 << 31
	infinityBits          = 0xff << 23
)

// isPlain reports whether a float32 is finite, and no smaller than least.
func isPlain(bits, least uint32) bool { return bits&^signBit-least < infinityBits-least }

// roundPlain clears the lost bits of a fraction, and rounds its size up with the odds that they stood for.
func roundPlain(bits, random, lost uint32) uint32 { return (bits + random&lost) &^ lost }

// roundAny takes 16 bits of word for each value.
func roundAny(values []uint32, word uint64, lost, least uint32) {
	for i, bits := range values {
		random := uint32(word >> (16 * i))
		switch {
		case isPlain(bits, least):
			values[i] = roundPlain(bits, random, lost)
		case bits&^signBit < least:
			// Subnormal values are spaced like those just above them.
			raised := math.Float32bits(math.Float32frombits(bits&^signBit) + smallestNormalFloat16)
			values[i] = bits&signBit | math.Float32bits(math.Float32frombits(roundPlain(raised, random, lost))-smallestNormalFloat16)
		}
	}
}
