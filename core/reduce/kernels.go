package reduce

import "github.com/gradwire/gradwire/core/base/tensor"

// A kernel's operands have equally many elements. dst may be the same memory as an input of its own type.
type (
	binaryKernel  func(dst, a, b []byte)
	convertKernel func(dst, source []byte)
	// A foldKernel folds as many leading bytes as fill whole vectors, and returns their number.
	foldKernel func(dst []byte, sources [][]byte) int
	// A stripesKernel does so for whole stripes, if the buffers are long enough to have any, into dst and twin alike.
	stripesKernel func(dst, twin, a, b []byte) int
)

// floatKernels are the operations on one floating-point type that training spends its time in.
type floatKernels struct {
	add     binaryKernel // dst = a + b
	average binaryKernel // dst = (a + b) / 2

	// Only vector sets have these, and only those of x86 have stripes. The second two are for three or more sources,
	// whose partial sums stay in registers.
	addStripes, averageStripes stripesKernel
	sum, mean                  foldKernel

	// For 16-bit floats only.
	accumulate    binaryKernel // dst = a + b, where dst and a are float32
	widen, narrow convertKernel
}

// A kernelSet is one instruction set's kernels.
type kernelSet struct {
	name   string
	floats [tensor.BFloat16 + 1]floatKernels
	// others holds the kernels for the remaining pairs of operation and type. Scalar code covers its gaps.
	others [Xor + 1][tensor.Bool + 1]binaryKernel
	// Only the sets of x86 have these. They are for float32, and the copy for any rows of whole 4-byte words.
	rows [AddRow + 1]rowsAssembly
}

// available holds the sets that this CPU can run, fastest first.
var (
	available = append(vectorSets(), &portable)
	best      = available[0]
)
