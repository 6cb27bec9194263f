package optim

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/tensor"
)

type values = map[string]float64

func mustNew(t testing.TB, class string, given values) *Settings {
	t.Helper()
	settings, err := New(class, given)
	if err != nil {
		t.Fatal(err)
	}
	return settings
}

// variants takes every branch of every formula.
func variants(t testing.TB) []*Settings {
	return []*Settings{
		mustNew(t, "sgd", nil),
		mustNew(t, "sgd", values{"lr": 0.1, "weight_decay": 0.1, "maximize": 1}),
		mustNew(t, "sgd", values{"lr": 0.01, "momentum": 0.9, "dampening": 0.3, "average": 1}),
		mustNew(t, "sgd", values{"lr": 0.01, "momentum": 0.8, "nesterov": 1, "weight_decay": 0.1, "rescale_grad": 0.3}),
		mustNew(t, "adam", nil),
		mustNew(t, "adam", values{"lr": 0.01, "beta1": 0, "beta2": 0.9, "eps": 0.1, "weight_decay": 0.1, "amsgrad": 1}),
		mustNew(t, "adam", values{"weight_decay": 0.5, "decoupled_weight_decay": 1, "eps": 0, "maximize": 1}),
		mustNew(t, "adamw", values{"lr": 0.01, "eps": 0.5, "average": 1, "rescale_grad": 2}),
		mustNew(t, "sparse_adam", nil),
		mustNew(t, "sparse_adam", values{"lr": 0.01, "beta1": 0.5, "beta2": 0.99, "eps": 0.1, "maximize": 1, "average": 1}),
		mustNew(t, "adagrad", nil),
		mustNew(t, "adagrad", values{"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 2, "maximize": 1}),
		mustNew(t, "rmsprop", nil),
		mustNew(t, "rmsprop", values{"centered": 1, "weight_decay": 0.1, "maximize": 1}),
		mustNew(t, "rmsprop", values{"centered": 1, "momentum": 0.5, "alpha": 0.4, "eps": 0.1}),
		mustNew(t, "ftrl", nil),
		mustNew(t, "ftrl", values{"lr": 0.5, "beta": 0.2, "l1": 3, "l2": 0.5, "average": 1}),
	}
}

const contributors = 3

// A model is one tensor's weights and state, kept as a server keeps them.
type model[T float] struct {
	weights []T
	state   [MaxSlots][]T
	steps   uint64
	ready   uint8
}

// newModel fills the state with garbage.
func newModel[T float](weights []T) *model[T] {
	m := &model[T]{weights: slices.Clone(weights)}
	for slot := range m.state {
		m.state[slot] = slices.Repeat([]T{-77}, len(weights))
	}
	return m
}

// update describes the next step of the elements from start to end.
func (m *model[T]) update(gradient []T, start, end int) *Update {
	u := &Update{
		DType: tensor.Float32, Weights: tensor.BytesOf(m.weights[start:end]), Gradient: tensor.BytesOf(gradient[start:end]),
		Fresh: ^m.ready, Step: m.steps + 1, Contributors: contributors,
	}
	if _, isDouble := any(gradient).([]float64); isDouble {
		u.DType = tensor.Float64
	}
	for slot, state := range m.state {
		u.State[slot] = tensor.BytesOf(state[start:end])
	}
	return u
}

// step applies gradient in chunks that end at each of cuts, and at the end.
func (m *model[T]) step(kernels *kernelSet, settings *Settings, gradient []T, cuts ...int) {
	result, start := slices.Clone(gradient), 0
	for _, end := range append(cuts, len(gradient)) {
		settings.apply(kernels, m.update(result, start, end))
		start = end
	}
	m.weights, m.steps, m.ready = result, m.steps+1, m.ready|settings.Slots()
}

// normal draws values that float32 holds exactly.
func normal[T float](random *rand.Rand, count int) []T {
	drawn := make([]T, count)
	for i := range drawn {
		drawn[i] = T(float32(random.NormFloat64()))
	}
	return drawn
}

func seeded() *rand.Rand { return rand.New(rand.NewPCG(1, 2)) }
