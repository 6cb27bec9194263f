package optim

import "github.com/gradwire/gradwire/core/base/tensor"

// The classes named "mxnet.*" have the formulas, names and defaults of MXNet 1.9's optimizers. They differ from
// torch's in where the rate, weight decay and epsilon enter, so neither family can stand in for the other.

// mxnetSettings adds the settings that all of MXNet's optimizers have. A clip_gradient of 0 means none.
func mxnetSettings(defaultRate float64, own ...setting) []setting {
	shared := []setting{{"lr", defaultRate, nonNegative}, {"wd", 0, finite}, {"clip_gradient", 0, nonNegative}}
	return withCommon(append(shared, own...)...)
}

// mxnetStep is the coefficients that every formula takes.
type mxnetStep[T float] struct{ rate, decay, bound, scale T }

func newMXNetStep[T float](values map[string]float64, scale float64) mxnetStep[T] {
	return mxnetStep[T]{T(values["lr"]), T(values["wd"]), T(values["clip_gradient"]), T(scale)}
}

// clipped is the scaled gradient within its bound, without weight decay.
func (s mxnetStep[T]) clipped(gradient T) T { return clip(mul(gradient, s.scale), s.bound) }

// decayedThenClipped is for the formulas whose bound covers weight decay too.
func (s mxnetStep[T]) decayedThenClipped(gradient, weight T) T {
	return clip(prepare(gradient, s.scale, weight, s.decay), s.bound)
}

// clip does nothing if bound is 0, and keeps a NaN.
func clip[T float](x, bound T) T {
	if bound == 0 {
		return x
	}
	return max(-bound, min(x, bound))
}

// An mxnetFormula updates one chunk. step counts from 1.
type mxnetFormula[T float] func(s mxnetStep[T], values map[string]float64, c chunk[T], step uint64)

// mxnetRule binds both instances of a formula to its settings.
type mxnetRule struct {
	values map[string]float64
	used   uint8
	single mxnetFormula[float32]
	double mxnetFormula[float64]
}

func (r *mxnetRule) slots() uint8 { return r.used }

func (r *mxnetRule) apply(_ *kernelSet, u Update, scale float64) {
	if u.DType == tensor.Float64 {
		r.double(newMXNetStep[float64](r.values, scale), r.values, chunkOf[float64](&u), u.Step)
		return
	}
	r.single(newMXNetStep[float32](r.values, scale), r.values, chunkOf[float32](&u), u.Step)
}
