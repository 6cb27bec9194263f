package buffer_test

import (
	"bytes"
	"testing"

	"github.com/gradwire/gradwire/core/buffer"
)

func TestStreamEqualsCopyAtEveryAlignment(t *testing.T) {
	from := make([]byte, 300)
	for i := range from {
		from[i] = byte(1 + i%255)
	}
	for offset := range 65 {
		for length := range len(from) - 1 {
			got, want := make([]byte, 400), make([]byte, 400)
			buffer.Stream(got[offset:], from[1:][:length])
			if copy(want[offset:], from[1:][:length]); !bytes.Equal(got, want) {
				t.Fatalf("%d bytes at offset %d differ", length, offset)
			}
		}
	}
}
