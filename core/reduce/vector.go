//go:build amd64 || arm64

package reduce

import (
	"unsafe"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/tensor"
)

// The generated kernels check no bounds and take only whole vectors.
type (
	binaryAssembly  func(dst, a, b *byte, elements int)
	stripesAssembly func(dst, twin, a, b *byte, stripeBytes int)
	convertAssembly func(dst, source *byte, elements int)
	foldAssembly    func(dst *byte, sources [][]byte, bytes int)
)

// floatAssembly mirrors floatKernels.
type floatAssembly struct {
	add, average, accumulate   binaryAssembly
	addStripes, averageStripes stripesAssembly
	sum, mean                  foldAssembly
	widen, narrow              convertAssembly
}

// bitwise applies a kernel over bytes to every integer type.
func bitwise(kernel binaryAssembly) map[tensor.DType]binaryAssembly {
	kernels := map[tensor.DType]binaryAssembly{}
	for _, dtype := range []tensor.DType{tensor.Int8, tensor.Uint8, tensor.Int16, tensor.Int32, tensor.Int64} {
		size := dtype.Size()
		kernels[dtype] = func(dst, a, b *byte, elements int) { kernel(dst, a, b, elements*size) }
	}
	return kernels
}

func newVectorSet(name string, width vectorBytes, floats map[tensor.DType]floatAssembly, others map[Op]map[tensor.DType]binaryAssembly) *kernelSet {
	set := &kernelSet{name: name}
	for dtype, assembly := range floats {
		size, rest := dtype.Size(), portable.floats[dtype]
		kernels := floatKernels{
			add:     width.binary(assembly.add, rest.add, size, size),
			average: width.binary(assembly.average, rest.average, size, size),
			sum:     width.fold(assembly.sum),
			mean:    width.fold(assembly.mean),
		}
		if assembly.addStripes != nil {
			kernels.addStripes = assembly.addStripes.kernel
			kernels.averageStripes = assembly.averageStripes.kernel
		}
		if dtype.IsHalf() {
			kernels.accumulate = width.binary(assembly.accumulate, rest.accumulate, 4, size)
			kernels.widen = width.convert(assembly.widen, rest.widen, 4, size)
			kernels.narrow = width.convert(assembly.narrow, rest.narrow, size, 4)
		}
		set.floats[dtype] = kernels
	}
	for op, kernels := range others {
		for dtype, assembly := range kernels {
			rest := func(dst, a, b []byte) { combineScalars(op, dtype, dst, a, b) }
			set.others[op][dtype] = width.binary(assembly, rest, dtype.Size(), dtype.Size())
		}
	}
	return set
}

func (assembly stripesAssembly) kernel(dst, twin, a, b []byte) int {
	stripe := buffer.StripeBytes(len(dst))
	if stripe > 0 {
		assembly(&dst[0], &twin[0], &a[0], &b[0], stripe)
	}
	return buffer.Stripes * stripe
}

// vectorBytes is the size of a set's registers. Its methods give whole vectors to assembly, and the rest to
// portable code. Sizes are those of one element.
type vectorBytes int

func (width vectorBytes) whole(data []byte) int { return len(data) & -int(width) }

func (width vectorBytes) binary(assembly binaryAssembly, rest binaryKernel, dstSize, bSize int) binaryKernel {
	return func(dst, a, b []byte) {
		elements := width.whole(b) / bSize
		assembly(unsafe.SliceData(dst), unsafe.SliceData(a), unsafe.SliceData(b), elements)
		if done := elements * dstSize; done < len(dst) {
			rest(dst[done:], a[done:], b[elements*bSize:])
		}
	}
}

func (width vectorBytes) convert(assembly convertAssembly, rest convertKernel, dstSize, sourceSize int) convertKernel {
	return func(dst, source []byte) {
		elements := width.whole(source) / sourceSize
		assembly(unsafe.SliceData(dst), unsafe.SliceData(source), elements)
		rest(dst[elements*dstSize:], source[elements*sourceSize:])
	}
}

func (width vectorBytes) fold(assembly foldAssembly) foldKernel {
	return func(dst []byte, sources [][]byte) int {
		assembly(unsafe.SliceData(dst), sources, width.whole(dst))
		return width.whole(dst)
	}
}
