package optim

import "github.com/gradwire/gradwire/core/base/tensor"

// ftrlClass is FTRL-Proximal: Algorithm 1 of McMahan et al., "Ad Click Prediction: a View from the Trenches"
// (2013), whose alpha is lr here. That starts from weights of zero. Here the first proximal term is centred on the
// weight that the key has, so training goes on from it.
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
		return &ftrl{alpha: values["lr"], beta: values["beta"], l1: values["l1"], l2: values["l2"], warm: true}, nil
	},
}

// WeightSlot is the slot of a class's state from which it computes a weight, or -1. Whoever overwrites a weight must
// clear its element of that slot, or the next update would undo the write.
func WeightSlot(class string) int {
	if class == ftrlClass.name {
		return 0
	}
	return -1
}

type ftrl struct {
	alpha, beta, l1, l2 float64
	// warm starts from a weight that did not come from the state. A z of 0 shows that, since it gives a weight of 0.
	warm bool
}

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
		if r.warm && z[i] == 0 && weight != 0 {
			z[i] = -mul((beta+oldRoot)/alpha, weight)
		}
		n[i] += mul(gradient, gradient)
		root := sqrt(n[i])
		z[i] += gradient - mul((root-oldRoot)/alpha, weight)
		// The curvature is 0 only if beta and l2 are, and every square so far has underflowed.
		switch curvature := (beta+root)/alpha + l2; {
		case curvature == 0 && r.warm:
			c.gradient[i] = weight
		case -l1 <= z[i] && z[i] <= l1, curvature == 0:
			c.gradient[i] = 0
		case z[i] < 0:
			c.gradient[i] = -(z[i] + l1) / curvature
		default:
			c.gradient[i] = -(z[i] - l1) / curvature
		}
	}
}
