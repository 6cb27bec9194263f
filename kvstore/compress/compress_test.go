package compress

import (
	"bytes"
	"math"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/tensor"
)

func TestErrorFeedbackLosesNothing(t *testing.T) {
	const elements, steps = 203, 100
	forEveryCodec(t, func(t *testing.T, settings *Settings) {
		s := newSender(settings, elements)
		s.residual, s.momentum = make([]float32, elements), nil
		var owed [elements]float64
		for step := range uint64(steps) {
			values := normal(step, elements)
			for i, got := range s.deliver(t, values) {
				owed[i] += float64(values[i]) - float64(got)
			}
		}
		for i, residual := range s.residual {
			if math.Abs(owed[i]-float64(residual)) > 1e-3 {
				t.Fatalf("element %d is owed %v, and its residual is %v", i, owed[i], residual)
			}
		}
	})
}

func TestAddKeepsWhatTheSumHeld(t *testing.T) {
	forEveryCodec(t, func(t *testing.T, settings *Settings) {
		values, sum := normal(1, 301), normal(2, 301)
		want := newSender(settings, 301).deliver(t, values)
		for i := range want {
			want[i] += sum[i]
		}
		if err := settings.Add(sum, newSender(settings, 301).push(t, values)); err != nil {
			t.Fatal(err)
		}
		requireEqual(t, "sum", sum, want)
	})
}

func requireRefusal(t *testing.T, s *sender, values []float32) {
	t.Helper()
	state := func() []byte { return tensor.BytesOf(slices.Concat(values, s.residual, s.momentum)) }
	before := state()
	if _, ok := s.Encode(s.room, values, s.residual, s.momentum, s.at); ok || !bytes.Equal(state(), before) {
		t.Fatalf("%v: ok is %v for %v; it must be false, with nothing changed", s, ok, values)
	}
}

func TestWhatIsNotFiniteChangesNothing(t *testing.T) {
	const elements = 43
	forEveryCodec(t, func(t *testing.T, settings *Settings) {
		s := newSender(settings, elements)
		s.push(t, normal(1, elements))
		for place := range elements {
			for _, bad := range []float64{math.Inf(1), math.Inf(-1), math.NaN()} {
				values := normal(2, elements)
				values[place] = float32(bad)
				requireRefusal(t, s, values)
			}
			for _, state := range [][]float32{s.residual, s.momentum} {
				if state != nil {
					values := normal(2, elements)
					values[place], state[place] = math.MaxFloat32, math.MaxFloat32
					requireRefusal(t, s, values)
					state[place] = 0
				}
			}
		}
	})
}

func TestTheLargestValuesStayFinite(t *testing.T) {
	forEveryCodec(t, func(t *testing.T, settings *Settings) {
		s, limit := newSender(settings, maxElements), settings.codec.limit()
		s.momentum = nil
		values := slices.Repeat([]float32{limit, -limit}, maxElements/2)
		if got := s.deliver(t, values); !(largestMagnitude(slices.Concat(got, s.residual)) <= math.MaxFloat32) {
			t.Errorf("%v overflows", limit)
		}
	})
	for text, value := range map[string]float32{"fp16": -65520, "bf16": 3.4e38, "dithering k=1 normalize=l2": 3e38} {
		requireRefusal(t, newSender(parse(t, text), 2), []float32{value, value})
	}
	requireEqual(t, "fp16", newSender(parse(t, "fp16"), 1).deliver(t, []float32{65519.99}), []float32{65504})
}

func TestAnEmptyChunkHasNoBytes(t *testing.T) {
	forEveryCodec(t, func(t *testing.T, s *Settings) {
		if payload := newSender(s, 0).push(t, nil); len(payload) != 0 || s.Add(nil, payload) != nil {
			t.Errorf("the payload is %v", payload)
		}
	})
}

func TestPayloadsHaveTheNominalRatio(t *testing.T) {
	for text, want := range map[string]float64{
		"2bit": 16, "1bit": 32, "bf16": 2, "topk k=0.125": 32.0 / 6, "int8 block=16": 3.2,
	} {
		payload := newSender(parse(t, text), maxElements).push(t, normal(1, maxElements))
		if got := floatBytes * maxElements / float64(len(payload)); got != want {
			t.Errorf("%s has the ratio %v, want %v", text, got, want)
		}
	}
}

func TestNothingIsAllocated(t *testing.T) {
	forEveryCodec(t, func(t *testing.T, settings *Settings) {
		s, values, sum := newSender(settings, 2091), normal(1, 2091), make([]float32, 2091)
		allocations := testing.AllocsPerRun(5, func() {
			written, ok := s.Encode(s.room, values, s.residual, s.momentum, s.at)
			if err := s.Add(sum, s.room[:written]); !ok || err != nil {
				t.Fatal(ok, err)
			}
		})
		if allocations != 0 {
			t.Errorf("%v allocations", allocations)
		}
	})
}
