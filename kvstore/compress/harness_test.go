package compress

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/gradwire/gradwire/core/wire"
)

// everyCodec has each format, and each choice of the state that a sender keeps.
var everyCodec = []string{
	"2bit", "1bit threshold=-0.25", "onebit", "onebit scaling=false ef=none momentum=0.5", "topk k=0.01 momentum=0.9",
	"topk k=0.9", "randomk k=0.3", "randomk k=1000000 ef=false", "dithering k=4", "dithering k=65535 ef=vanilla",
	"dithering k=31 partition=natural", "dithering k=9 partition=natural normalize=l2 ef=true", "dithering k=7 normalize=l2",
	"fp16", "fp16 ef=true", "bf16 ef=true momentum=0.9", "int8", "int8 block=13 ef=false",
}

// sizes lie around the edges of vectors, words, blocks and tiles.
var sizes = []int{1, 2, 7, 8, 9, 33, 64, 257, 1024, 2091}

// parameters reads text such as "topk k=0.01".
func parameters(text string) map[string]string {
	given := map[string]string{}
	for i, field := range strings.Fields(text) {
		if name, value, found := strings.Cut(field, "="); found || i > 0 {
			given[name] = value
		} else {
			given["type"] = field
		}
	}
	return given
}

func parse(t testing.TB, text string) *Settings {
	t.Helper()
	s, err := New(parameters(text))
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func forEveryCodec(t *testing.T, test func(t *testing.T, s *Settings)) {
	for _, text := range everyCodec {
		t.Run(text, func(t *testing.T) { test(t, parse(t, text)) })
	}
}

func normal(seed uint64, elements int) []float32 {
	random, values := rand.New(rand.NewPCG(seed, 1)), make([]float32, elements)
	for i := range values {
		values[i] = float32(random.NormFloat64())
	}
	return values
}

// shapes turn normal values into awkward ones.
var shapes = map[string]func(i int, value float32) float32{
	"normal":    func(_ int, value float32) float32 { return value },
	"ties":      func(_ int, value float32) float32 { return float32(math.Round(float64(value)*2)) / 2 },
	"zeros":     func(_ int, value float32) float32 { return value * 0 },
	"constant":  func(int, float32) float32 { return -3 },
	"sparse":    func(i int, value float32) float32 { return value * float32(i%301/300) },
	"subnormal": func(_ int, value float32) float32 { return value * 0x1p-143 },
	"wide":      func(i int, value float32) float32 { return float32(math.Ldexp(float64(value), 8-i%50)) },
	// The places that top-k samples are the only large ones.
	"misleading": func(i int, value float32) float32 {
		if i%64 == i/64*37%64 {
			return value + 100
		}
		return value
	},
}

func shaped(shape string, seed uint64, elements int) []float32 {
	values := normal(seed, elements)
	for i, value := range values {
		values[i] = shapes[shape](i, value)
	}
	return values
}

// A sender is one worker's state for a key of one chunk.
type sender struct {
	*Settings
	at                 Chunk
	room               []byte
	residual, momentum []float32
}

func newSender(settings *Settings, elements int) *sender {
	s := &sender{Settings: settings, at: Chunk{KeyElements: elements, Carry: 1}}
	s.room = make([]byte, s.MaxBytes(elements, s.at))
	if s.KeepsResidual() {
		s.residual = make([]float32, elements)
	}
	if s.KeepsMomentum() {
		s.momentum = make([]float32, elements)
	}
	return s
}

// push encodes a copy of values into dirty memory.
func (s *sender) push(t testing.TB, values []float32) []byte {
	t.Helper()
	s.at.Nonce++
	for i := range s.room {
		s.room[i] = 0xa5
	}
	bytes, ok := s.Encode(s.room, slices.Clone(values), s.residual, s.momentum, s.at)
	if !ok || len(s.room) > wire.MaxPayloadBytes {
		t.Fatalf("%d elements: ok is %v, with room for %d bytes", len(values), ok, len(s.room))
	}
	return slices.Clone(s.room[:bytes])
}

// deliver returns what a receiver makes of values.
func (s *sender) deliver(t testing.TB, values []float32) []float32 {
	t.Helper()
	sum := make([]float32, len(values))
	if err := s.Add(sum, s.push(t, values)); err != nil {
		t.Fatal(err)
	}
	return sum
}

func requireEqual(t testing.TB, what string, got, want []float32) {
	t.Helper()
	for i := range want {
		if got[i] != want[i] {
			t.Fatalf("%s: element %d of %d is %v, want %v", what, i, len(want), got[i], want[i])
		}
	}
}
