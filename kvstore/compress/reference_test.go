package compress

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// A formula gives what a receiver should get for a chunk, in the plainest way.
type formula func(values []float32) []float32

func elementwise(rule func(value float32) float32) formula {
	return func(values []float32) []float32 {
		results := make([]float32, len(values))
		for i, value := range values {
			results[i] = rule(value)
		}
		return results
	}
}

func choose(condition bool, yes, no float32) float32 {
	if condition {
		return yes
	}
	return no
}

func abs(value float32) float64 { return math.Abs(float64(value)) }

func naiveTwoBit(t float32) formula {
	return elementwise(func(r float32) float32 { return choose(r >= t, t, choose(r <= -t, -t, 0)) })
}

func naiveOneBit(t float32) formula {
	return elementwise(func(r float32) float32 { return choose(r > t, 1, -1) })
}

func naiveScaledSign(values []float32) []float32 {
	total := 0.0
	for _, value := range values {
		total += abs(value)
	}
	mean := float32(total / float64(len(values)))
	return elementwise(func(value float32) float32 { return choose(value < 0, -mean, mean) })(values)
}

func naiveTopK(k func(elements int) int) formula {
	return func(values []float32) []float32 {
		order, results := make([]int, len(values)), make([]float32, len(values))
		for i := range order {
			order[i] = i
		}
		slices.SortFunc(order, func(a, b int) int { return cmp.Or(cmp.Compare(abs(values[b]), abs(values[a])), a-b) })
		for _, i := range order[:max(1, min(k(len(values)), len(values)/2))] {
			results[i] = values[i]
		}
		return results
	}
}

// naiveFloat rounds to a number of significant bits, and to a multiple of 2^finest.
func naiveFloat(bits, finest int) formula {
	return elementwise(func(value float32) float32 {
		_, exponent := math.Frexp(float64(value))
		spacing := math.Ldexp(1, max(exponent-bits, finest))
		return float32(math.RoundToEven(float64(value)/spacing) * spacing)
	})
}

func naiveInt8(block int) formula {
	return func(values []float32) (results []float32) {
		for part := range slices.Chunk(values, block) {
			scale := max(slices.Max(part), -slices.Min(part)) / 127
			for _, value := range part {
				code := max(-127, min(127, math.RoundToEven(float64(value/scale))))
				results = append(results, choose(scale == 0, 0, float32(code)*scale))
			}
		}
		return results
	}
}

var formulas = map[string]formula{
	"2bit":                      naiveTwoBit(0.5),
	"2bit threshold=0.3":        naiveTwoBit(0.3),
	"1bit":                      naiveOneBit(0.5),
	"1bit threshold=0":          naiveOneBit(0),
	"onebit":                    naiveScaledSign,
	"onebit momentum=0.9":       naiveScaledSign,
	"onebit scaling=false":      elementwise(func(value float32) float32 { return choose(value < 0, -1, 1) }),
	"topk k=0.125":              naiveTopK(func(elements int) int { return elements / 8 }),
	"topk k=0.75 ef=none":       naiveTopK(func(elements int) int { return elements }),
	"topk k=20 momentum=0.5":    naiveTopK(func(int) int { return 20 }),
	"fp16":                      naiveFloat(11, -24),
	"fp16 ef=true":              naiveFloat(11, -24),
	"bf16 momentum=0.9":         naiveFloat(8, -133),
	"int8":                      naiveInt8(256),
	"int8 block=11 momentum=.8": naiveInt8(11),
}

// followFormula runs BytePS's rules for momentum and error feedback, of which MXNet's residual is a special case.
func followFormula(t *testing.T, text, shape string, elements, steps int) {
	s := newSender(parse(t, text), elements)
	given, _ := strconv.ParseFloat(parameters(text)["momentum"], 32)
	mu, residual, momentum := float32(given), make([]float32, elements), make([]float32, elements)
	for step := range steps {
		values := shaped(shape, uint64(step), elements)
		s.at.Carry = choose(step == 3, 1.5, 1)
		got, what := s.deliver(t, values), fmt.Sprintf("%s values, step %d", shape, step)
		for i := range values {
			momentum[i] = float32(mu*momentum[i]) + values[i]
			momentum[i] = choose(abs(momentum[i]) < 0x1p-120, 0, momentum[i])
			values[i] += float32(mu * momentum[i])
			values[i] += float32(s.at.Carry * residual[i])
		}
		want := formulas[text](values)
		requireEqual(t, what, got, want)
		if s.KeepsResidual() {
			for i := range values {
				residual[i] = values[i] - want[i]
			}
			requireEqual(t, what+", residual", s.residual, residual)
		}
	}
}

func TestCodecsFollowTheirFormulas(t *testing.T) {
	for text := range formulas {
		t.Run(text, func(t *testing.T) {
			for shape := range shapes {
				for _, elements := range sizes {
					followFormula(t, text, shape, elements, 5)
				}
			}
			followFormula(t, text, "normal", 77, 300)
			followFormula(t, text, "misleading", maxElements, 1)
		})
	}
}

func TestAnAbsoluteKIsSharedOutOverTheKey(t *testing.T) {
	const keyElements = 200_003
	s, pairs := parse(t, "topk k=1000"), 0
	for first := 0; first < keyElements; first += 65_000 {
		pairs += s.MaxBytes(min(65_000, keyElements-first), Chunk{First: first, KeyElements: keyElements}) / pairBytes
	}
	if pairs != 1000 {
		t.Errorf("the chunks keep %d elements", pairs)
	}
	if bytes := s.MaxBytes(100, Chunk{First: 1 << 40, KeyElements: 1 << 41}); bytes != pairBytes {
		t.Errorf("a chunk with a tiny share has %d bytes", bytes)
	}
}

