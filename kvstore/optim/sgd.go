package optim

import (
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
)

var sgdClass = &class{
	name: "sgd",
	settings: withCommon(
		setting{"lr", 1e-3, nonNegative},
		setting{"momentum", 0, nonNegative},
		setting{"dampening", 0, upToOne},
		setting{"weight_decay", 0, nonNegative},
		setting{"nesterov", 0, flag},
		setting{"maximize", 0, flag},
	),
	slotNames: []string{"momentum_buffer"},
	newRule:   newSGD,
}

type sgd struct {
	rate, momentum, dampening, decay float64
	nesterov                         bool
}

func newSGD(values map[string]float64) (rule, error) {
	r := &sgd{
		rate: values["lr"], momentum: values["momentum"], dampening: values["dampening"],
		decay: values["weight_decay"], nesterov: values["nesterov"] != 0,
	}
	if r.nesterov && (r.momentum == 0 || r.dampening != 0) {
		return nil, status.Errorf(status.Argument,
			"sgd's nesterov needs a momentum above 0 and a dampening of 0, not %g and %g", r.momentum, r.dampening)
	}
	return r, nil
}

func (r *sgd) slots() uint8 { return slotIf(r.momentum != 0, 0) }

func (r *sgd) apply(kernels *kernelSet, u Update, scale float64) {
	if u.DType == tensor.Float64 {
		runSGD(newSGDStep[float64](r, u.Fresh, scale), chunkOf[float64](&u), 0)
		return
	}
	step, c := newSGDStep[float32](r, u.Fresh, scale), chunkOf[float32](&u)
	runSGD(step, c, kernels.sgd(c, step))
}

// An sgdStep is the coefficients of one update. It is an alias, so that it matches the kernels' signatures.
type sgdStep[T float] = struct {
	scale, decay, rate    T
	momentum, take, floor T
	nesterov              bool
}

func newSGDStep[T float](r *sgd, fresh uint8, scale float64) sgdStep[T] {
	step := sgdStep[T]{
		scale: T(scale), decay: T(r.decay), rate: T(r.rate),
		momentum: T(r.momentum), take: T(1 - r.dampening), floor: T(negligible[T]()), nesterov: r.nesterov,
	}
	if fresh&1 != 0 {
		step.take = 1 // The buffer starts as the first gradient, undampened.
	}
	return step
}

// runSGD updates the elements from start on.
func runSGD[T float](s sgdStep[T], c chunk[T], start int) {
	buffer := c.state[0]
	for i := start; i < len(c.weights); i++ {
		direction := prepare(c.gradient[i], s.scale, c.weights[i], s.decay)
		if len(buffer) > 0 {
			buffer[i] = flush(mul(buffer[i], s.momentum)+mul(direction, s.take), s.floor)
			if s.nesterov {
				direction += mul(buffer[i], s.momentum)
			} else {
				direction = buffer[i]
			}
		}
		c.gradient[i] = c.weights[i] - mul(direction, s.rate)
	}
}
