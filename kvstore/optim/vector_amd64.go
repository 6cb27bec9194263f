package optim

import (
	"unsafe"

	"github.com/klauspost/cpuid/v2"
)

// assembly is one instruction set's generated kernels. They check no bounds and take only whole vectors.
type assembly struct {
	lanes       int
	plainSGD    func(dst, gradient, weights *float32, elements int, step sgdStep[float32])
	momentumSGD func(dst, gradient, weights, buffer *float32, elements int, step sgdStep[float32])
	plainAdam   func(dst, gradient, weights, means, squares *float32, elements int, step adamStep[float32])
	amsgradAdam func(dst, gradient, weights, means, squares, peaks *float32, elements int, step adamStep[float32])
}

var (
	avx2   = &assembly{8, sgdAVX2, momentumAVX2, adamAVX2, amsgradAVX2}
	avx512 = &assembly{16, sgdAVX512, momentumAVX512, adamAVX512, amsgradAVX512}
)

// vectorSets returns the sets that the CPU has and whose registers the operating system saves, fastest first.
func vectorSets() []*kernelSet {
	var sets []*kernelSet
	if cpuid.CPU.Supports(cpuid.AVX, cpuid.AVX2, cpuid.AVX512F) {
		sets = append(sets, &kernelSet{"avx512", avx512.sgd, avx512.adam})
	}
	if cpuid.CPU.Supports(cpuid.AVX, cpuid.AVX2) {
		sets = append(sets, &kernelSet{"avx2", avx2.sgd, avx2.adam})
	}
	return sets
}

func (a *assembly) sgd(c chunk[float32], step sgdStep[float32]) int {
	gradient, weights, elements := unsafe.SliceData(c.gradient), unsafe.SliceData(c.weights), len(c.weights)&-a.lanes
	if buffer := c.state[0]; len(buffer) > 0 {
		a.momentumSGD(gradient, gradient, weights, &buffer[0], elements, step)
	} else {
		a.plainSGD(gradient, gradient, weights, elements, step)
	}
	return elements
}

func (a *assembly) adam(c chunk[float32], step adamStep[float32]) int {
	gradient, weights, elements := unsafe.SliceData(c.gradient), unsafe.SliceData(c.weights), len(c.weights)&-a.lanes
	means, squares := unsafe.SliceData(c.state[0]), unsafe.SliceData(c.state[1])
	if peaks := c.state[2]; len(peaks) > 0 {
		a.amsgradAdam(gradient, gradient, weights, means, squares, &peaks[0], elements, step)
	} else {
		a.plainAdam(gradient, gradient, weights, means, squares, elements, step)
	}
	return elements
}
