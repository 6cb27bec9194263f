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

func runMXNetSGD[T float](s mxnetStep[T], values map[string]float64, c chunk[T], _ uint64) {
	runMXNetMomentum(s, T(values["momentum"]), c, false)
}

func runMXNetNAG[T float](s mxnetStep[T], values map[string]float64, c chunk[T], _ uint64) {
	runMXNetMomentum(s, T(values["momentum"]), c, true)
}

// runMXNetMomentum keeps a velocity that has the rate in it, so a new rate applies to new gradients only.
func runMXNetMomentum[T float](s mxnetStep[T], momentum T, c chunk[T], nesterov bool) {
	velocities, floor := c.state[0], T(negligible[T]())
	for i, weight := range c.weights {
		move := -mul(prepare(s.clipped(c.gradient[i]), 1, weight, s.decay), s.rate)
		if len(velocities) > 0 {
			velocities[i] = flush(mul(velocities[i], momentum)+move, floor)
			if nesterov {
				move += mul(velocities[i], momentum)
			} else {
				move = velocities[i]
			}
		}
		c.gradient[i] = weight + move
	}
}
