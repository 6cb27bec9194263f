//go:build amd64 || arm64

package optim

import "unsafe"

// assembly is one instruction set's generated kernels. They check no bounds and take only whole vectors.
type assembly struct {
	lanes                 int
	plainSGD              func(dst, gradient, weights *float32, elements int, step sgdStep[float32])
	momentumSGD           func(dst, gradient, weights, buffer *float32, elements int, step sgdStep[float32])
	plainAdam             func(dst, gradient, weights, means, squares *float32, elements int, step adamStep[float32])
	amsgradAdam           func(dst, gradient, weights, means, squares, peaks *float32, elements int, step adamStep[float32])
	adagrad, mxnetAdagrad adagradAssembly
}

type adagradAssembly func(dst, gradient, weights, sums *float32, elements int, step adagradStep[float32])

func (a *assembly) set(name string) *kernelSet {
	return &kernelSet{name, a.sgd, a.adam, a.overChunk(a.adagrad), a.overChunk(a.mxnetAdagrad)}
}

func (a *assembly) overChunk(kernel adagradAssembly) func(chunk[float32], adagradStep[float32]) int {
	return func(c chunk[float32], step adagradStep[float32]) int {
		gradient, elements := unsafe.SliceData(c.gradient), len(c.weights)&-a.lanes
		kernel(gradient, gradient, unsafe.SliceData(c.weights), unsafe.SliceData(c.state[0]), elements, step)
		return elements
	}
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
