package optim

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/tensor"
)

// awkward mixes ordinary values with those at the edges of float32 and of flushing.
func awkward(random *rand.Rand, count int) []float32 {
	edges := []float64{0, 1e-45, 1e-38, 0x1p-100, 7e-30, 6e-16, 1e-20, 1e20, math.MaxFloat32, math.Inf(1), math.NaN()}
	drawn := normal[float32](random, count)
	for i, value := range drawn {
		if random.IntN(4) == 0 {
			drawn[i] = float32(math.Copysign(edges[random.IntN(len(edges))], float64(value)))
		}
	}
	return drawn
}

func requireSameBits(t *testing.T, name string, got, want []float32) {
	t.Helper()
	for i := range want {
		bothNaN := math.IsNaN(float64(got[i])) && math.IsNaN(float64(want[i]))
		if math.Float32bits(got[i]) != math.Float32bits(want[i]) && !bothNaN {
			t.Fatalf("%s[%d of %d] is %v, want %v", name, i, len(want), got[i], want[i])
		}
	}
}

func TestBitsDependOnNeitherKernelsNorChunks(t *testing.T) {
	for _, kernels := range kernelSets {
		for _, settings := range variants(t) {
			t.Run(kernels.name+"/"+settings.String(), func(t *testing.T) {
				random := seeded()
				for _, elements := range []int{0, 1, 7, 8, 9, 15, 16, 17, 63, 287, 321, 2051} {
					weights := awkward(random, elements)
					got, want := newModel(weights), newModel(weights)
					for range 4 {
						gradient := awkward(random, elements)
						got.step(kernels, settings, gradient, random.IntN(elements+1))
						want.step(portable, settings, gradient)
						requireSameBits(t, "weights", got.weights, want.weights)
						for slot := range MaxSlots {
							requireSameBits(t, "state", got.state[slot], want.state[slot])
						}
					}
				}
			})
		}
	}
}

func TestApplyKeepsTheOldWeightsAndAllocatesNothing(t *testing.T) {
	for _, settings := range variants(t) {
		random := seeded()
		weights := normal[float32](random, 403)
		m := newModel(weights)
		template := m.update(normal[float32](random, len(weights)), 0, len(weights))
		allocations := testing.AllocsPerRun(10, func() {
			onStack := *template
			settings.Apply(&onStack)
		})
		if allocations != 0 {
			t.Errorf("%v allocates %v times", settings, allocations)
		}
		requireSameBits(t, settings.String(), m.weights, weights)
	}
}

func TestARateOfZeroKeepsTheWeights(t *testing.T) {
	for _, settings := range variants(t) {
		frozen, err := settings.WithLearningRate(0)
		if err != nil {
			t.Fatal(err)
		}
		random := seeded()
		weights := awkward(random, 99)
		m := newModel(weights)
		m.step(best, frozen, awkward(random, len(weights)))
		requireSameBits(t, frozen.String(), m.weights, weights)

		// A warm-up starts at 0, and must leave usable state.
		m = newModel([]float32{1})
		m.step(best, frozen, []float32{2})
		m.step(best, settings, []float32{2})
		if weight := float64(m.weights[0]); weight == 1 || !(math.Abs(weight) < 2) {
			t.Errorf("%v took the weight from 1 to %v after a step at rate 0", settings, weight)
		}
	}
}

func TestMomentumAddedLaterStartsFromThatGradient(t *testing.T) {
	m := newModel([]float32{10})
	m.step(best, mustNew(t, "sgd", values{"lr": 1}), []float32{1})
	m.step(best, mustNew(t, "sgd", values{"lr": 1, "momentum": 0.5, "dampening": 0.5}), []float32{4})
	requireSameBits(t, "weight and buffer", []float32{m.weights[0], m.state[0][0]}, []float32{5, 4})
}

func TestIdleStateReachesZeroWithoutBecomingSubnormal(t *testing.T) {
	for _, settings := range []*Settings{
		mustNew(t, "sgd", values{"momentum": 0.9}),
		mustNew(t, "adam", values{"beta2": 0.9}),
		mustNew(t, "rmsprop", values{"alpha": 0.9, "momentum": 0.9, "centered": 1}),
	} {
		const elements = 19
		m := newModel(make([]float32, elements))
		m.step(best, settings, normal[float32](seeded(), elements))
		used := func() []float32 { return slices.Concat(m.state[:len(SlotNames(settings.Class()))]...) }
		for range 1000 {
			m.step(best, settings, make([]float32, elements))
			if slices.ContainsFunc(used(), func(x float32) bool { return x != 0 && math.Abs(float64(x)) < 0x1p-126 }) {
				t.Fatalf("%v has subnormal state at step %d", settings, m.steps)
			}
		}
		requireSameBits(t, settings.String(), m.state[0], make([]float32, elements))
	}
}

func TestTinyGradientsCountWhenEpsIsTinier(t *testing.T) {
	m := newModel(make([]float32, 19))
	m.step(best, mustNew(t, "adam", values{"lr": 1, "eps": 1e-30}), slices.Repeat([]float32{1e-17}, 19))
	for _, weight := range m.weights {
		if math.Abs(float64(weight)+1) > 1e-5 {
			t.Fatalf("the weight is %v, want -1", weight)
		}
	}
}

func TestCenteredRMSpropSurvivesAConstantGradient(t *testing.T) {
	settings := mustNew(t, "rmsprop", values{"centered": 1, "alpha": 0.7})
	m, gradient := newModel(make([]float32, 50)), normal[float32](seeded(), 50)
	for range 200 {
		m.step(best, settings, gradient)
	}
	if slices.ContainsFunc(m.weights, func(x float32) bool { return math.IsNaN(float64(x)) }) {
		t.Fatalf("the weights are %v", m.weights)
	}
}

func TestABrokenUpdatePanicsBeforeWriting(t *testing.T) {
	settings := mustNew(t, "adam", values{"average": 1})
	for name, spoil := range map[string]func(*Update){
		"dtype":          func(u *Update) { u.DType = tensor.Float16 },
		"step":           func(u *Update) { u.Step = 0 },
		"contributors":   func(u *Update) { u.Contributors = 0 },
		"short gradient": func(u *Update) { u.Gradient = u.Gradient[4:] },
		"missing state":  func(u *Update) { u.State[1] = nil },
	} {
		t.Run(name, func(t *testing.T) {
			m := newModel(make([]float32, 16))
			u := m.update(make([]float32, 16), 0, 16)
			spoil(u)
			defer func() {
				if recover() == nil || m.state[0][0] != -77 {
					t.Error("Apply went ahead")
				}
			}()
			settings.Apply(u)
		})
	}
}

func TestMXNetAdagradKernelsMatchTheFormula(t *testing.T) {
	settings, random := mustNew(t, "mxnet.adagrad", values{"lr": 0.3, "rescale_grad": 0.5}), seeded()
	weights, gradient := normal[float32](random, 1237), normal[float32](random, 1237)
	for _, set := range kernelSets {
		got, want := newModel(weights), newModel(weights)
		for range 3 {
			got.step(set, settings, gradient)
			want.step(portable, settings, gradient)
		}
		requireSameBits(t, set.name, got.weights, want.weights)
	}
}
