package table

import (
	"hash/crc32"
	"math"
	"slices"
	"testing"

	"gonum.org/v1/gonum/stat"
	"gonum.org/v1/gonum/stat/distuv"

	"github.com/gradwire/gradwire/core/base/tensor"
)

func sequence(first int64, count int) []int64 {
	ids := make([]int64, count)
	for i := range ids {
		ids[i] = first + int64(i)
	}
	return ids
}

func read(table *Table, ids ...int64) []float32 {
	rows := make([]float32, len(ids)*table.spec.Dim)
	fill(rows, float32(math.NaN()))
	table.Read(ids, rows)
	return rows
}

// Saved tables depend on these bits, so they must never change. A separate program in Python computed them.
func TestFirstValuesArePinned(t *testing.T) {
	for _, pinned := range []struct {
		initializer Initializer
		bits        [3]uint32
		checksum    uint32
	}{
		{Uniform, [3]uint32{0x3da6b2c5, 0xbcc35388, 0x3e1d6cbc}, 0x11db22e7},
		{Normal, [3]uint32{0x3de4aec4, 0x3cb02b47, 0x3f1bfc71}, 0xf8f5c70},
	} {
		table := New(Spec{Dim: 33, Initializer: pinned.initializer, Mean: 0.1, Scale: 0.3, Seed: 7}, 1)
		if got := tensor.View[uint32](tensor.BytesOf(read(table, math.MinInt64)))[:3]; !slices.Equal(got, pinned.bits[:]) {
			t.Errorf("%v starts %#x", pinned.initializer, got)
		}
		if got := crc32.ChecksumIEEE(tensor.BytesOf(read(table, sequence(-2000, 4000)...))); got != pinned.checksum {
			t.Errorf("%v has checksum %#x", pinned.initializer, got)
		}
	}
	if got := crc32.ChecksumIEEE(tensor.BytesOf(knots[:])); got != 0xa74119c9 {
		t.Errorf("the knots have checksum %#x", got)
	}
}

func TestNoKnotIsCloseToRoundingTheOtherWay(t *testing.T) {
	for knot := range knots {
		// The margin is over ten thousand times the error of a float64.
		if _, fraction := math.Modf(exactKnot(knot)); math.Abs(fraction-0.5) < 1e-5 {
			t.Errorf("knot %d is %v", knot, exactKnot(knot))
		}
	}
}

func TestNormalDrawsAreQuantiles(t *testing.T) {
	for random := uint64(0); random < 1<<32; random += 1 + random/999 {
		got := math.Ldexp(float64(normalDraw(uint32(random))), -knotBits-fractionBits)
		want := distuv.UnitNormal.Quantile(float64(random|1) / (1 << 33))
		if random%2 == 0 {
			want = -want
		}
		if math.Abs(got-want) > 1e-4 || math.Abs(got) > maxDeviations {
			t.Fatalf("%#x draws %v, want %v", random, got, want)
		}
	}
}

func column(rows []float32, dim, which int) (values []float64) {
	for i := which; i < len(rows); i += dim {
		values = append(values, float64(rows[i]))
	}
	return values
}

func TestFirstValuesFollowTheirDistributionIndependently(t *testing.T) {
	const dim, count = 3, 40000
	for initializer, cdf := range map[Initializer]func(float64) float64{
		Uniform: distuv.Uniform{Min: 1.5, Max: 2.5}.CDF,
		Normal:  distuv.Normal{Mu: 2, Sigma: 0.5}.CDF,
	} {
		draw := func(seed uint64, first int64) []float32 {
			return read(New(Spec{Dim: dim, Initializer: initializer, Mean: 2, Scale: 0.5, Seed: seed}, 1), sequence(first, count)...)
		}
		rows := draw(0, 0)
		for which := range dim {
			// The Kolmogorov-Smirnov test, at a level of 0.001.
			for i, value := range slices.Sorted(slices.Values(column(rows, dim, which))) {
				if math.Abs(cdf(value)-float64(i)/count) > 1.95/math.Sqrt(count) {
					t.Fatalf("%v: %d values of column %d are below %v", initializer, i, which, value)
				}
			}
		}
		for name, other := range map[string][]float64{
			"second column": column(rows, dim, 1), "third column": column(rows, dim, 2),
			"next id": column(draw(0, 1), dim, 0), "next seed": column(draw(1, 0), dim, 0),
		} {
			if r := stat.Correlation(column(rows, dim, 0), other, nil); math.Abs(r) > 4/math.Sqrt(count) {
				t.Errorf("%v: the correlation with the %s is %v", initializer, name, r)
			}
		}
	}
}

func TestDegenerateInitializersAreConstant(t *testing.T) {
	for initializer, want := range map[Initializer]float32{Zeros: 0, Uniform: 3, Normal: 3} {
		if got := read(New(Spec{Dim: 2, Initializer: initializer, Mean: 3}, 1), 9); got[0] != want || got[1] != want {
			t.Errorf("%v gives %v", initializer, got)
		}
	}
}
