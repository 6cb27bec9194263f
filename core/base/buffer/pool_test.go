package buffer

import (
	"bytes"
	"math/rand/v2"
	"testing"
	"unsafe"

	"github.com/gradwire/gradwire/core/base/status"
)

func get(t *testing.T, pool *Pool, size int) *Buffer {
	taken, err := pool.Get(size)
	if err != nil {
		t.Fatal(err)
	}
	return taken
}

func TestEverySizeHasATightClass(t *testing.T) {
	var capacities [classCount]int
	for size := range MaxBytes + 1 {
		class, capacity := classOf(size)
		if capacities[class] == 0 {
			capacities[class] = capacity
		}
		if capacity != capacities[class] || capacity < size || capacity > max(minBytes, size+size/4) || capacity%64 != 0 {
			t.Fatalf("%d bytes get %d in class %d", size, capacity, class)
		}
	}
}

func TestLiveBuffersAreAlignedAndApart(t *testing.T) {
	var pool Pool
	defer pool.Close()
	random := rand.New(rand.NewPCG(1, 1))
	var live [200]*Buffer
	for turn := range 3000 {
		slot := random.IntN(len(live))
		if old := live[slot]; old != nil && bytes.Count(old.Data, []byte{byte(slot)}) != len(old.Data) {
			t.Fatalf("turn %d: a buffer was overwritten", turn)
		}
		live[slot].Release()
		content := bytes.Repeat([]byte{byte(slot)}, 1+random.IntN(MaxBytes>>random.IntN(12)))
		taken, err := pool.Copy(content)
		if err != nil || len(taken.Data) != len(content) || uintptr(unsafe.Pointer(&taken.Data[0]))%64 != 0 {
			t.Fatalf("turn %d: %v, or a wrong size or alignment", turn, err)
		}
		if live[slot] = taken; turn%100 == 0 {
			pool.Trim()
		}
	}
}

func TestTheLastHolderFrees(t *testing.T) {
	var pool Pool
	defer pool.Close()
	first := get(t, &pool, 100)
	if !first.Retain().Shared() {
		t.Error("two holders do not share")
	}
	if first.Release(); first.Shared() || get(t, &pool, 100) == first {
		t.Error("a held buffer was given away")
	}
	if first.Release(); get(t, &pool, 200) != first {
		t.Error("the latest buffer was not reused")
	}
	if count := testing.AllocsPerRun(10, func() { get(t, &pool, MaxBytes).Release() }); count != 0 {
		t.Errorf("reuse allocates %v times", count)
	}
}

func TestTrimKeepsWhatIsHeldOrRecent(t *testing.T) {
	var pool Pool
	get(t, &pool, 0)
	held := pool.MappedBytes()
	get(t, &pool, MaxBytes).Release()
	for i, want := range []int{held + hugePageBytes, held, held} {
		if pool.Trim(); pool.MappedBytes() != want {
			t.Errorf("trim %d leaves %d bytes, want %d", i, pool.MappedBytes(), want)
		}
	}
	if pool.Close(); pool.MappedBytes() != 0 {
		t.Errorf("Close leaves %d bytes", pool.MappedBytes())
	}
}

func TestRunningOutIsAStatus(t *testing.T) {
	if _, err := Map(1 << 60); status.CodeOf(err) != status.Resource {
		t.Errorf("got %v", err)
	}
}
