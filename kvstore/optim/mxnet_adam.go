package optim

import "math"

var mxnetAdamClass = &class{
	name: "mxnet.adam",
	settings: mxnetSettings(1e-3,
		setting{"beta1", 0.9, belowOne},
		setting{"beta2", 0.999, belowOne},
		setting{"epsilon", 1e-8, nonNegative},
		setting{"begin_num_update", 0, nonNegative},
	),
	slotNames: []string{"mean", "var"},
	newRule: func(values map[string]float64) (rule, error) {
		return &mxnetRule{values, 0b11, runMXNetAdam[float32], runMXNetAdam[float64]}, nil
	},
}

// runMXNetAdam puts both bias corrections in the rate, so epsilon is added to the uncorrected root.
func runMXNetAdam[T float](s mxnetStep[T], values map[string]float64, c chunk[T], step uint64) {
	beta1, beta2, eps := values["beta1"], values["beta2"], values["epsilon"]
	count := values["begin_num_update"] + float64(step)
	rate := T(values["lr"] * math.Sqrt(1-math.Pow(beta2, count)) / (1 - math.Pow(beta1, count)))
	leastMean, leastSquare := meanFloor[T](eps), squareFloor[T](eps, beta2)
	means, squares := c.state[0], c.state[1]
	for i, weight := range c.weights {
		gradient := s.decayedThenClipped(c.gradient[i], weight)
		means[i] = flush(mul(means[i], T(beta1))+mul(gradient, 1-T(beta1)), leastMean)
		squares[i] = flush(mul(squares[i], T(beta2))+mul(mul(gradient, gradient), 1-T(beta2)), leastSquare)
		c.gradient[i] = weight - mul(means[i], rate)/(sqrt(squares[i])+T(eps))
	}
}
