package optim

import "github.com/gradwire/gradwire/core/base/tensor"

var rmspropClass = &class{
	name: "rmsprop",
	settings: withCommon(
		setting{"lr", 1e-2, nonNegative},
		setting{"alpha", 0.99, upToOne},
		setting{"eps", 1e-8, nonNegative},
		setting{"weight_decay", 0, nonNegative},
		setting{"momentum", 0, nonNegative},
		setting{"centered", 0, flag},
		setting{"maximize", 0, flag},
	),
	slotNames: []string{"square_avg", "momentum_buffer", "grad_avg"},
	newRule: func(values map[string]float64) (rule, error) {
		return &rmsprop{
			rate: values["lr"], alpha: values["alpha"], eps: values["eps"], decay: values["weight_decay"],
			momentum: values["momentum"], centered: values["centered"] != 0,
		}, nil
	},
}

type rmsprop struct {
	rate, alpha, eps, decay, momentum float64
	centered                          bool
}

func (r *rmsprop) slots() uint8 { return 1 | slotIf(r.momentum != 0, 1) | slotIf(r.centered, 2) }

func (r *rmsprop) apply(_ *kernelSet, u Update, scale float64) {
	if u.DType == tensor.Float64 {
		runRMSprop(r, chunkOf[float64](&u), scale)
		return
	}
	runRMSprop(r, chunkOf[float32](&u), float32(scale))
}

func runRMSprop[T float](r *rmsprop, c chunk[T], scale T) {
	squares, buffer, means := c.state[0], c.state[1], c.state[2]
	rate, alpha, take, eps, decay, momentum := T(r.rate), T(r.alpha), T(1-r.alpha), T(r.eps), T(r.decay), T(r.momentum)
	leastSquare, leastMean, leastBuffer := squareFloor[T](r.eps, r.alpha), meanFloor[T](r.eps), T(negligible[T]())
	for i, weight := range c.weights {
		gradient := prepare(c.gradient[i], scale, weight, decay)
		variance := mul(squares[i], alpha) + mul(mul(gradient, take), gradient)
		squares[i] = flush(variance, leastSquare)
		if r.centered {
			means[i] = flush(lerp(means[i], gradient, take), leastMean)
			// Rounding or flushing can take the difference below zero, and its root would be NaN.
			variance = max(variance-mul(means[i], means[i]), 0)
		}
		if len(buffer) == 0 {
			c.gradient[i] = weight - mul(gradient, rate)/(sqrt(variance)+eps)
			continue
		}
		buffer[i] = flush(mul(buffer[i], momentum)+gradient/(sqrt(variance)+eps), leastBuffer)
		c.gradient[i] = weight - mul(buffer[i], rate)
	}
}

// lerp measures from the nearer end, so that it is exact at both.
func lerp[T float](from, to, fraction T) T {
	if fraction < 0.5 {
		return from + mul(to-from, fraction)
	}
	return to - mul(to-from, 1-fraction)
}
