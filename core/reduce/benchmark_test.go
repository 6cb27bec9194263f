package reduce

import (
	"fmt"
	"testing"

	"github.com/gradwire/gradwire/core/base/tensor"
)

const chunkBytes = 64 << 10

// eachFloat reports the bytes of one source a second, with the operands in cache.
func eachFloat(b *testing.B, name string, run func(*kernelSet, tensor.DType)) {
	for _, set := range available {
		for dtype := tensor.Float32; dtype.IsFloat(); dtype++ {
			b.Run(fmt.Sprintf("%s/%s/%v", name, set.name, dtype), func(b *testing.B) {
				b.SetBytes(chunkBytes)
				for b.Loop() {
					run(set, dtype)
				}
			})
		}
	}
}

func BenchmarkFold(b *testing.B) {
	for _, count := range []int{2, 4} {
		sources := make([][]byte, count)
		for i := range sources {
			sources[i] = touched(chunkBytes)
		}
		for _, op := range []Op{Sum, Mean, Max} {
			eachFloat(b, fmt.Sprint(op, count), func(set *kernelSet, dtype tensor.DType) { set.fold(op, dtype, sources[0], sources) })
		}
	}
}

func BenchmarkConvert(b *testing.B) {
	chunk, memory := touched(chunkBytes), touched(2*chunkBytes)
	wide := func(dtype tensor.DType) []byte { return memory[:widenedBytes(dtype, chunk)] }
	eachFloat(b, "accumulate", func(set *kernelSet, dtype tensor.DType) { set.accumulate(dtype, wide(dtype), chunk) })
	eachFloat(b, "widen", func(set *kernelSet, dtype tensor.DType) { set.widen(dtype, wide(dtype), chunk) })
	eachFloat(b, "narrow", func(set *kernelSet, dtype tensor.DType) { set.narrow(dtype, chunk, wide(dtype)) })
}

// touched returns zeros on pages of their own. Fresh memory would all be one shared page, always in L1.
func touched(size int) []byte {
	data := make([]byte, size)
	clear(data)
	return data
}
