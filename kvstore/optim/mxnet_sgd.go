package optim

var (
	mxnetSGDClass = newMXNetMomentumClass("mxnet.sgd", runMXNetSGD[float32], runMXNetSGD[float64])
	mxnetNAGClass = newMXNetMomentumClass("mxnet.nag", runMXNetNAG[float32], runMXNetNAG[float64])
)

func newMXNetMomentumClass(name string, single mxnetFormula[float32], double mxnetFormula[float64]) *class {
	return &class{
		name:      name,
		settings:  mxnetSettings(0.01, setting{"momentum", 0, nonNegative}),
		slotNames: []string{"mom"},
		coasts:    true,
		newRule: func(values map[string]float64) (rule, error) {
			return &mxnetRule{values, slotIf(values["momentum"] != 0, 0), single, double}, nil
		},
	}
}

// runMXNetSGD keeps a velocity that has the rate in it, so a new rate applies to new gradients only.
func runMXNetSGD[T float](s mxnetStep[T], values map[string]float64, c chunk[T], _ uint64) {
	velocities, momentum, floor := c.state[0], T(values["momentum"]), T(negligible[T]())
	for i, weight := range c.weights {
		move := s.descent(s.clipped(c.gradient[i]), weight)
		if len(velocities) > 0 {
			move = flush(mul(velocities[i], momentum)+move, floor)
			velocities[i] = move
		}
		c.gradient[i] = weight + move
	}
}

// runMXNetNAG decays the new weight, not the old, in the velocity that it keeps. MXNet's kernel does so.
func runMXNetNAG[T float](s mxnetStep[T], values map[string]float64, c chunk[T], step uint64) {
	velocities, momentum, floor := c.state[0], T(values["momentum"]), T(negligible[T]())
	if len(velocities) == 0 {
		runMXNetSGD(s, values, c, step)
		return
	}
	for i, weight := range c.weights {
		gradient, kept := s.clipped(c.gradient[i]), mul(velocities[i], momentum)
		c.gradient[i] = weight - kept + mul(kept+s.descent(gradient, weight), momentum+1)
		velocities[i] = flush(kept+s.descent(gradient, c.gradient[i]), floor)
	}
}

// descent is the move of plain SGD.
func (s mxnetStep[T]) descent(gradient, weight T) T {
	return -mul(prepare(gradient, 1, weight, s.decay), s.rate)
}
