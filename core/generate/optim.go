package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// These are package optim's steps for float32. That package does not compile if they differ.
const (
	sgdStep     = "struct{scale, decay, rate, momentum, take, floor float32; nesterov bool}"
	adamStep    = "struct{scale, decay, shrink, beta1, take1, meanFloor, beta2, take2, squareFloor, rate, unbias, eps float32}"
	adagradStep = "struct{scale, decay, rate, eps float32}"
)

const (
	compareNotLess = operand.U8(5) // It is true for a NaN.
	magnitudeBits  = 0x7fffffff
)

// An updater emits an optimizer's kernel. It must do the operations of the portable code in the same order, and
// so uses no fused multiply-add.
type updater struct {
	isa
	streams   []stream
	magnitude reg.VecVirtual
	labels    int
}

// beginUpdate starts a function over dst, the gradient, the weights and the named slots of state.
func beginUpdate(set isa, name, step string, slots []string) *updater {
	buffers := append([]string{"dst", "gradient", "weights"}, slots...)
	text := fmt.Sprintf("func(%s *float32, elements int, step %s)", strings.Join(buffers, ", "), step)
	u := &updater{isa: set, streams: begin(set, name, signature{text, buffers}, slices.Repeat([]int{4}, len(buffers))...)}
	if len(slots) > 0 {
		u.magnitude = set.constant(magnitudeBits)
	}
	return u
}

// run ends the function. For each vector, step gets the prepared gradient, and turns weights into the new ones.
func (u *updater) run(step func(gradient, weights reg.VecVirtual, state []operand.Mem)) {
	loop(u.streams, u.bytes/4, func(at []operand.Mem) {
		gradient, weights := u.times(at[1], "scale"), u.load(at[2])
		build.TESTL(operand.U32(magnitudeBits), field("decay"))
		u.unlessZero(func() { build.VADDPS(u.times(weights, "decay"), gradient, gradient) })
		step(gradient, weights, at[3:])
		build.VMOVUPS(weights, at[0])
	})
}

// field is the address of one of the step's fields.
func field(name string) operand.Mem {
	resolved, err := build.Param("step").Field(name).Resolve()
	if err != nil {
		panic(err)
	}
	return resolved.Addr
}

// coefficient is loaded at each use: that costs no arithmetic unit, and AVX2 has too few registers to keep all.
func (u *updater) coefficient(name string) reg.VecVirtual {
	vector := u.vector()
	build.VBROADCASTSS(field(name), vector)
	return vector
}

func (u *updater) times(value operand.Op, coefficient string) reg.VecVirtual {
	product := u.coefficient(coefficient)
	build.VMULPS(value, product, product)
	return product
}

// unlessZero skips what emit writes if the last test gave zero. The answer is the same for a whole call.
func (u *updater) unlessZero(emit func()) {
	u.labels++
	label := fmt.Sprintf("skip%d", u.labels)
	build.JZ(operand.LabelRef(label))
	emit()
	build.Label(label)
}

// average sets state to state*keep + addend, or to zero if that is smaller than floor, and returns it.
func (u *updater) average(state operand.Mem, keep string, addend reg.VecVirtual, floor string) reg.VecVirtual {
	sum, size := u.times(state, keep), u.vector()
	build.VADDPS(addend, sum, sum)
	u.and(u.magnitude, sum, size)
	if u.bytes == avx512.bytes {
		kept := build.K()
		build.VCMPPS(compareNotLess, u.coefficient(floor), size, kept)
		build.VMOVAPS_Z(sum, kept, sum)
	} else {
		build.VCMPPS(compareNotLess, u.coefficient(floor), size, size)
		u.and(size, sum, sum)
	}
	build.VMOVUPS(sum, state)
	return sum
}

func sgdKernel(set isa, name string, slots ...string) {
	u := beginUpdate(set, name, sgdStep, slots)
	u.run(func(gradient, weights reg.VecVirtual, state []operand.Mem) {
		direction := gradient
		if len(state) > 0 {
			direction = u.average(state[0], "momentum", u.times(gradient, "take"), "floor")
			build.TESTB(operand.U8(1), field("nesterov"))
			u.unlessZero(func() { build.VADDPS(u.times(direction, "momentum"), gradient, direction) })
		}
		build.VSUBPS(u.times(direction, "rate"), weights, weights)
	})
}

func adagradKernel(set isa) {
	u := beginUpdate(set, "adagrad", adagradStep, []string{"sums"})
	u.run(func(gradient, weights reg.VecVirtual, state []operand.Mem) {
		sum := u.vector()
		build.VMULPS(gradient, gradient, sum)
		build.VADDPS(state[0], sum, sum)
		build.VMOVUPS(sum, state[0])
		build.VSQRTPS(sum, sum)
		build.VADDPS(u.coefficient("eps"), sum, sum)
		change := u.times(gradient, "rate")
		build.VDIVPS(sum, change, change)
		build.VSUBPS(change, weights, weights)
	})
}

// mxnetAdagradKernel is for a step with no weight decay and no clipping.
func mxnetAdagradKernel(set isa) {
	u := beginUpdate(set, "mxnetAdagrad", adagradStep, []string{"sums"})
	u.run(func(gradient, weights reg.VecVirtual, state []operand.Mem) {
		sum := u.vector()
		build.VMULPS(gradient, gradient, sum)
		build.VADDPS(state[0], sum, sum)
		build.VMOVUPS(sum, state[0])
		build.VADDPS(u.coefficient("eps"), sum, sum)
		build.VSQRTPS(sum, sum)
		build.VDIVPS(sum, gradient, gradient)
		build.VSUBPS(u.times(gradient, "rate"), weights, weights)
	})
}

func adamKernel(set isa, name string, slots ...string) {
	u := beginUpdate(set, name, adamStep, slots)
	u.run(func(gradient, weights reg.VecVirtual, state []operand.Mem) {
		mean := u.average(state[0], "beta1", u.times(gradient, "take1"), "meanFloor")
		newSquare := u.times(gradient, "take2")
		build.VMULPS(gradient, newSquare, newSquare)
		square := u.average(state[1], "beta2", newSquare, "squareFloor")
		if len(state) > 2 {
			build.VMAXPS(square, u.load(state[2]), square)
			build.VMOVUPS(square, state[2])
		}
		build.VSQRTPS(square, square)
		change, divisor := u.times(mean, "rate"), u.times(square, "unbias")
		build.VADDPS(u.coefficient("eps"), divisor, divisor)
		build.VDIVPS(divisor, change, change)
		build.VSUBPS(change, u.times(weights, "shrink"), weights)
	})
}
