package buffer_test

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/gradwire/gradwire/core/base/buffer"
)

func TestCopyEqualsTheBuiltInAtEveryAlignment(t *testing.T) {
	const turn = buffer.Stripes * buffer.StepBytes
	lengths := []int{16<<10 - 1, 16 << 10, 16<<10 + 1, 16<<10 + turn - 1, 16<<10 + turn, 100_003}
	for length := range 300 {
		lengths = append(lengths, length)
	}
	from := make([]byte, 1<<17)
	_, _ = rand.NewChaCha8([32]byte{1}).Read(from)
	for offset := range 65 {
		for _, length := range lengths {
			got, taken, want := make([]byte, length+2*turn), make([]byte, length+2*turn), make([]byte, length+2*turn)
			copy(want[offset:], from[1:][:length])
			buffer.Take(taken[offset:], from[1:][:length])
			buffer.Copy(got[offset:], from[1:][:length])
			if !bytes.Equal(got, want) || !bytes.Equal(taken, want) {
				t.Fatalf("a copy of %d bytes at offset %d differs", length, offset)
			}
		}
	}
}
