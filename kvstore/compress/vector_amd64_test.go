package compress

import (
	"bytes"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/tensor"
)

// transcript is every byte that a few pushes produce.
func transcript(t *testing.T, settings *Settings, shape string, elements int) []byte {
	var all []byte
	s, sum := newSender(settings, elements), make([]float32, elements)
	for step := range uint64(3) {
		s.at.Carry = 1 + float32(step)/3
		payload := s.push(t, shaped(shape, step, elements))
		if err := s.Add(sum, payload); err != nil {
			t.Fatal(err)
		}
		all = slices.Concat(all, payload, tensor.BytesOf(slices.Concat(sum, s.residual, s.momentum)))
	}
	return all
}

func TestKernelsGiveThePortableBits(t *testing.T) {
	if !vectorized {
		t.Skip("the CPU lacks AVX2")
	}
	defer func() { vectorized = true }()
	forEveryCodec(t, func(t *testing.T, s *Settings) {
		for shape := range shapes {
			for _, elements := range sizes {
				vectorized = false
				want := transcript(t, s, shape, elements)
				vectorized = true
				if !bytes.Equal(transcript(t, s, shape, elements), want) {
					t.Fatalf("%d %s values differ", elements, shape)
				}
			}
		}
	})
}