func TestRandomKDrawsEvenlyAndKeepsValues(t *testing.T) {
	const elements, draws, steps = 50, 20, 4000
	s, values := newSender(parse(t, "randomk k=20 ef=none"), elements), normal(1, elements)
	var kept [elements]float64
	for range steps {
		for i, value := range s.deliver(t, values) {
			if value == values[i] {
				kept[i]++
			} else if value != 0 {
				t.Fatalf("element %d is %v, want %v or 0", i, value, values[i])
			}
		}
	}
	want := 1 - math.Pow(1-1.0/elements, draws)
	for i, count := range kept {
		if math.Abs(count/steps-want) > 0.035 {
			t.Errorf("element %d is kept in %.3f of the steps, want %.3f", i, count/steps, want)
		}
	}
}

func TestWhatRandomnessDependsOn(t *testing.T) {
	for text, bySender := range map[string]bool{"randomk k=0.1": false, "dithering k=2": true} {
		deliver := func(text string, at Chunk) []float32 {
			s := newSender(parse(t, text), 1000)
			s.at = at
			return s.deliver(t, normal(1, 1000))
		}
		differs := func(other string, at Chunk) bool { return !slices.Equal(deliver(text, Chunk{}), deliver(other, at)) }
		got := []bool{
			differs(text, Chunk{}), differs(text+" seed=1", Chunk{}), differs(text, Chunk{Nonce: 1}),
			differs(text, Chunk{First: 1000}), differs(text, Chunk{Sender: 1}), differs(text, Chunk{Sender: -1}),
		}
		if want := []bool{false, true, true, true, bySender, bySender}; !slices.Equal(got, want) {
			t.Errorf("%s differs by nothing, seed, nonce, chunk, worker, server: %v, want %v", text, got, want)
		}
	}
}

func TestDitheringRoundsToANeighbourWithoutBias(t *testing.T) {
	const elements, steps = 43, 3000
	values, squares := normal(2, elements), 0.0
	for _, value := range values {
		squares += abs(value) * abs(value)
	}
	norms := map[string]float64{"max": abs(max(slices.Max(values), -slices.Min(values))), "l2": math.Sqrt(squares)}
	ladders := map[string][]float64{"linear": {0, 0.25, 0.5, 0.75, 1}, "natural": {0, 0.125, 0.25, 0.5, 1}}
	for normalize, norm := range norms {
		for partition, ladder := range ladders {
			s := newSender(parse(t, "dithering k=4 normalize="+normalize+" partition="+partition), elements)
			var ups [elements]float64
			neighbours := func(i int) (low, high float64) {
				above, _ := slices.BinarySearch(ladder, abs(values[i])/norm)
				signed := math.Copysign(norm, float64(values[i]))
				return ladder[above-1] * signed, ladder[above] * signed
			}
			for range steps {
				for i, got := range s.deliver(t, values) {
					if low, high := neighbours(i); math.Abs(float64(got)-high) < 1e-5 {
						ups[i]++
					} else if math.Abs(float64(got)-low) > 1e-5 {
						t.Fatalf("%v: %v became %v, want %v or %v", s, values[i], got, low, high)
					}
				}
			}
			for i, count := range ups {
				low, high := neighbours(i)
				if want := (float64(values[i]) - low) / (high - low); math.Abs(count/steps-want) > 0.04 {
					t.Errorf("%v: %v rounds up in %.3f of the steps, want %.3f", s, values[i], count/steps, want)
				}
			}
		}
	}
}

func TestDitheringIsExactOnItsLevels(t *testing.T) {
	for _, top := range []int{4, 128, 32768} {
		for _, gap := range []int{1, 7, 8, 1500, maxElements - 1} {
			values := make([]float32, maxElements)
			for i := 0; i < len(values); i += gap {
				values[i] = float32(i/gap%(2*top+1) - top)
			}
			got := newSender(parse(t, "dithering k="+strconv.Itoa(top)), maxElements).deliver(t, values)
			requireEqual(t, fmt.Sprintf("%d levels, %d apart", top, gap), got, values)
		}
	}
}

func TestDitheringNoiseIsIndependentAlongAChunk(t *testing.T) {
	values := slices.Repeat([]float32{0.5}, maxElements)
	values[0] = 1
	got := newSender(parse(t, "dithering k=1"), maxElements).deliver(t, values)
	for _, lag := range []int{1, 2, lanes, tileElements} {
		agreed := 0.0
		for i := lag; i < len(got); i++ {
			agreed += float64(choose(got[i] == got[i-lag], 1, 0))
		}
		if share := agreed / float64(len(got)-lag); math.Abs(share-0.5) > 0.01 {
			t.Errorf("elements %d apart round alike in %.3f of cases", lag, share)
		}
	}
}

func TestEliasDeltaCodesMatchTheirDefinition(t *testing.T) {
	for number := uint32(1); number <= maxElements; number++ {
		digits := strconv.FormatUint(uint64(number), 2)
		length := strconv.FormatInt(int64(len(digits)), 2)
		want := strings.Repeat("0", len(length)-1) + length + digits[1:]
		code, width := deltaCode(number)
		if got := fmt.Sprintf("%0*b", int(width), code); got != want {
			t.Fatalf("%d has the code %s, want %s", number, got, want)
		}
		if got, read := readDelta(code<<(64-width) | math.MaxUint64>>width); got != uint64(number) || read != width {
			t.Fatalf("%s reads as %d in %d bits", want, got, read)
		}
	}
	for zeros := 5; zeros <= 64; zeros++ {
		if number, _ := readDelta(1 << 63 >> zeros); number < 1<<31 {
			t.Errorf("%d leading zeros read as %d", zeros, number)
		}
	}
}
