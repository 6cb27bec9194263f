package optim

import "github.com/gradwire/gradwire/core/base/tensor"

var (
	adagradClass = &class{
		name: "adagrad", settings: adagradSettings, slotNames: []string{"sum"},
		newRule: func(values map[string]float64) (rule, error) { return newAdagrad(values, false), nil },
	}
	// rowWiseAdagradClass is the exact row-wise Adagrad of FBGEMM and TorchRec. A row's one sum gains the mean of
	// the squares of its gradient.
	rowWiseAdagradClass = &class{
		name: "rowwise_adagrad", settings: adagradSettings, slotNames: []string{"sum"}, rowWise: true,
		newRule: func(values map[string]float64) (rule, error) { return newAdagrad(values, true), nil },
	}
	adagradSettings = withCommon(
		setting{"lr", 1e-2, nonNegative},
		setting{"lr_decay", 0, nonNegative},
		setting{"weight_decay", 0, nonNegative},
		setting{"initial_accumulator_value", 0, nonNegative},
		setting{"eps", 1e-10, nonNegative},
		setting{"maximize", 0, flag},
	)
)

type adagrad struct {
	rate, rateDecay, decay, initialSum, eps float64
	rowWise                                 bool
}

func newAdagrad(values map[string]float64, rowWise bool) *adagrad {
	return &adagrad{
		rate: values["lr"], rateDecay: values["lr_decay"], decay: values["weight_decay"],
		initialSum: values["initial_accumulator_value"], eps: values["eps"], rowWise: rowWise,
	}
}

func (r *adagrad) slots() uint8 { return 1 }

func (r *adagrad) apply(kernels *kernelSet, u Update, scale float64) {
	if u.DType == tensor.Float64 {
		runAdagrad(r, &u, scale, noKernel)
		return
	}
	runAdagrad(r, &u, float32(scale), kernels.adagrad)
}

// An adagradStep is the coefficients of one update. It is an alias, so that it matches the kernels' signatures.
type adagradStep[T float] = struct{ scale, decay, rate, eps T }

func noKernel[T float](chunk[T], adagradStep[T]) int { return 0 }

func runAdagrad[T float](r *adagrad, u *Update, scale T, kernel func(chunk[T], adagradStep[T]) int) {
	c := chunkOf[T](u)
	sums := c.state[0]
	if u.Fresh&1 != 0 {
		for i := range sums {
			sums[i] = T(r.initialSum)
		}
	}
	rate, decay, eps := T(r.rate/(1+mul(float64(u.Step-1), r.rateDecay))), T(r.decay), T(r.eps)
	if r.rowWise {
		for row := range sums {
			weights, gradient := c.weights[row*u.Width:][:u.Width], c.gradient[row*u.Width:][:u.Width]
			sums[row] += prepareRow(gradient, weights, scale, decay)
			rowRate := rate / (sqrt(sums[row]) + eps)
			for i, weight := range weights {
				gradient[i] = weight - mul(gradient[i], rowRate)
			}
		}
		return
	}
	for i := kernel(c, adagradStep[T]{scale, decay, rate, eps}); i < len(c.weights); i++ {
		gradient := prepare(c.gradient[i], scale, c.weights[i], decay)
		sums[i] += mul(gradient, gradient)
		c.gradient[i] = c.weights[i] - mul(gradient, rate)/(sqrt(sums[i])+eps)
	}
}

// prepareRow prepares a row's gradient in place, and returns the mean of its squares. They are summed as float64,
// since a wide row would lose the small ones.
func prepareRow[T float](gradient, weights []T, scale, decay T) T {
	var squares float64
	for i, weight := range weights {
		prepared := prepare(gradient[i], scale, weight, decay)
		gradient[i] = prepared
		squares += mul(float64(prepared), float64(prepared))
	}
	return T(squares / float64(len(weights)))
}
