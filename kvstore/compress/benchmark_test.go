package compress

import (
	"testing"
)

var benchmarked = []struct{ name, settings string }{
	{"2bit", "2bit"}, {"1bit", "1bit"}, {"onebit", "onebit"}, {"onebit-momentum", "onebit momentum=0.9"},
	{"topk", "topk k=0.01"}, {"randomk", "randomk k=0.01"},
	{"dithering", "dithering k=4"}, {"dithering-l2", "dithering k=4 normalize=l2"},
	{"dithering-natural", "dithering k=4 partition=natural"},
	{"fp16", "fp16"}, {"bf16", "bf16"}, {"int8", "int8"},
}

func report(b *testing.B, payloadBytes int) {
	b.SetBytes(floatBytes * maxElements)
	b.ReportMetric(floatBytes*maxElements/float64(payloadBytes), "ratio")
}

func BenchmarkEncode(b *testing.B) {
	for _, c := range benchmarked {
		b.Run(c.name, func(b *testing.B) {
			s := newSender(parse(b, c.settings), maxElements)
			// The gradient moves, or residuals would grow without end. No case here writes to it.
			values, bytes := normal(1, 2*maxElements), 0
			for b.Loop() {
				s.at.Nonce++
				gradient := values[s.at.Nonce*4112%maxElements:][:maxElements]
				bytes, _ = s.Encode(s.room, gradient, s.residual, s.momentum, s.at)
			}
			report(b, bytes)
		})
	}
}

func BenchmarkAdd(b *testing.B) {
	for _, c := range benchmarked {
		b.Run(c.name, func(b *testing.B) {
			s, sum := newSender(parse(b, c.settings), maxElements), make([]float32, maxElements)
			payload := s.push(b, normal(1, maxElements))
			for b.Loop() {
				if err := s.Add(sum, payload); err != nil {
					b.Fatal(err)
				}
			}
			report(b, len(payload))
		})
	}
}
