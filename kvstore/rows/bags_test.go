package rows

import (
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
