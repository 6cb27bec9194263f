package worker_test

import (
	"bytes"
	"testing"

	"github.com/gradwire/gradwire/core/base/tensor"
)

func TestCompressedCallsOnSharedMemoryTakeEffectInOrder(t *testing.T) {
	var values []tensor.Tensor
	var calls []pending
	// Each rank begins all its calls before the next rank does, so that the first rank's are all pending at once.
	for rank, store := range startJob(t, trios[0]).open() {
		check(t, setCodec(store, parameters{"type": "fp16", "min_bytes": "0"}))
		value := filled(floats(100), float32(rank+1))
		values = append(values, value)
		calls = append(calls, allReduce(store, "a", value), allReduce(store, "a", value), allReduce(store, "", value))
	}
	check(t, waitAll(calls...))
	for rank, value := range values {
		if !bytes.Equal(value.Data, filled(value.Spec, 54).Data) {
			t.Errorf("rank %d does not hold (1+2+3)*3*3", rank)
		}
	}
}
