package optim

var mxnetRMSpropClass = &class{
	name: "mxnet.rmsprop",
	settings: mxnetSettings(1e-3,
		setting{"gamma1", 0.9, upToOne},
		setting{"gamma2", 0.9, nonNegative},
		setting{"epsilon", 1e-8, nonNegative},
		setting{"centered", 0, flag},
		setting{"clip_weights", 0, nonNegative},
	),
	slotNames: []string{"n", "g", "delta"},
	coasts:    true,
	newRule: func(values map[string]float64) (rule, error) {
		centered := values["centered"] != 0
		used := 1 | slotIf(centered, 1) | slotIf(centered, 2)
		return &mxnetRule{values, used, runMXNetRMSprop[float32], runMXNetRMSprop[float64]}, nil
	},
}

// runMXNetRMSprop has epsilon under the root. Only the centered form has momentum, which is gamma2.
func runMXNetRMSprop[T float](s mxnetStep[T], values map[string]float64, c chunk[T], _ uint64) {
	squares, means, moves := c.state[0], c.state[1], c.state[2]
	keep, momentum, eps, bound := T(values["gamma1"]), T(values["gamma2"]), T(values["epsilon"]), T(values["clip_weights"])
	leastSquare, leastMean := squareFloor[T](values["epsilon"], values["gamma1"]), meanFloor[T](values["epsilon"])
	leastMove := T(negligible[T]())
	for i, weight := range c.weights {
		gradient := s.decayedThenClipped(c.gradient[i], weight)
		squares[i] = flush(mul(squares[i], keep)+mul(mul(gradient, gradient), 1-keep), leastSquare)
		if len(means) == 0 {
			c.gradient[i] = clip(weight-mul(gradient/sqrt(squares[i]+eps), s.rate), bound)
			continue
		}
		means[i] = flush(mul(means[i], keep)+mul(gradient, 1-keep), leastMean)
		// Rounding can take the difference below zero, and its root would be NaN.
		variance := max(squares[i]-mul(means[i], means[i]), 0)
		moves[i] = flush(mul(moves[i], momentum)-mul(gradient/sqrt(variance+eps), s.rate), leastMove)
		c.gradient[i] = clip(weight+moves[i], bound)
	}
}
