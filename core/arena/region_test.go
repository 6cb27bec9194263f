package arena

import (
	"bytes"
	"math"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/gradwire/gradwire/core/base/status"
)

const mebibyte = 1 << 20

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func newRegion(t *testing.T, options Options) *Region {
	region := must(New(options))
	t.Cleanup(region.Close)
	return region
}

// resident is the kernel's count of a region's pages.
func resident(r *Region) int {
	var file unix.Stat_t
	_ = unix.Fstat(r.descriptor, &file)
	return int(file.Blocks) * 512
}

func isAll(data []byte, value byte) bool { return bytes.Count(data, []byte{value}) == len(data) }

func fill(data []byte, value byte) { copy(data, bytes.Repeat([]byte{value}, len(data))) }

func TestPagesAreReservedAtOnceAndGivenBack(t *testing.T) {
	region := newRegion(t, Options{})
	for range 2 {
		block := must(region.Alloc(5 * mebibyte))
		if held := resident(region); !block.Shared() || held != 5*mebibyte || region.Bytes() != held || !isAll(block.Data, 0) {
			t.Errorf("a new block has %d bytes of pages and counts %d, or is not shared and zeroed", held, region.Bytes())
		}
		fill(block.Data, 1)
		block.Free()
		if resident(region) != 0 || region.Bytes() != 0 {
			t.Errorf("%d bytes of pages are left, and %d are counted", resident(region), region.Bytes())
		}
	}
}

func TestPastItsBoundARegionGivesOrdinaryMemoryAndKeepsRoomForStaging(t *testing.T) {
	region := newRegion(t, Options{MaxBytes: 8 * mebibyte})
	within, beyond := must(region.Alloc(7*mebibyte)), must(region.Alloc(mebibyte))
	defer within.Free()
	defer beyond.Free()
	fill(beyond.Data, 1)
	if _, located := region.Locate(beyond.Data); !within.Shared() || beyond.Shared() || located {
		t.Error("only the first block should be shared")
	}
	defer must(region.Reserve(mebibyte)).Free()
	if _, err := region.Reserve(1); err == nil || resident(region) != 8*mebibyte {
		t.Errorf("%v, with %d bytes held", err, resident(region))
	}
	for _, from := range []*Region{region, nil} {
		if _, err := from.Alloc(math.MaxInt); status.CodeOf(err) != status.Resource {
			t.Errorf("an impossible size gave %v", err)
		}
	}
}

// Blocks never merge into one mapping as ordinary memory does, and Go's runtime crashes once the process can have no more.
func TestAServersValuesLeaveTheProcessMappingsToSpare(t *testing.T) {
	const usualLimit = 65530
	region, count := newRegion(t, Options{}), 0
	for ; count < usualLimit/2; count++ {
		block, err := region.Spare(1)
		if err != nil {
			break
		}
		defer block.Free()
	}
	if count == usualLimit/2 {
		t.Errorf("the region gave %d blocks", count)
	}
	defer must(region.Reserve(1)).Free()
	callers := must(region.Alloc(1))
	defer callers.Free()
	if !callers.Shared() {
		t.Error("the values left no block for a caller")
	}
}

func TestLocateFindsOnlyWhatLiesInOneBlock(t *testing.T) {
	region, other := newRegion(t, Options{}), newRegion(t, Options{})
	var blocks []*Block
	for range 5 {
		blocks = append(blocks, must(region.Alloc(2*pageBytes)))
	}
	freed := blocks[2].Data
	blocks[2].Free()
	for _, block := range slices.Delete(blocks, 2, 3) {
		defer block.Free()
		for _, offset := range []int{0, 1, len(block.Data) - 1} {
			if ref, found := region.Locate(block.Data[offset:]); !found || ref != block.Ref+Ref(offset) {
				t.Errorf("offset %d of the block at %d was located at %d, %v", offset, block.Ref, ref, found)
			}
		}
		if _, found := other.Locate(block.Data); found {
			t.Error("another job's block was located")
		}
	}
	for _, data := range [][]byte{nil, make([]byte, 1<<16), freed} {
		if _, found := region.Locate(data); found {
			t.Errorf("%d bytes that are in no block were located", len(data))
		}
	}
	half := Block{mapping: blocks[0].Data[:pageBytes]}
	if _, found := half.Locate(blocks[0].Data[1 : pageBytes+1]); found {
		t.Error("data that runs past its block was located")
	}
}

func TestABlockOutlivesItsRegion(t *testing.T) {
	region := must(New(Options{}))
	block := must(region.Alloc(mebibyte))
	fill(block.Data, 3)
	region.Close()
	later := must(region.Alloc(1))
	defer later.Free()
	if !isAll(block.Data, 3) || later.Shared() {
		t.Error("the block changed, or a later one was shared")
	}
	block.Free()
	if _, err := unix.FcntlInt(uintptr(region.descriptor), unix.F_GET_SEALS, 0); err == nil {
		t.Error("the file is still open")
	}
}

func TestSpaceNeverOverlapsAndIsWholeAgainOnceFreed(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const size = 256
		free, used := space{{0, size}}, [size]bool{}
		var taken []extent
		for range rapid.IntRange(1, 60).Draw(t, "steps") {
			if len(taken) > 0 && rapid.Bool().Draw(t, "frees") {
				i := rapid.IntRange(0, len(taken)-1).Draw(t, "which")
				free.give(taken[i])
				clear(used[taken[i].start:taken[i].end()])
				taken = slices.Delete(taken, i, i+1)
				continue
			}
			alignment := 1 << rapid.IntRange(0, 4).Draw(t, "alignment")
			if place, found := free.take(rapid.IntRange(1, 40).Draw(t, "bytes"), alignment); found {
				if place.start%alignment != 0 || slices.Contains(used[place.start:place.end()], true) {
					t.Fatalf("%v is in use, or not aligned to %d", place, alignment)
				}
				copy(used[place.start:], slices.Repeat([]bool{true}, place.bytes))
				taken = append(taken, place)
			}
		}
		for _, place := range taken {
			free.give(place)
		}
		if !slices.Equal(free, space{{0, size}}) {
			t.Fatalf("the free space is %v", free)
		}
	})
}

func TestALateWriteReachesNeitherAWithdrawnBlockNorALaterOne(t *testing.T) {
	const bytes = 2*hugePageBytes + 5
	region := newRegion(t, Options{})
	callers, staging := must(region.Alloc(bytes)), must(region.Reserve(bytes))
	defer callers.Free()
	neighbors := must(mapFile(region.descriptor, extent{0, 8 * bytes}, unix.PROT_READ|unix.PROT_WRITE))
	defer unmap(neighbors)
	lent := [][]byte{neighbors[callers.Ref:][:bytes], neighbors[staging.Ref:][:bytes]}
	fill := func(value byte) {
		for _, data := range lent {
			copy(data, slices.Repeat([]byte{value}, bytes))
		}
	}
	fill(1)
	if region.IsBlock(callers.Data[1:]) || region.IsBlock(callers.Data[:9]) || !region.IsBlock(callers.Data) {
		t.Error("part of a block passes for the whole, or the whole does not")
	}
	region.Withdraw(callers.Data)
	staging.Retire()
	if _, shared := region.Locate(callers.Data); shared || region.Bytes() != 0 {
		t.Errorf("the region still names the block, or holds %d bytes", region.Bytes())
	}
	later := must(region.Alloc(bytes))
	defer later.Free()
	fill(2)
	if !isAll(callers.Data, 1) || !isAll(later.Data, 0) {
		t.Error("the contents changed")
	}
}
