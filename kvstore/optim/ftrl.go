package optim

import "github.com/gradwire/gradwire/core/tensor"

// ftrlClass is FTRL-Proximal: Algorithm 1 of McMahan et al., "Ad Click Prediction: a View from the Trenches"
// (2013), whose alpha is lr here. A weight is a function of its z and n, so an initial value counts only as the
// point at which the first gradient was taken.
var ftrlClass = &class{
	name: "ftrl",
	settings: withCommon(
		setting{"lr", 0.1, nonNegative},
		setting{"beta", 1, nonNegative},
		setting{"l1", 0, nonNegative},
		setting{"l2", 0, nonNegative},
	),
	slotNames: []string{"z", "n"},
	newRule: func(values map[string]float64) (rule, error) {
		return &ftrl{alpha: values["lr"], beta: values["beta"], l1: values["l1"], l2: values["l2"]}, nil
	},
}

type ftrl struct{ alpha, beta, l1, l2 float64 }

func (r *ftrl) slots() uint8 { return 0b11 }

func (r *ftrl) apply(_ *kernelSet, u Update, scale float64) {
	switch {
	case r.alpha == 0:
		// The formula divides by alpha, so the state stands still with the weights.
	case u.DType == tensor.Float64:
		runFTRL(r, chunkOf[float64](&u), scale)
	default:
		runFTRL(r, chunkOf[float32](&u), float32(scale))
	}
}

func runFTRL[T float](r *ftrl, c chunk[T], scale T) {
	z, n := c.state[0], c.state[1]
	alpha, beta, l1, l2 := T(r.alpha), T(r.beta), T(r.l1), T(r.l2)
	for i, weight := range c.weights {
		gradient, oldRoot := mul(c.gradient[i], scale), sqrt(n[i])
		n[i] += mul(gradient, gradient)
		root := sqrt(n[i])
		z[i] += gradient - mul((root-oldRoot)/alpha, weight)
		// The curvature is 0 only if beta and l2 are, and every square so far has underflowed.
		switch curvature := (beta+root)/alpha + l2; {
		case -l1 <= z[i] && z[i] <= l1, curvature == 0:
			c.gradient[i] = 0
		case z[i] < 0:
			c.gradient[i] = -(z[i] + l1) / curvature
		default:
			c.gradient[i] = -(z[i] - l1) / curvature
		}
	}
}
