package worker_test

import (
	"testing"

	"github.com/gradwire/gradwire/core/base/tensor"
)

// BenchmarkSmallKeys is the cost of a key in a large call, on the worker and its embedded server together.
func BenchmarkSmallKeys(b *testing.B) {
	store, all := startJob(b, layout{1, 0, "auto"}).open()[0], keys(series(0, 1000)...)
	var values []tensor.Tensor
	for range all {
		values = append(values, zeros(floats(1024)))
	}
	check(b, began(store.Init(all, values)).wait())
	for b.Loop() {
		check(b, began(store.PushPull(all, values, values, 0)).wait())
	}
}
