package optim

var mxnetFTRLClass = &class{
	name:      "mxnet.ftrl",
	settings:  mxnetSettings(0.1, setting{"lamda1", 0.01, nonNegative}, setting{"beta", 1, nonNegative}),
	slotNames: []string{"z", "n"},
	newRule: func(values map[string]float64) (rule, error) {
		return &mxnetRule{values, 0b11, runMXNetFTRL[float32], runMXNetFTRL[float64]}, nil
	},
}

// runMXNetFTRL is FTRL-Proximal on the clipped gradient, with wd as the L2 term.
func runMXNetFTRL[T float](s mxnetStep[T], values map[string]float64, c chunk[T], _ uint64) {
	if s.rate == 0 {
		return // The formula divides by it, so the state stands still with the weights.
	}
	for i, gradient := range c.gradient {
		c.gradient[i] = s.clipped(gradient)
	}
	runFTRL(&ftrl{alpha: values["lr"], beta: values["beta"], l1: values["lamda1"], l2: values["wd"]}, c, 1)
}
