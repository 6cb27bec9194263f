package reduce

import (
	"sync"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/tensor"
)

const (
	// blockBytes is the size of a partial result, which must stay in L1 while the sources stream past it.
	blockBytes = 4096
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
			buffer.Copy(dst, sources[0])
		}
	case op == Mean && !dtype.IsFloat():
		integerMean(dtype, dst, sources)
	case pair && (op <= Mean || !dtype.IsHalf()):
		set.foldPair(op, dtype, dst, sources[0], sources[1])
	case dtype.IsHalf():
		set.foldHalves(op, dtype, dst, sources, set.foldVectors(op, dtype, dst, sources))
	default:
		set.foldBlocks(op, dtype, dst, sources, set.foldVectors(op, dtype, dst, sources))
	}
}

func (set *kernelSet) foldTwice(op Op, dtype tensor.DType, dst, twin []byte, pair *[2][]byte) {
	for _, other := range [...][]byte{twin, pair[0], pair[1]} {
		requireLength(other, len(dst))
	}
	done := set.foldStripes(op, dtype, dst, twin, pair[0], pair[1])
	if done > 0 {
		set.foldPair(op, dtype, dst[done:], pair[0][done:], pair[1][done:])
	} else {
		set.fold(op, dtype, dst, pair[:])
	}
	buffer.Copy(twin[done:], dst[done:])
}

func (set *kernelSet) foldPair(op Op, dtype tensor.DType, dst, a, b []byte) {
	done := set.foldStripes(op, dtype, dst, dst, a, b)
	if op == Mean {
		set.floats[dtype].average(dst[done:], a[done:], b[done:])
	} else {
		set.combine(op, dtype, dst[done:], a[done:], b[done:])
	}
}

// foldStripes folds the leading bytes of a large pair, and returns their number.
func (set *kernelSet) foldStripes(op Op, dtype tensor.DType, dst, twin, a, b []byte) int {
	switch {
	case op > Mean || !dtype.IsFloat() || set.floats[dtype].addStripes == nil:
		return 0
	case op == Mean:
		return set.floats[dtype].averageStripes(dst, twin, a, b)
	}
	return set.floats[dtype].addStripes(dst, twin, a, b)
}

// foldVectors folds what one pass through registers can, and returns the bytes that it has done.
func (set *kernelSet) foldVectors(op Op, dtype tensor.DType, dst []byte, sources [][]byte) int {
	if op > Mean || !dtype.IsFloat() || set.floats[dtype].sum == nil {
		return 0
	}
	kernel := set.floats[dtype].sum
	if op == Mean {
		kernel = set.floats[dtype].mean
	}
	return kernel(dst, sources)
}

// combine sets dst = a op b. A mean is only summed, and 16-bit floats can only be summed.
func (set *kernelSet) combine(op Op, dtype tensor.DType, dst, a, b []byte) {
	if op == Mean {
		op = Sum
	}
	switch kernel := set.others[op][dtype]; {
	case op == Sum && dtype.IsFloat():
		set.floats[dtype].add(dst, a, b)
	case kernel != nil:
		kernel(dst, a, b)
	default:
		combineScalars(op, dtype, dst, a, b)
	}
}

// foldBlocks folds three or more sources, after the first doneBytes. A block of dst is written only by the last
// step, since dst may be a source that has yet to be read.
func (set *kernelSet) foldBlocks(op Op, dtype tensor.DType, dst []byte, sources [][]byte, doneBytes int) {
	if doneBytes == len(dst) {
		return
	}
	memory := scratches.Get().(*scratch)
	defer scratches.Put(memory)
	last := len(sources) - 1
	for start := doneBytes; start < len(dst); start += blockBytes {
		end := min(start+blockBytes, len(dst))
		partial := memory.partial[:end-start]
		set.combine(op, dtype, partial, sources[0][start:end], sources[1][start:end])
		for _, source := range sources[2:last] {
			set.combine(op, dtype, partial, partial, source[start:end])
		}
		result := dst[start:end]
		set.combine(op, dtype, result, partial, sources[last][start:end])
		if op == Mean {
			Divide(dtype, result, len(sources))
		}
	}
}

// foldHalves folds two or more sources of 16-bit floats, after the first doneBytes, through a block of float32.
func (set *kernelSet) foldHalves(op Op, dtype tensor.DType, dst []byte, sources [][]byte, doneBytes int) {
	if doneBytes == len(dst) {
		return
	}
	memory := scratches.Get().(*scratch)
	defer scratches.Put(memory)
	kernels := &set.floats[dtype]
	for start := doneBytes; start < len(dst); start += blockBytes / 2 {
		end := min(start+blockBytes/2, len(dst))
		partial, operand := memory.partial[:2*(end-start)], memory.operand[:2*(end-start)]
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
			divide(tensor.View[float32](partial), len(sources))
		}
		kernels.narrow(dst[start:end], partial)
	}
}

// scratch is on the heap, where its size aligns it. A stack moves, and kernels behind function values hide its uses.
type scratch struct{ partial, operand [blockBytes]byte }

var scratches = sync.Pool{New: func() any { return new(scratch) }}
