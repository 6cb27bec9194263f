package main

import (
	"fmt"
	"slices"
	"strings"
)

// A step is one of package optim's, for float32. That package does not compile if they differ.
type step struct {
	coefficients []string
	flag         string // a bool after them, if any
}

var (
	sgdStep     = step{strings.Fields("scale decay rate momentum take floor"), "nesterov"}
	adamStep    = step{strings.Fields("scale decay shrink beta1 take1 meanFloor beta2 take2 squareFloor rate unbias eps"), ""}
	adagradStep = step{strings.Fields("scale decay rate eps"), ""}
)

// These registers are zero if the step has no weight decay, and if its flag is false.
const decays, flagged = "R8", "R9"

var plus, minus, times, over = fadd.on(words4), fsub.on(words4), fmul.on(words4), fdiv.on(words4)

// An updater emits an optimizer's kernel. It must do the operations of the portable code in the same order.
type updater struct {
	*assembler
	coefficient map[string]vector
}

// updateKernel emits a function over dst, the gradient, the weights and the named slots of state. For each vector,
// formula gets the prepared gradient, and turns weights into the new ones.
func (a *assembler) updateKernel(name string, s step, slots []string, formula func(u updater, gradient, weights vector, state []place)) {
	buffers := append([]string{"dst", "gradient", "weights"}, slots...)
	fields, stepAt, stepBytes := strings.Join(s.coefficients, ", ")+" float32", 8*len(buffers)+8, 4*len(s.coefficients)
	if s.flag == "" {
		a.begin(name, buffers, "float32", fmt.Sprintf(", step struct{ %s }", fields), stepBytes)
	} else {
		a.begin(name, buffers, "float32", fmt.Sprintf(", step struct {\n\t%s\n\t%s bool\n}", fields, s.flag), stepBytes+4)
		a.emit("MOVBU step_%s+%d(FP), %s", s.flag, stepAt+stepBytes, flagged)
	}
	u := updater{a, map[string]vector{}}
	for i, field := range s.coefficients {
		u.coefficient[field] = a.vector()
		a.emit("MOVWU step_%s+%d(FP), %s", field, stepAt+4*i, scratch)
		a.emit("VDUP %s, V%d.S4", scratch, u.coefficient[field])
		if field == "decay" {
			a.emit("AND $0x7fffffff, %s, %s", scratch, decays)
		}
	}
	a.loop(vectorBytes/4, slices.Repeat([]int{4}, len(buffers)), func(at []place) {
		gradient, weights := u.scale(a.load(at[1]), "scale"), a.load(at[2])
		a.unlessZero(decays, func() { a.update(plus, gradient, u.product(weights, "decay")) })
		formula(u, gradient, weights, at[3:])
		a.store(weights, at[0])
	})
}

// scale multiplies in place, and product into a new vector.
func (u updater) scale(v vector, by string) vector   { return u.update(times, v, u.coefficient[by]) }
func (u updater) product(v vector, by string) vector { return u.compute(times, v, u.coefficient[by]) }

func (u updater) addEps(v vector) vector { return u.update(plus, v, u.coefficient["eps"]) }

// average sets state to state*keep + addend, or to zero if that is smaller than floor, and returns it.
func (u updater) average(state place, keep string, addend vector, floor string) vector {
	sum := u.update(plus, u.scale(u.load(state), keep), addend)
	u.update(clearWhere, sum, u.compute(facgt.on(words4), u.coefficient[floor], sum))
	u.store(sum, state)
	return sum
}

// addSquare adds the square of the gradient to state, and returns the sum.
func (u updater) addSquare(state place, gradient vector) vector {
	sum := u.update(plus, u.load(state), u.compute(times, gradient, gradient))
	u.store(sum, state)
	return sum
}

func (a *assembler) optimKernels() {
	a.updateKernel("sgd", sgdStep, nil, updater.sgd)
	a.updateKernel("momentum", sgdStep, []string{"buffer"}, updater.sgd)
	a.updateKernel("adagrad", adagradStep, []string{"sums"}, updater.adagrad)
	a.updateKernel("mxnetAdagrad", adagradStep, []string{"sums"}, updater.mxnetAdagrad)
	a.updateKernel("adam", adamStep, []string{"means", "squares"}, updater.adam)
	a.updateKernel("amsgrad", adamStep, []string{"means", "squares", "peaks"}, updater.adam)
}

func (u updater) sgd(gradient, weights vector, state []place) {
	direction := gradient
	if len(state) > 0 {
		direction = u.average(state[0], "momentum", u.product(gradient, "take"), "floor")
		u.unlessZero(flagged, func() { u.update(plus, u.scale(direction, "momentum"), gradient) })
	}
	u.update(minus, weights, u.scale(direction, "rate"))
}

func (u updater) adagrad(gradient, weights vector, state []place) {
	divisor := u.addEps(u.update(squareRoot, u.addSquare(state[0], gradient)))
	u.update(minus, weights, u.update(over, u.scale(gradient, "rate"), divisor))
}

// mxnetAdagrad is for a step with no weight decay and no clipping.
func (u updater) mxnetAdagrad(gradient, weights vector, state []place) {
	divisor := u.update(squareRoot, u.addEps(u.addSquare(state[0], gradient)))
	u.update(minus, weights, u.scale(u.update(over, gradient, divisor), "rate"))
}

func (u updater) adam(gradient, weights vector, state []place) {
	mean := u.average(state[0], "beta1", u.product(gradient, "take1"), "meanFloor")
	square := u.average(state[1], "beta2", u.update(times, u.product(gradient, "take2"), gradient), "squareFloor")
	if len(state) > 2 {
		peak := u.load(state[2]) // fmax would keep a peak that is NaN, which the formula does not.
		u.set(square, insertWhere, peak, u.compute(fcmgt.on(words4), peak, square))
		u.store(square, state[2])
	}
	divisor := u.addEps(u.scale(u.update(squareRoot, square), "unbias"))
	u.update(minus, u.scale(weights, "shrink"), u.update(over, u.scale(mean, "rate"), divisor))
}
