// Package tensor describes the arrays that callers lend to the library. A tensor is contiguous, and this package
// never copies or frees its data. Sizes computed from a Spec that has passed Check cannot overflow.
package tensor

import "fmt"

// DType is an element type. The values are those of gradwire.h and of the wire.
type DType uint8

// The element types.
const (
	Float32 DType = iota + 1
	Float64
	Float16
	BFloat16
	Int8
	Uint8
	Int32
	Int64
	Int16
	Bool
)

var dtypes = [...]struct {
	name string
	size int
}{
	Float32: {"float32", 4}, Float64: {"float64", 8}, Float16: {"float16", 2}, BFloat16: {"bfloat16", 2},
	Int8: {"int8", 1}, Uint8: {"uint8", 1}, Int32: {"int32", 4}, Int64: {"int64", 8},
	Int16: {"int16", 2}, Bool: {"bool", 1},
}

// Valid reports whether d is one of the constants.
func (d DType) Valid() bool { return d >= Float32 && d <= Bool }

// Size is the bytes in one element of a valid type.
func (d DType) Size() int { return dtypes[d].size }

// IsFloat reports whether d is a floating-point type.
func (d DType) IsFloat() bool { return d >= Float32 && d <= BFloat16 }

// IsHalf reports whether d is a 16-bit float.
func (d DType) IsHalf() bool { return d == Float16 || d == BFloat16 }

// Accumulator is the type in which d is summed.
func (d DType) Accumulator() DType {
	if d.IsHalf() {
		return Float32
	}
	return d
}

func (d DType) String() string {
	if !d.Valid() {
		return fmt.Sprintf("dtype(%d)", uint8(d))
	}
	return dtypes[d].name
}
