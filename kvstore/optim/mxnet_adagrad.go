package optim

import "github.com/gradwire/gradwire/core/base/tensor"

var mxnetAdagradClass = &class{
	name:      "mxnet.adagrad",
	settings:  mxnetSettings(0.01, setting{"eps", 1e-7, nonNegative}),
	slotNames: []string{"history"},
	newRule: func(values map[string]float64) (rule, error) {
		return &mxnetAdagrad{mxnetRule{values, 1, runMXNetAdagrad[float32], runMXNetAdagrad[float64]}}, nil
	},
}

type mxnetAdagrad struct{ mxnetRule }

// apply gives the usual case to a kernel, and what that leaves to the formula.
func (r *mxnetAdagrad) apply(kernels *kernelSet, u Update, scale float64) {
	if s := newMXNetStep[float32](r.values, scale); u.DType == tensor.Float32 && s.decay == 0 && s.bound == 0 {
		done := 4 * kernels.mxnetAdagrad(chunkOf[float32](&u), adagradStep[float32]{scale: s.scale, rate: s.rate, eps: float32(r.values["eps"])})
		if done == len(u.Weights) {
			return
		}
		u.Weights, u.Gradient, u.State[0] = u.Weights[done:], u.Gradient[done:], u.State[0][done:]
	}
	r.mxnetRule.apply(kernels, u, scale)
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
