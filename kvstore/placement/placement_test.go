package placement

import (
	"flag"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/gradwire/gradwire/core/base/tensor"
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
		grid, covered, width := GridOf(spec, false), 0, max(4, spec.DType.Size())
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

// load places keys, and returns the bytes of each loop that got any.
func load(t interface{ Fatalf(string, ...any) }, loops []int, keys []tensor.Spec) map[Owner]int {
	partitions, held := NewMap(loops), map[Owner]int{}
	balancer := NewBalancer(partitions)
	for _, spec := range keys {
		grid, next, used := GridOf(spec, false), 0, map[int]bool{}
		for _, part := range balancer.Place(grid, spec.DType) {
			if part.First != next || part.Chunks < 1 || used[part.Partition] {
				t.Fatalf("%v has part %+v after chunk %d", spec, part, next)
			}
			used[part.Partition] = true
			for ; next < part.End(); next++ {
				held[partitions.Owners[part.Partition]] += max(1, grid.Length(next)*spec.DType.Size())
			}
		}
		if next != grid.Chunks {
			t.Fatalf("the parts of %v have %d of its %d chunks", spec, next, grid.Chunks)
		}
	}
	return held
}

func byServer(held map[Owner]int, servers int) (bytes []int, total int) {
	bytes = make([]int, servers)
	for owner, count := range held {
		bytes[owner.Server] += count
		total += count
	}
	return bytes, total
}

func TestServersStayWithinOneChunkOfEachOther(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		loops := rapid.SliceOfN(rapid.IntRange(1, 9), 1, 7).Draw(t, "loops")
		held, _ := byServer(load(t, loops, rapid.SliceOfN(specs, 1, 40).Draw(t, "specs")), len(loops))
		if slices.Max(held)-slices.Min(held) > wire.MaxPayloadBytes {
			t.Fatalf("the servers hold %v", held)
		}
	})
}

func floats(shape ...int64) tensor.Spec { return tensor.Spec{DType: tensor.Float32, Shape: shape} }

// The sizes allow it once a server's share is five chunks of the least size.
func TestASmallModelLoadsFourServersWithinAFifth(t *testing.T) {
	check := func(t interface{ Fatalf(string, ...any) }, keys []tensor.Spec) {
		held, total := byServer(load(t, []int{1, 2, 1, 8}, keys), 4)
		if share := float64(total) / 4; total >= 4*5*4*MinChunkElements && float64(slices.Max(held)) > 1.2*share {
			t.Fatalf("%d keys load the servers with %v", len(keys), held)
		}
	}
	check(t, []tensor.Spec{floats(256, 784), floats(256), floats(10, 256)})
	check(t, []tensor.Spec{floats(65536), floats(65536), floats(65536)})
	for _, count := range []int{3, 30, 300} {
		rapid.Check(t, func(t *rapid.T) {
			layer := rapid.Custom(func(t *rapid.T) tensor.Spec {
				return floats(rapid.SliceOfN(rapid.Int64Range(1, 1000), 1, 2).Draw(t, "shape")...)
			})
			check(t, rapid.SliceOfN(layer, count, count).Draw(t, "keys"))
		})
	}
}

func TestLargeKeysAndTablesUseEveryLoop(t *testing.T) {
	loops := []int{3, 8}
	held := load(t, loops, []tensor.Spec{floats(1 << 26)})
	for owner, bytes := range held {
		if share := (1 << 27) / loops[owner.Server]; len(held) != 11 || bytes > share+share/5 {
			t.Fatalf("the loops hold %v", held)
		}
	}
	partitions := NewMap(loops)
	owners := map[Owner]bool{}
	for _, part := range NewBalancer(partitions).PlaceTable(false) {
		owners[partitions.Owners[part.Partition]] = true
	}
	if budgeted := NewBalancer(partitions).PlaceTable(true); len(owners) != 11 || len(budgeted) != 2 {
		t.Fatalf("a table uses %d loops, and one with a budget has %d parts", len(owners), len(budgeted))
	}
}

func TestAReplicatedGroupCutsKeysFinelyAndGoesOnFromEarlierLayouts(t *testing.T) {
	spread, large := SpreadMap(16, 2), floats(1<<22)
	grid := GridOf(large, false)
	first := NewBalancer(spread).Place(grid, large.DType)
	restored := NewBalancer(spread)
	restored.Charge(grid, large.DType, first)
	used := map[int]bool{}
	for _, part := range append(restored.Place(grid, large.DType), first...) {
		used[part.Partition] = true
	}
	if budgeted := restored.PlaceTable(true); len(first) != 8 || len(used) != 16 || len(budgeted) != 2 {
		t.Errorf("a key has %d parts, two keys use %d partitions, and a table with a budget has %d parts", len(first), len(used), len(budgeted))
	}
}
