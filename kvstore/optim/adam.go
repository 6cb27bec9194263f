package optim

import (
	"math"

	"github.com/gradwire/gradwire/core/base/tensor"
)

var (
	adamClass = &class{
		name:      "adam",
		settings:  append(adamSettings(0), setting{"decoupled_weight_decay", 0, flag}),
		slotNames: adamSlotNames,
		newRule: func(values map[string]float64) (rule, error) {
			return newAdam(values, values["decoupled_weight_decay"] != 0), nil
		},
	}
	adamWClass = &class{
		name:      "adamw",
		settings:  adamSettings(1e-2),
		slotNames: adamSlotNames,
		newRule:   func(values map[string]float64) (rule, error) { return newAdam(values, true), nil },
	}
	sparseAdamClass = &class{
		name: "sparse_adam",
		settings: withCommon(
			setting{"lr", 1e-3, nonNegative},
			setting{"beta1", 0.9, belowOne},
			setting{"beta2", 0.999, belowOne},
			setting{"eps", 1e-8, nonNegative},
			setting{"maximize", 0, flag},
		),
		slotNames: adamSlotNames[:2],
		newRule: func(values map[string]float64) (rule, error) {
			r := newAdam(values, false)
			r.epsFirst = true
			return r, nil
		},
	}
	adamSlotNames = []string{"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}
)

func adamSettings(defaultDecay float64) []setting {
	return withCommon(
		setting{"lr", 1e-3, nonNegative},
		setting{"beta1", 0.9, belowOne},
		setting{"beta2", 0.999, belowOne},
		setting{"eps", 1e-8, nonNegative},
		setting{"weight_decay", defaultDecay, nonNegative},
		setting{"amsgrad", 0, flag},
		setting{"maximize", 0, flag},
	)
}

type adam struct {
	rate, beta1, beta2, eps float64
	// Weight decay either joins the gradient, as decay, or multiplies the weights, as shrink.
	decay, shrink float64
	amsgrad       bool
	// epsFirst adds eps to the root of the squares before their bias is corrected, as SparseAdam does.
	epsFirst bool
}

func newAdam(values map[string]float64, decoupled bool) *adam {
	r := &adam{
		rate: values["lr"], beta1: values["beta1"], beta2: values["beta2"], eps: values["eps"],
		decay: values["weight_decay"], shrink: 1, amsgrad: values["amsgrad"] != 0,
	}
	if decoupled {
		r.decay, r.shrink = 0, 1-mul(r.rate, r.decay)
	}
	return r
}

func (r *adam) slots() uint8 { return 0b11 | slotIf(r.amsgrad, 2) }

func (r *adam) apply(kernels *kernelSet, u Update, scale float64) {
	if u.DType == tensor.Float64 {
		runAdam(newAdamStep[float64](r, u.Step, scale), chunkOf[float64](&u), 0)
		return
	}
	step, c := newAdamStep[float32](r, u.Step, scale), chunkOf[float32](&u)
	runAdam(step, c, kernels.adam(c, step))
}

// An adamStep is the coefficients of one update. It is an alias, so that it matches the kernels' signatures.
type adamStep[T float] = struct {
	scale, decay, shrink      T
	beta1, take1, meanFloor   T
	beta2, take2, squareFloor T
	// rate and unbias hold the bias corrections of the mean and of the root of the squares.
	rate, unbias, eps T
}

func newAdamStep[T float](r *adam, step uint64, scale float64) adamStep[T] {
	rate, bias := r.rate/(1-math.Pow(r.beta1, float64(step))), math.Sqrt(1-math.Pow(r.beta2, float64(step)))
	if r.epsFirst {
		rate, bias = mul(rate, bias), 1
	}
	return adamStep[T]{
		scale: T(scale), decay: T(r.decay), shrink: T(r.shrink),
		beta1: T(r.beta1), take1: T(1 - r.beta1), meanFloor: meanFloor[T](r.eps),
		beta2: T(r.beta2), take2: T(1 - r.beta2), squareFloor: squareFloor[T](r.eps, r.beta2),
		rate: T(rate), unbias: T(1 / bias), eps: T(r.eps),
	}
}

// runAdam updates the elements from start on.
func runAdam[T float](s adamStep[T], c chunk[T], start int) {
	means, squares, peaks := c.state[0], c.state[1], c.state[2]
	for i := start; i < len(c.weights); i++ {
		gradient := prepare(c.gradient[i], s.scale, c.weights[i], s.decay)
		mean := flush(mul(means[i], s.beta1)+mul(gradient, s.take1), s.meanFloor)
		square := flush(mul(squares[i], s.beta2)+mul(mul(gradient, s.take2), gradient), s.squareFloor)
		means[i], squares[i] = mean, square
		if len(peaks) > 0 {
			if peaks[i] > square {
				square = peaks[i]
			}
			peaks[i] = square
		}
		c.gradient[i] = mul(c.weights[i], s.shrink) - mul(mean, s.rate)/(mul(sqrt(square), s.unbias)+s.eps)
	}
}
