package reduce

import "github.com/gradwire/gradwire/core/tensor"

// A kernel's operands have equally many elements. dst may be the same memory as an input of its own type.
type (
	binaryKernel  func(dst, a, b []byte)
	convertKernel func(dst, source []byte)
	divideKernel  func(dst, source []byte, divisor float64)
)

// floatKernels are the operations on one floating-point type that training spends its time in.
type floatKernels struct {
	add     binaryKernel // dst = a + b
	average binaryKernel // dst = (a + b) / 2

	// For float32 and float64 only.
	divide divideKernel

	// For 16-bit floats only.
	accumulate    binaryKernel // dst = a + b, where dst and a are float32
	widen, narrow convertKernel
}

// A kernelSet is one instruction set's kernels.
type kernelSet struct {
	name   string
	floats [tensor.BFloat16 + 1]floatKernels
}

// available holds the sets that this CPU can run, fastest first.
var (
	available = append(vectorSets(), &portable)
	best      = available[0]
)
