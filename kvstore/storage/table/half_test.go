package table

import (
	"math"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/reduce"
)

func rounded(precision Precision, id int64, row []float32) []float32 {
	row, stored := slices.Clone(row), make([]byte, 2*len(row))
	Rounding{precision, 7}.Store(id, stored, row)
	reduce.Widen(precision.DType(), tensor.BytesOf(row), stored)
	return row
}

func TestRoundingGoesToANeighborAndHasNoBias(t *testing.T) {
	const draws = 40_000
	for _, c := range []struct {
		precision  Precision
		below, gap float64
	}{
		{Float16, 1, 0x1p-10}, {Float16, 2 - 0x1p-10, 0x1p-10}, {Float16, 60000, 32},
		{Float16, 0, 0x1p-24}, {Float16, 5 * 0x1p-24, 0x1p-24}, {Float16, 0x1p-14 - 0x1p-24, 0x1p-24},
		{BFloat16, 1, 0x1p-7}, {BFloat16, 0x1p100, 0x1p93}, {BFloat16, 0x1p-100, 0x1p-107},
	} {
		for _, share := range []float64{0, 1.0 / 64, 0.5, 0.875} {
			for _, sign := range []float64{1, -1} {
				value, above := float32(sign*(c.below+share*c.gap)), 0.0
				for id := range int64(draws / 100) {
					for _, got := range rounded(c.precision, id, slices.Repeat([]float32{value}, 100)) {
						steps := (sign*float64(got) - c.below) / c.gap
						if steps != 0 && steps != 1 {
							t.Fatalf("%v rounds %v to %v", c.precision, value, got)
						}
						above += steps
					}
				}
				if math.Abs(above-share*draws) > 5*math.Sqrt(draws*share*(1-share)) {
					t.Errorf("%v rounds %v up %v times of %d, where its share is %v", c.precision, value, above, draws, share)
				}
			}
		}
	}
}

func TestRoundingKeepsInfinitiesAndNaNs(t *testing.T) {
	infinity := float32(math.Inf(1))
	for _, precision := range []Precision{Float16, BFloat16} {
		for id := range int64(50) {
			got := rounded(precision, id, []float32{infinity, -infinity, math.Float32frombits(0x7fffffff), math.Float32frombits(0xffc00001)})
			if got[0] != infinity || got[1] != -infinity || !math.IsNaN(float64(got[2])) || !math.IsNaN(float64(got[3])) {
				t.Fatalf("%v gives %v", precision, got)
			}
		}
	}
}
