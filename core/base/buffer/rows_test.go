package buffer

import (
	"bytes"
	"math/rand/v2"
	"testing"
)

func TestGatherAndScatterMoveExactlyTheirRows(t *testing.T) {
	const height, margin = 50, 3
	random := rand.NewChaCha8([32]byte{})
	for rowBytes := 1; rowBytes < 700; rowBytes++ {
		for _, count := range []int{0, 1, rowsAhead + 1, height} {
			stride, order := rowBytes+margin, rand.New(random).Perm(height)
			table, block := make([]byte, height*stride), make([]byte, count*rowBytes+margin)
			starts := make([]*byte, height)
			for i, row := range order {
				starts[i] = &table[row*stride]
			}
			_, _ = random.Read(table)
			want := bytes.Clone(block)
			for i, row := range order[:count] {
				copy(want[i*rowBytes:], table[row*stride:][:rowBytes])
			}
			Gather(block[:count*rowBytes], starts, rowBytes)
			if !bytes.Equal(block, want) {
				t.Fatalf("gathering %d rows of %d bytes went wrong", count, rowBytes)
			}
			_, _ = random.Read(block)
			want = bytes.Clone(table)
			for i, row := range order[:count] {
				copy(want[row*stride:], block[i*rowBytes:][:rowBytes])
			}
			Scatter(starts, block[:count*rowBytes], rowBytes)
			if !bytes.Equal(table, want) {
				t.Fatalf("scattering %d rows of %d bytes went wrong", count, rowBytes)
			}
		}
	}
}
