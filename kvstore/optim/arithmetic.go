package optim

import (
	"math"
	"unsafe"

	"github.com/gradwire/gradwire/core/base/tensor"
)

type float interface{ float32 | float64 }

// A chunk is an update's buffers as elements. Unused slots are empty.
type chunk[T float] struct {
	weights, gradient []T
	state             [MaxSlots][]T
}

func chunkOf[T float](u *Update) chunk[T] {
	c := chunk[T]{weights: tensor.View[T](u.Weights), gradient: tensor.View[T](u.Gradient)}
	for slot, state := range u.State {
		c.state[slot] = tensor.View[T](state)
	}
	return c
}

// mul rounds its product. Formulas never use a bare *, which Go fuses with a following addition on some CPUs.
func mul[T float](a, b T) T { return T(a * b) } //nolint:unconvert // The conversion forbids the fusion.

// sqrt is correctly rounded for float32 too, since float64 has over twice its digits.
func sqrt[T float](x T) T { return T(math.Sqrt(float64(x))) }

// prepare scales a gradient and adds weight decay. No decay means no product, which an infinite weight would spoil.
func prepare[T float](gradient, scale, weight, decay T) T {
	if decay == 0 {
		return mul(gradient, scale)
	}
	return mul(gradient, scale) + mul(weight, decay)
}

// flush rounds to zero a running average that is smaller than floor.
//
// Under zero gradients an average decays into the subnormal numbers and sticks there, and many CPUs take a hundred
// times longer on those. Unlike the CPU's own flush-to-zero mode, this works alike in Go and in assembly.
func flush[T float](average, floor T) T {
	if math.Abs(float64(average)) < float64(floor) {
		return 0
	}
	return average
}

// negligible is 2^26 times the least normal number, so that its product with a learning rate is normal too.
func negligible[T float]() float64 {
	if unsafe.Sizeof(T(0)) == 4 {
		return 0x1p-100
	}
	return 0x1p-996
}

// meanFloor is the floor for an average of gradients that is divided by at least eps.
func meanFloor[T float](eps float64) T { return T(min(negligible[T](), eps*0x1p-50)) }

// squareFloor is the floor for an average of squares that decays by beta, and whose root is added to eps. All that
// flushing can lose is less than the rounding of that sum, so with no eps nothing is flushed.
func squareFloor[T float](eps, beta float64) T {
	return T(min(negligible[T](), eps*eps*0x1p-52*(1-beta)))
}
