package reduce

import (
	"unsafe"

	"github.com/gradwire/gradwire/core/tensor"
)

const (
	// blockBytes is the size of a partial result, which must stay in L1 while the sources stream past it.
	blockBytes     = 4096
	cacheLineBytes = 64
)

func (set *kernelSet) fold(op Op, dtype tensor.DType, dst []byte, sources [][]byte) {
	if err := Check(op, dtype); err != nil {
		panic(err)
	}
	for _, source := range sources {
		requireLength(source, len(dst))
	}
	pair := len(sources) == 2
	switch {
	case len(sources) == 0:
		panic("reduce: nothing to fold")
	case len(sources) == 1:
		if !tensor.Same(dst, sources[0]) {
			copy(dst, sources[0])
		}
	case op == Mean && !dtype.IsFloat():
		integerMean(dtype, dst, sources)
	case pair && op == Mean:
		set.floats[dtype].average(dst, sources[0], sources[1])
	case pair && (op == Sum || !dtype.IsHalf()):
		set.combine(op, dtype, dst, sources[0], sources[1])
	case dtype.IsHalf():
		set.foldHalves(op, dtype, dst, sources)
	default:
		set.foldBlocks(op, dtype, dst, sources)
	}
}

// combine sets dst = a op b. A mean is only summed, and 16-bit floats can only be summed.
func (set *kernelSet) combine(op Op, dtype tensor.DType, dst, a, b []byte) {
	if op == Mean {
		op = Sum
	}
	if op == Sum && dtype.IsFloat() {
		set.floats[dtype].add(dst, a, b)
		return
	}
	combineScalars(op, dtype, dst, a, b)
}

// foldBlocks folds three or more sources. A block of dst is written only by the last step, since dst may be a
// source that has yet to be read.
func (set *kernelSet) foldBlocks(op Op, dtype tensor.DType, dst []byte, sources [][]byte) {
	var memory scratch
	block := memory.block()
	last := len(sources) - 1
	for start := 0; start < len(dst); start += blockBytes {
		end := min(start+blockBytes, len(dst))
		partial := block[:end-start]
		set.combine(op, dtype, partial, sources[0][start:end], sources[1][start:end])
		for _, source := range sources[2:last] {
			set.combine(op, dtype, partial, partial, source[start:end])
		}
		result := dst[start:end]
		set.combine(op, dtype, result, partial, sources[last][start:end])
		if op == Mean {
			set.floats[dtype].divide(result, result, float64(len(sources)))
		}
	}
}

// foldHalves folds two or more sources of 16-bit floats through a block of float32.
func (set *kernelSet) foldHalves(op Op, dtype tensor.DType, dst []byte, sources [][]byte) {
	var partialMemory, operandMemory scratch
	partialBlock, operandBlock := partialMemory.block(), operandMemory.block()
	kernels := &set.floats[dtype]
	for start := 0; start < len(dst); start += blockBytes / 2 {
		end := min(start+blockBytes/2, len(dst))
		partial, operand := partialBlock[:2*(end-start)], operandBlock[:2*(end-start)]
		kernels.widen(partial, sources[0][start:end])
		for _, source := range sources[1:] {
			if op == Sum || op == Mean {
				kernels.accumulate(partial, partial, source[start:end])
				continue
			}
			kernels.widen(operand, source[start:end])
			set.combine(op, tensor.Float32, partial, partial, operand)
		}
		if op == Mean {
			set.floats[tensor.Float32].divide(partial, partial, float64(len(sources)))
		}
		kernels.narrow(dst[start:end], partial)
	}
}

// scratch is stack memory with room for one block that starts on a cache line.
type scratch [blockBytes + cacheLineBytes]byte

// block hides the result from escape analysis, which would move s to the heap because it cannot see into kernels
// behind function values, or into gonum's assembly. No kernel keeps its arguments. The directives rule out any
// call, and so any move of the stack, while the address is an integer.
//
//go:nosplit
//go:norace
//go:nocheckptr
func (s *scratch) block() *[blockBytes]byte {
	address := (uintptr(unsafe.Pointer(s)) + cacheLineBytes - 1) &^ (cacheLineBytes - 1)
	return *(**[blockBytes]byte)(unsafe.Pointer(&address))
}
