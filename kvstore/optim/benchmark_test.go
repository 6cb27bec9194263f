package optim

import (
	"fmt"
	"testing"
)

// BenchmarkApply counts the bytes of the weights. Its time includes a copy of the gradient, which Apply overwrites.
func BenchmarkApply(b *testing.B) {
	for _, settings := range []*Settings{
		mustNew(b, "sgd", nil), mustNew(b, "sgd", values{"momentum": 0.9}), mustNew(b, "adam", nil),
		mustNew(b, "adagrad", nil), mustNew(b, "rmsprop", nil), mustNew(b, "ftrl", nil),
	} {
		for _, kernels := range kernelSets {
			for _, kibibytes := range []int{64, 64 << 10} {
				b.Run(fmt.Sprintf("%v/%s/%dKiB", settings, kernels.name, kibibytes), func(b *testing.B) {
					benchmarkSteps(b, kernels, settings, normal[float32](seeded(), kibibytes<<8))
				})
			}
		}
	}
}

// BenchmarkIdleAdam has zero gradients, under which unflushed state would turn subnormal.
func BenchmarkIdleAdam(b *testing.B) {
	benchmarkSteps(b, best, mustNew(b, "adam", nil), make([]float32, 16<<10))
}

func benchmarkSteps(b *testing.B, kernels *kernelSet, settings *Settings, gradient []float32) {
	m := newModel(normal[float32](seeded(), len(gradient)))
	m.step(kernels, settings, m.weights)
	scratch := make([]float32, len(gradient))
	u := m.update(scratch, 0, len(scratch))
	b.SetBytes(int64(len(u.Weights)))
	for b.Loop() {
		copy(scratch, gradient)
		settings.apply(kernels, u)
		u.Step++
	}
}
