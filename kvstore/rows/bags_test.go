package rows

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/gradwire/gradwire/core/base/tensor"
)

func shaped[T tensor.Element](dtype tensor.DType, values []T, shape ...int64) tensor.Tensor {
	if shape == nil {
		shape = []int64{int64(len(values))}
	}
	return tensor.Tensor{Spec: tensor.Spec{DType: dtype, Shape: shape}, Data: tensor.BytesOf(values)}
}

// threeBags has rows 0, 1 and padding; nothing; and row 1 twice.
func threeBags(mode Mode, weights []float32) *Bags {
	b := &Bags{
		Mode: mode, Numbers: shaped(tensor.Int32, []int32{0, 1, -1, 1, 1}), Offsets: shaped(tensor.Int64, []int64{0, 3, 3}),
		Rows: shaped(tensor.Float32, []float32{1, 8, 3, 4}, 2, 2), Pooled: shaped(tensor.Float32, []float32{9, 9, 9, 9, 9, 9}, 3, 2),
	}
	if weights != nil {
		b.Weights = shaped(tensor.Float32, weights)
	}
	return b
}

func TestPoolingAndItsGradients(t *testing.T) {
	for _, c := range []struct {
		mode                               Mode
		weights, pooled, ofRows, ofWeights []float32
	}{
		{Sum, nil, []float32{4, 12, 0, 0, 6, 8}, []float32{1, 2, 11, 14}, nil},
		{Mean, nil, []float32{2, 6, 0, 0, 3, 4}, []float32{0.5, 1, 5.5, 7}, nil},
		{Max, nil, []float32{3, 8, 0, 0, 3, 4}, []float32{0, 2, 6, 6}, nil},
		{Sum, []float32{2, 1, 7, 0, -1}, []float32{5, 20, 0, 0, -3, -4}, []float32{2, 4, -4, -4}, []float32{17, 11, 0, 39, 39}},
	} {
		b := threeBags(c.mode, c.weights)
		pooled := tensor.View[float32](b.Pooled.Data)
		if err := b.Pool(); err != nil || !slices.Equal(pooled, c.pooled) {
			t.Errorf("mode %d pooled %v, not %v: %v", c.mode, pooled, c.pooled, err)
		}
		copy(pooled, []float32{1, 2, 3, 4, 5, 6})
		ofRows, ofWeights, wanted := make([]float32, 4), slices.Clone(c.weights), tensor.Tensor{}
		if c.weights != nil {
			wanted = shaped(tensor.Float32, ofWeights)
		}
		err := b.Scatter(shaped(tensor.Float32, ofRows, 2, 2), wanted)
		if err != nil || !slices.Equal(ofRows, c.ofRows) || !slices.Equal(ofWeights, c.ofWeights) {
			t.Errorf("mode %d scattered %v and %v, not %v and %v: %v", c.mode, ofRows, ofWeights, c.ofRows, c.ofWeights, err)
		}
	}
}

func TestBagsThatReachOutsideTheirTensorsAreRefused(t *testing.T) {
	for message, spoil := range map[string]func(*Bags){
		"has row 2":    func(b *Bags) { tensor.View[int32](b.Numbers.Data)[0] = 2 },
		"start at 0":   func(b *Bags) { tensor.View[int64](b.Offsets.Data)[0] = -1 },
		"never fall":   func(b *Bags) { tensor.View[int64](b.Offsets.Data)[1] = 4 },
		"not exceed":   func(b *Bags) { tensor.View[int64](b.Offsets.Data)[2] = 6 },
		"equal bags":   func(b *Bags) { b.Offsets = tensor.Tensor{} },
		"each of 5":    func(b *Bags) { b.Weights = shaped(tensor.Float32, []float32{1}) },
		"equally wide": func(b *Bags) { b.Pooled.Shape = []int64{2, 3} },
	} {
		b := threeBags(Sum, nil)
		spoil(b)
		if err := b.Pool(); err == nil || !strings.Contains(err.Error(), message) {
			t.Errorf("wanted %q, got %v", message, err)
		}
	}
}

// Whole numbers, in bags of 0, 1, 2 or 4 rows, pool exactly in any order. There are several blocks of bags.
func TestManyBagsEqualTheirDefinition(t *testing.T) {
	const bags, height, width = 1000, 50, 83
	random := rand.New(rand.NewPCG(1, 2))
	table := make([]float32, height*width)
	for i := range table {
		table[i] = float32(random.IntN(19) - 9)
	}
	for mode := Sum; mode <= Max; mode++ {
		var numbers []int32
		var offsets []int64
		var weights []float32
		want, wantSums := make([]float32, bags*width), make([]float32, len(table))
		for bag := range bags {
			offsets = append(offsets, int64(len(numbers)))
			size := []int{0, 1, 2, 4}[random.IntN(4)]
			for taken := 0; taken < size; {
				number, weight := random.IntN(height+9)-9, float32(random.IntN(4))
				numbers, weights = append(numbers, int32(number)), append(weights, weight)
				if number < 0 {
					continue
				}
				factor := map[Mode]float32{Sum: weight, Mean: 1 / float32(size)}[mode]
				for column, element := range table[number*width:][:width] {
					if out := &want[bag*width+column]; mode != Max {
						*out += factor * element
					} else if taken == 0 || element > *out {
						*out = element
					}
					wantSums[number*width+column] += factor * float32(bag%7+column)
				}
				taken++
			}
		}
		got, sums := slices.Repeat([]float32{99}, len(want)), make([]float32, len(table))
		b := Bags{Mode: mode, Numbers: shaped(tensor.Int32, numbers), Offsets: shaped(tensor.Int64, offsets),
			Rows: shaped(tensor.Float32, table, height, width), Pooled: shaped(tensor.Float32, got, bags, width)}
		if mode == Sum {
			b.Weights = shaped(tensor.Float32, weights)
		}
		if err := b.Pool(); err != nil || !slices.Equal(got, want) {
			t.Errorf("mode %d pooled other values: %v", mode, err)
		}
		for i := range got {
			got[i] = float32(i/width%7 + i%width)
		}
		if err := b.Scatter(shaped(tensor.Float32, sums, height, width), tensor.Tensor{}); err != nil || mode != Max && !slices.Equal(sums, wantSums) {
			t.Errorf("mode %d scattered other values: %v", mode, err)
		}
	}
}
