package tensor

import (
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
)

func TestSpecs(t *testing.T) {
	for _, test := range []struct {
		spec  Spec
		text  string
		bytes int
	}{
		{Spec{Float64, nil}, "float64 ()", 8},
		{Spec{BFloat16, []int64{3}}, "bfloat16 (3,)", 6},
		{Spec{Int32, []int64{2, 0, 5}}, "int32 (2, 0, 5)", 0},
		{Spec{Bool, []int64{1 << 23, 1 << 23}}, "bool (8388608, 8388608)", MaxBytes},
	} {
		if err := test.spec.Check(); err != nil || test.spec.String() != test.text || test.spec.Bytes() != test.bytes {
			t.Errorf("%v has %d bytes and error %v, want %s of %d", test.spec, test.spec.Bytes(), err, test.text, test.bytes)
		}
	}
	spec := Spec{Int8, []int64{2, 3}}
	if !spec.Equal(Spec{Int8, []int64{2, 3}}) || spec.Equal(Spec{Int8, []int64{3, 2}}) || spec.Equal(Spec{Uint8, spec.Shape}) {
		t.Error("Equal must compare both dtype and shape")
	}
}

func TestBadSpecs(t *testing.T) {
	for _, test := range []struct {
		spec Spec
		want string
	}{
		{Spec{}, "dtype(0)"},
		{Spec{DType: Bool + 1}, "dtype(11)"},
		{Spec{Int8, make([]int64, MaxDimensions+1)}, "33 dimensions"},
		{Spec{Int8, []int64{-1, -1}}, "negative"},
		{Spec{Int16, []int64{MaxBytes}}, "over the limit"},
		{Spec{Int8, []int64{1 << 32, 1 << 32}}, "over the limit"},
		{Spec{Int8, []int64{0, math.MaxInt64}}, "over the limit"},
	} {
		if err := test.spec.Check(); status.CodeOf(err) != status.Argument || !strings.Contains(err.Error(), test.want) {
			t.Errorf("got %v, want %q", err, test.want)
		}
	}
}

func TestViewsShareMemory(t *testing.T) {
	values := []float32{0, 0}
	View[uint32](BytesOf(values))[1] = math.Float32bits(1.5)
	if !slices.Equal(values, []float32{0, 1.5}) || len(View[int64](nil)) != 0 {
		t.Errorf("got %v", values)
	}
}

func TestSameAndOverlap(t *testing.T) {
	data := make([]byte, 8)
	for i, test := range []struct {
		a, b          []byte
		same, overlap bool
	}{
		{data, data, true, true},
		{data, data[:7], false, true},
		{data[:4], data[3:7], false, true},
		{data[:4], data[4:], false, false},
		{data, data[2:2], false, false},
		{nil, data[:0], true, false},
	} {
		if Same(test.a, test.b) != test.same || Overlap(test.a, test.b) != test.overlap || Overlap(test.b, test.a) != test.overlap {
			t.Errorf("case %d is wrong", i)
		}
	}
}
