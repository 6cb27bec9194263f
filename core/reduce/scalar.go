package reduce

import (
	"math/bits"

	"github.com/gradwire/gradwire/core/base/tensor"
)

type integer interface {
	int8 | uint8 | int16 | int32 | int64
}

// combineScalars sets dst = a op b for the pairs that have no vector kernel.
func combineScalars(op Op, dtype tensor.DType, dst, a, b []byte) {
	switch dtype {
	case tensor.Float32:
		combineNumbers[float32](op, dst, a, b)
	case tensor.Float64:
		combineNumbers[float64](op, dst, a, b)
	case tensor.Int8:
		combineIntegers[int8](op, dst, a, b)
	case tensor.Uint8:
		combineIntegers[uint8](op, dst, a, b)
	case tensor.Int16:
		combineIntegers[int16](op, dst, a, b)
	case tensor.Int32:
		combineIntegers[int32](op, dst, a, b)
	case tensor.Int64:
		combineIntegers[int64](op, dst, a, b)
	case tensor.Bool:
		combineBools(op, dst, a, b)
	default:
		panic("reduce: no scalar kernel for " + dtype.String())
	}
}

// operands views three buffers at one length, which frees the loops over them from bounds checks.
func operands[T tensor.Element](dst, a, b []byte) (result, left, right []T) {
	result = tensor.View[T](dst)
	return result, tensor.View[T](a)[:len(result)], tensor.View[T](b)[:len(result)]
}

func combineNumbers[T tensor.Element](op Op, dst, a, b []byte) {
	result, left, right := operands[T](dst, a, b)
	switch op {
	case Sum:
		for i := range result {
			result[i] = left[i] + right[i]
		}
	case Min:
		for i := range result {
			result[i] = min(left[i], right[i])
		}
	case Max:
		for i := range result {
			result[i] = max(left[i], right[i])
		}
	case Prod:
		for i := range result {
			result[i] = left[i] * right[i]
		}
	default:
		panic("reduce: no scalar kernel for " + op.String())
	}
}

func combineIntegers[T integer](op Op, dst, a, b []byte) {
	result, left, right := operands[T](dst, a, b)
	switch op {
	case And:
		for i := range result {
			result[i] = left[i] & right[i]
		}
	case Or:
		for i := range result {
			result[i] = left[i] | right[i]
		}
	case Xor:
		for i := range result {
			result[i] = left[i] ^ right[i]
		}
	default:
		combineNumbers[T](op, dst, a, b)
	}
}

// combineBools takes any nonzero byte as true, as NumPy does, and writes 0 or 1.
func combineBools(op Op, dst, a, b []byte) {
	switch op {
	case Min, Prod, And:
		for i := range dst {
			dst[i] = truth(a[i]) & truth(b[i])
		}
	case Xor:
		for i := range dst {
			dst[i] = truth(a[i]) ^ truth(b[i])
		}
	default:
		for i := range dst {
			dst[i] = truth(a[i] | b[i])
		}
	}
}

func truth(value byte) byte {
	if value != 0 {
		return 1
	}
	return 0
}

func integerMean(dtype tensor.DType, dst []byte, sources [][]byte) {
	switch dtype {
	case tensor.Int8:
		narrowIntegerMean[int8](dst, sources)
	case tensor.Uint8:
		narrowIntegerMean[uint8](dst, sources)
	case tensor.Int16:
		narrowIntegerMean[int16](dst, sources)
	case tensor.Int32:
		narrowIntegerMean[int32](dst, sources)
	default:
		int64Mean(dst, sources)
	}
}

// narrowIntegerMean is for types whose sum fits in an int64.
func narrowIntegerMean[T int8 | uint8 | int16 | int32](dst []byte, sources [][]byte) {
	result := tensor.View[T](dst)
	for i := range result {
		var sum int64
		for _, source := range sources {
			sum += int64(tensor.View[T](source)[i])
		}
		result[i] = T(sum / int64(len(sources)))
	}
}

// int64Mean sums in 128-bit two's complement. A mean lies between its extremes, so the quotient fits.
func int64Mean(dst []byte, sources [][]byte) {
	result := tensor.View[int64](dst)
	for i := range result {
		var high, low, carry uint64
		for _, source := range sources {
			value := tensor.View[int64](source)[i]
			low, carry = bits.Add64(low, uint64(value), 0)
			high += uint64(value>>63) + carry
		}
		result[i] = divide128(high, low, len(sources))
	}
}

// divide128 divides a two's complement number toward zero. The quotient must fit.
func divide128(high, low uint64, count int) int64 {
	sign := int64(1)
	if int64(high) < 0 {
		var borrow uint64
		low, borrow = bits.Sub64(0, low, 0)
		high, sign = -high-borrow, -1
	}
	magnitude, _ := bits.Div64(high, low, uint64(count))
	return sign * int64(magnitude)
}
