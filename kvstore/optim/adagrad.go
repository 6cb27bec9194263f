package optim

import "github.com/gradwire/gradwire/core/tensor"

var adagradClass = &class{
	name: "adagrad",
	settings: withCommon(
		setting{"lr", 1e-2, nonNegative},
		setting{"lr_decay", 0, nonNegative},
		setting{"weight_decay", 0, nonNegative},
		setting{"initial_accumulator_value", 0, nonNegative},
		setting{"eps", 1e-10, nonNegative},
		setting{"maximize", 0, flag},
	),
	slotNames: []string{"sum"},
	newRule: func(values map[string]float64) (rule, error) {
		return &adagrad{
			rate: values["lr"], rateDecay: values["lr_decay"], decay: values["weight_decay"],
			initialSum: values["initial_accumulator_value"], eps: values["eps"],
		}, nil
	},
}

type adagrad struct{ rate, rateDecay, decay, initialSum, eps float64 }

func (r *adagrad) slots() uint8 { return 1 }

func (r *adagrad) apply(_ *kernelSet, u Update, scale float64) {
	if u.DType == tensor.Float64 {
		runAdagrad(r, &u, scale)
		return
	}
	runAdagrad(r, &u, float32(scale))
}

func runAdagrad[T float](r *adagrad, u *Update, scale T) {
	c := chunkOf[T](u)
	sums := c.state[0]
	if u.Fresh&1 != 0 {
		for i := range sums {
			sums[i] = T(r.initialSum)
		}
	}
	rate, decay, eps := T(r.rate/(1+mul(float64(u.Step-1), r.rateDecay))), T(r.decay), T(r.eps)
	for i, weight := range c.weights {
		gradient := prepare(c.gradient[i], scale, weight, decay)
		sums[i] += mul(gradient, gradient)
		c.gradient[i] = weight - mul(gradient, rate)/(sqrt(sums[i])+eps)
	}
}
