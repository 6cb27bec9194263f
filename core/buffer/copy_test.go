package buffer_test

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/gradwire/gradwire/core/buffer"
)

func TestCopiesEqualTheBuiltInAtEveryAlignment(t *testing.T) {
	const turn = buffer.Stripes * buffer.StepBytes
	lengths := []int{16<<10 - 1, 16 << 10, 16<<10 + 1, 16<<10 + turn - 1, 16<<10 + turn, 100_003}
	for length := range 300 {
		lengths = append(lengths, length)
	}
	from := make([]byte, 1<<17)
	_, _ = rand.NewChaCha8([32]byte{1}).Read(from)
	for name, copyAll := range map[string]func(to, from []byte){"Copy": buffer.Copy, "Stream": buffer.Stream} {
		for offset := range 65 {
			for _, length := range lengths {
				got, want := make([]byte, length+2*turn), make([]byte, length+2*turn)
				copyAll(got[offset:], from[1:][:length])
				if copy(want[offset:], from[1:][:length]); !bytes.Equal(got, want) {
					t.Fatalf("%s of %d bytes at offset %d differs", name, length, offset)
				}
			}
		}
	}
}
