// Package reduce combines tensors element by element, with the widest kernels that the CPU has.
//
// Every function is safe for concurrent use, allocates nothing, and gives the same bits on every CPU, NaN
// payloads aside. Buffers hold whole elements. Buffers of unequal length, or a pair that Check refuses, are a
// bug in the caller: they panic before anything is written.
package reduce

//go:generate go run -C ../generate . -pkg reduce -out ../reduce/kernels_amd64.s -stubs ../reduce/kernels_amd64.go
//go:generate go run -C ../generate ./neon -pkg reduce -out ../reduce/kernels_arm64

import (
	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/tensor"
)

// Kernels names the kernel set in use: "avx512", "avx2", "neon" or "portable".
func Kernels() string { return best.name }

// Fold sets dst[i] = ((sources[0][i] op sources[1][i]) op sources[2][i])..., in exactly that order. It takes
// one or more sources, each as long as dst, which may be exactly the same memory as any of them.
//
// 16-bit floats are combined, and divided for a mean, in float32, then rounded once. The mean of integers is
// their exact sum divided toward zero; other integer operations wrap. Min and max propagate NaN, and put -0
// below +0. For bool, sum and max are "or", and prod and min are "and".
func Fold(op Op, dtype tensor.DType, dst []byte, sources [][]byte) {
	best.fold(op, dtype, dst, sources)
}

// FoldTwice is Fold of a pair into both dst and twin, which differ. Either may be exactly the same memory as a source.
func FoldTwice(op Op, dtype tensor.DType, dst, twin []byte, pair *[2][]byte) {
	best.foldTwice(op, dtype, dst, twin, pair)
}

// Accumulate adds source, of dtype, to accumulator, which has as many elements of dtype.Accumulator().
func Accumulate(dtype tensor.DType, accumulator, source []byte) {
	best.accumulate(dtype, accumulator, source)
}

// Widen converts source, of dtype, to dst, of dtype.Accumulator(). It is exact.
func Widen(dtype tensor.DType, dst, source []byte) { best.widen(dtype, dst, source) }

// Narrow converts source, of dtype.Accumulator(), to dst, of dtype. It rounds to nearest even, and NaN stays NaN.
func Narrow(dtype tensor.DType, dst, source []byte) { best.narrow(dtype, dst, source) }

func (set *kernelSet) accumulate(dtype tensor.DType, accumulator, source []byte) {
	requireLength(accumulator, widenedBytes(dtype, source))
	if dtype.IsHalf() {
		set.floats[dtype].accumulate(accumulator, accumulator, source)
		return
	}
	set.foldPair(Sum, dtype, accumulator, accumulator, source)
}

func (set *kernelSet) widen(dtype tensor.DType, dst, source []byte) {
	requireLength(dst, widenedBytes(dtype, source))
	if dtype.IsHalf() {
		set.floats[dtype].widen(dst, source)
		return
	}
	buffer.Copy(dst, source)
}

func (set *kernelSet) narrow(dtype tensor.DType, dst, source []byte) {
	requireLength(source, widenedBytes(dtype, dst))
	if dtype.IsHalf() {
		set.floats[dtype].narrow(dst, source)
		return
	}
	copy(dst, source)
}

func widenedBytes(dtype tensor.DType, data []byte) int {
	if dtype.IsHalf() {
		return 2 * len(data)
	}
	return len(data)
}

// requireLength stands in for the bounds checks that assembly lacks.
func requireLength(data []byte, bytes int) {
	if len(data) != bytes {
		panic("reduce: the buffers differ in length")
	}
}

// Divide turns a sum of count float32 or float64 tensors into their mean.
func Divide(dtype tensor.DType, sum []byte, count int) {
	if dtype == tensor.Float32 {
		divide(tensor.View[float32](sum), count)
	} else {
		divide(tensor.View[float64](sum), count)
	}
}
