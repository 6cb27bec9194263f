package reduce

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/gradwire/gradwire/core/base/tensor"
)

// anyValues has every bit pattern of an integer, and floats whose sums depend on their order.
func anyValues(random *rand.Rand, dtype tensor.DType, count int) []byte {
	words, floats := make([]uint64, count), make([]float32, count)
	data := tensor.BytesOf(words)[:count*dtype.Size()]
	for i := range count {
		words[i], floats[i] = random.Uint64(), float32(random.NormFloat64())
	}
	for i := range count {
		switch dtype {
		case tensor.Bool:
			data[i] &= 1
		case tensor.Float64:
			tensor.View[float64](data)[i] = random.NormFloat64()
		}
	}
	if dtype.IsFloat() && dtype != tensor.Float64 {
		Narrow(dtype, data, tensor.BytesOf(floats))
	}
	return data
}

func TestStagesInOrderGiveTheBitsOfOneFold(t *testing.T) {
	const count, elements = 7, 2500
	random := rand.New(rand.NewPCG(1, 17))
	for dtype := tensor.Float32; dtype <= tensor.Bool; dtype++ {
		for op := Sum; op <= Xor; op++ {
			if Check(op, dtype) != nil {
				continue
			}
			var sources [][]byte
			var all []Operand
			for i := range count {
				sources = append(sources, anyValues(random, dtype, elements))
				all = append(all, Operand{Data: sources[i]})
			}
			want := anyValues(random, dtype, elements)
			Fold(op, dtype, want, sources)

			r, scratch := Reduction{op, dtype, count}, make([][]byte, count)
			partial := Operand{tensor.BytesOf(make([]uint64, 2*elements))[:len(want)*r.Widening()], true}
			r.Stage(partial, all[:2], scratch)
			r.Stage(partial, []Operand{partial, all[2], all[3], all[4]}, scratch)
			last := []Operand{partial, all[5], all[6]}
			if !dtype.IsFloat() {
				last = []Operand{all[5], partial, all[6]} // Integers are exact in any order.
			}
			r.Stage(all[6], last, scratch)
			if !bytes.Equal(all[6].Data, want) {
				t.Errorf("the %v of %v differs", op, dtype)
			}
		}
	}
}
