package placement

import (
	"flag"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/wire"
)

// Runs repeat, unless the command line names another seed.
func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1")
	_ = flag.Set("rapid.nofailfile", "true")
	m.Run()
}

var specs = rapid.Custom(func(t *rapid.T) tensor.Spec {
	dtype := tensor.DType(rapid.IntRange(int(tensor.Float32), int(tensor.Bool)).Draw(t, "dtype"))
	shape := rapid.SliceOfN(rapid.Int64Range(0, 9), 0, 2).Draw(t, "leading")
	row := rapid.OneOf(rapid.Int64Range(0, 200_000), rapid.Int64Range(65535, 65537))
	return tensor.Spec{DType: dtype, Shape: append(shape, rapid.SliceOfN(row, 0, 1).Draw(t, "row")...)}
})

func TestChunksCoverAKeyInWholeRows(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		spec := specs.Draw(t, "spec")
		grid, covered, width := GridOf(spec), 0, max(4, spec.DType.Size())
		row := 1
		if last := len(spec.Shape) - 1; last > 0 && int(spec.Shape[last])*width <= wire.MaxPayloadBytes {
			row = max(1, int(spec.Shape[last]))
		}
		for chunk := range grid.Chunks {
			first, end := grid.Span(chunk)
			if first != covered || first%row != 0 || (end-first)*width > wire.MaxPayloadBytes || end == first && chunk > 0 {
				t.Fatalf("chunk %d spans [%d, %d) after %d elements", chunk, first, end, covered)
			}
			covered = end
		}
		if grid.Chunks < 1 || covered != spec.Elements() {
			t.Fatalf("%d chunks cover %d elements", grid.Chunks, covered)
		}
	})
}

func TestServersStayWithinOneChunkOfEachOther(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		held := make([]int, rapid.IntRange(1, 7).Draw(t, "servers"))
		balancer := make(Balancer, len(held))
		for _, spec := range rapid.SliceOfN(specs, 1, 40).Draw(t, "specs") {
			grid, next, used := GridOf(spec), 0, map[int]bool{}
			for _, part := range balancer.Place(spec) {
				if part.First != next || part.Chunks < 1 || used[part.Server] {
					t.Fatalf("%v has part %+v after chunk %d", spec, part, next)
				}
				for used[part.Server] = true; next < part.First+part.Chunks; next++ {
					held[part.Server] += max(1, grid.Length(next)*spec.DType.Size())
				}
			}
			if next != grid.Chunks || slices.Max(held)-slices.Min(held) > wire.MaxPayloadBytes {
				t.Fatalf("after %d of the %d chunks of %v, the servers hold %v", next, grid.Chunks, spec, held)
			}
		}
	})
}
