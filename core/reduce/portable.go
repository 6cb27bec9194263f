package reduce

import (
	"unsafe"

	"gonum.org/v1/gonum/blas/gonum"
	"gonum.org/v1/gonum/floats"

	"github.com/gradwire/gradwire/core/base/tensor"
)

// portable runs on any CPU. It also finishes the elements that do not fill a vector in the other sets.
var portable = kernelSet{
	name: "portable",
	floats: [...]floatKernels{
		tensor.Float32: {add: addFloat32, average: averageFloat32},
		tensor.Float64: {add: addFloat64, average: averageFloat64},
		tensor.Float16: {
			add: addFloat16, average: averageFloat16,
			accumulate: accumulateFloat16, widen: widenFloat16, narrow: narrowFloat16,
		},
		tensor.BFloat16: {
			add: addBFloat16, average: averageBFloat16,
			accumulate: accumulateBFloat16, widen: widenBFloat16, narrow: narrowBFloat16,
		},
	},
}

var blas gonum.Implementation

func address(data []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(data))) }

func addFloat32(dst, a, b []byte) {
	// gonum's SSE code faults on elements that are not aligned, as those inside a message may be.
	if address(dst)%4 != 0 {
		combineNumbers[float32](Sum, dst, a, b)
		return
	}
	// BLAS adds in place, so the operand that is dst, if either is, must be the one added to.
	if tensor.Same(dst, b) {
		a, b = b, a
	}
	inPlace := tensor.Same(dst, a)
	for start := 0; start < len(dst); start += blockBytes {
		end := min(start+blockBytes, len(dst))
		if !inPlace {
			copy(dst[start:end], a[start:end])
		}
		result := tensor.View[float32](dst[start:end])
		blas.Saxpy(len(result), 1, tensor.View[float32](b[start:end]), 1, result, 1)
	}
}

func addFloat64(dst, a, b []byte) {
	if (address(dst)|address(a)|address(b))%8 != 0 {
		combineNumbers[float64](Sum, dst, a, b)
		return
	}
	floats.AddTo(operands[float64](dst, a, b))
}

func averageFloat32(dst, a, b []byte) { average(operands[float32](dst, a, b)) }
func averageFloat64(dst, a, b []byte) { average(operands[float64](dst, a, b)) }

func average[T float32 | float64](result, left, right []T) {
	for i := range result {
		result[i] = (left[i] + right[i]) / 2
	}
}

// divide does not scale by a reciprocal, which would round twice.
func divide[T float32 | float64](values []T, divisor int) {
	for i := range values {
		values[i] /= T(divisor)
	}
}

// The loops below are spelled out for each format so that the conversions are inlined.

func addFloat16(dst, a, b []byte) {
	result, left, right := operands[uint16](dst, a, b)
	for i := range result {
		result[i] = toFloat16(fromFloat16(left[i]) + fromFloat16(right[i]))
	}
}

func averageFloat16(dst, a, b []byte) {
	result, left, right := operands[uint16](dst, a, b)
	for i := range result {
		result[i] = toFloat16((fromFloat16(left[i]) + fromFloat16(right[i])) / 2)
	}
}

func accumulateFloat16(dst, a, b []byte) {
	result, left := tensor.View[float32](dst), tensor.View[float32](a)
	for i, half := range tensor.View[uint16](b) {
		result[i] = left[i] + fromFloat16(half)
	}
}

func widenFloat16(dst, source []byte) {
	result := tensor.View[float32](dst)
	for i, half := range tensor.View[uint16](source) {
		result[i] = fromFloat16(half)
	}
}

func narrowFloat16(dst, source []byte) {
	result := tensor.View[uint16](dst)
	for i, value := range tensor.View[float32](source) {
		result[i] = toFloat16(value)
	}
}

func addBFloat16(dst, a, b []byte) {
	result, left, right := operands[uint16](dst, a, b)
	for i := range result {
		result[i] = toBFloat16(fromBFloat16(left[i]) + fromBFloat16(right[i]))
	}
}

func averageBFloat16(dst, a, b []byte) {
	result, left, right := operands[uint16](dst, a, b)
	for i := range result {
		result[i] = toBFloat16((fromBFloat16(left[i]) + fromBFloat16(right[i])) / 2)
	}
}

func accumulateBFloat16(dst, a, b []byte) {
	result, left := tensor.View[float32](dst), tensor.View[float32](a)
	for i, half := range tensor.View[uint16](b) {
		result[i] = left[i] + fromBFloat16(half)
	}
}

func widenBFloat16(dst, source []byte) {
	result := tensor.View[float32](dst)
	for i, half := range tensor.View[uint16](source) {
		result[i] = fromBFloat16(half)
	}
}

func narrowBFloat16(dst, source []byte) {
	result := tensor.View[uint16](dst)
	for i, value := range tensor.View[float32](source) {
		result[i] = toBFloat16(value)
	}
}
