package optim

var mxnetAdagradClass = &class{
	name:      "mxnet.adagrad",
	settings:  mxnetSettings(0.01, setting{"eps", 1e-7, nonNegative}),
	slotNames: []string{"history"},
	newRule: func(values map[string]float64) (rule, error) {
		return &mxnetRule{values, 1, runMXNetAdagrad[float32], runMXNetAdagrad[float64]}, nil
	},
}

// runMXNetAdagrad has eps under the root, and keeps weight decay out of the history.
func runMXNetAdagrad[T float](s mxnetStep[T], values map[string]float64, c chunk[T], _ uint64) {
	history, eps := c.state[0], T(values["eps"])
	for i, weight := range c.weights {
		gradient := s.clipped(c.gradient[i])
		history[i] += mul(gradient, gradient)
		c.gradient[i] = weight - mul(prepare(gradient/sqrt(history[i]+eps), 1, weight, s.decay), s.rate)
	}
}
