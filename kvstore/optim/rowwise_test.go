package optim

import (
	"math"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/tensor"
)

// rowUpdate is the next update of a model whose first slot has one element a row.
func rowUpdate[T float](m *model[T], gradient []T, width int) *Update {
	u := m.update(gradient, 0, len(gradient))
	u.Width, u.State[0] = width, tensor.BytesOf(m.state[0][:len(gradient)/width])
	return u
}

func TestRowWiseAdagradMatchesItsFormula(t *testing.T) {
	for _, given := range []values{
		nil,
		{"lr": 0.1, "lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 2, "eps": 0.1, "rescale_grad": 0.5},
	} {
		for _, width := range []int{1, 3, 64} {
			matchRowWise[float32](t, mustNew(t, "rowwise_adagrad", given), width, 2e-5)
			matchRowWise[float64](t, mustNew(t, "rowwise_adagrad", given), width, 1e-12)
		}
	}
}

func matchRowWise[T float](t *testing.T, settings *Settings, width int, tolerance float64) {
	const rows = 5
	random, v := seeded(), settings.Values()
	m := newModel(normal[T](random, rows*width))
	weights, sums := make([]float64, rows*width), slices.Repeat([]float64{v["initial_accumulator_value"]}, rows)
	for i, weight := range m.weights {
		weights[i] = float64(weight)
	}
	for step := range 50 {
		gradient, decayed := normal[T](random, len(weights)), make([]float64, len(weights))
		for i, g := range gradient {
			decayed[i] = float64(g)*v["rescale_grad"] + v["weight_decay"]*weights[i]
			sums[i/width] += decayed[i] * decayed[i] / float64(width)
		}
		for i, g := range decayed {
			weights[i] -= v["lr"] / (1 + float64(step)*v["lr_decay"]) * g / (math.Sqrt(sums[i/width]) + v["eps"])
		}
		settings.Apply(rowUpdate(m, gradient, width))
		m.weights, m.steps, m.ready = gradient, m.steps+1, 1
	}
	got := slices.Concat(m.weights, m.state[0][:rows])
	for i, want := range slices.Concat(weights, sums) {
		if !(math.Abs(float64(got[i])-want) <= tolerance*(1+math.Abs(want))) {
			t.Fatalf("%v, width %d: %T element %d is %v, want %v", settings, width, got[i], i, got[i], want)
		}
	}
}

func TestARowWiseUpdateMustHoldWholeRows(t *testing.T) {
	for _, width := range []int{0, 5, 2} {
		m := newModel(make([]float32, 12))
		u := rowUpdate(m, make([]float32, 12), 4)
		u.Width = width
		func() {
			defer func() {
				if recover() == nil || m.state[0][0] != -77 {
					t.Errorf("Apply went ahead with a width of %d", width)
				}
			}()
			mustNew(t, "rowwise_adagrad", nil).Apply(u)
		}()
	}
	if !RowWise("rowwise_adagrad") || RowWise("adagrad") || RowWise("") {
		t.Error("only rowwise_adagrad is row-wise")
	}
}

func TestInitialStateStandsInForFresh(t *testing.T) {
	for _, settings := range variants(t) {
		if settings.values["dampening"] != 0 {
			continue
		}
		random := seeded()
		weights, gradient := normal[float32](random, 19), normal[float32](random, 19)
		fresh, filled := newModel(weights), newModel(weights)
		for slot := range MaxSlots {
			filled.state[slot] = slices.Repeat([]float32{float32(settings.InitialState(slot))}, len(weights))
		}
		filled.ready = 0xff
		fresh.step(best, settings, gradient)
		filled.step(best, settings, gradient)
		requireSameBits(t, settings.String(), filled.weights, fresh.weights)
	}
}
