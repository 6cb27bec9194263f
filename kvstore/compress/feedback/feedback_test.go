package feedback

import (
	"testing"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/compress"
)

// topk with k=1 sends the larger of two elements, so the residual is the other one.
func TestTheResidualCarriesScalesAndUndoes(t *testing.T) {
	var pool buffer.Pool
	defer pool.Close()
	var state State
	expect := func(want [2]float32) {
		t.Helper()
		if got := [2]float32(tensor.View[float32](state.Residual.Data)); got != want {
			t.Errorf("the residual is %v, not %v", got, want)
		}
	}
	push := func(codecType, rate string, values ...float32) {
		codec, err := compress.New(map[string]string{"type": codecType, "k": "1", "lr": rate, "undo": "true"})
		var encoding Encoding
		if err == nil {
			err = encoding.Prepare(&pool, &state, codec, len(values), compress.Chunk{KeyElements: len(values)})
		}
		if err != nil {
			t.Fatal(err)
		}
		encoding.Run(values)
		encoding.Finish(&state).Release()
	}
	push("topk", "1", 8, 1)
	push("topk", "1", 8, 2)
	expect([2]float32{0, 3})
	push("topk", "0.5", 8, 1) // Half the rate doubles what is carried.
	expect([2]float32{0, 7})
	state.Undo()
	state.Undo()
	expect([2]float32{0, 3})
	push("randomk", "1", 0, 0)
	expect([2]float32{0, 0})

	state.Drop()
	pool.Trim()
	pool.Trim()
	if pool.MappedBytes() != 0 {
		t.Error("a buffer was never released")
	}
}
