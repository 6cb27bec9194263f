package scratch

import (
	"math"
	"math/rand/v2"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/status"
)

// modelled is an Index beside the map that it should equal.
type modelled struct {
	*Index
	t     *testing.T
	slots map[int64]int32
}

func newModelled(t *testing.T) modelled {
	m := modelled{NewIndex(t.TempDir()), t, map[int64]int32{}}
	t.Cleanup(m.Close)
	return m
}

func (m modelled) update(ids []int64, slots []int32) error {
	err := m.Update(ids, slots)
	for i := 0; err == nil && i < len(ids); i++ {
		m.slots[ids[i]] = slots[i] + 1
	}
	return err
}

func (m modelled) check(ids []int64) {
	got := make([]int32, len(ids))
	if err := m.Lookup(ids, got); err != nil {
		m.t.Error(err)
	}
	for i, id := range ids {
		if got[i] != m.slots[id]-1 {
			m.t.Errorf("id %d has slot %d, not %d", id, got[i], m.slots[id]-1)
			return
		}
	}
}

func evenIDs(first, count int) (ids []int64, slots []int32) {
	for i := first; i < first+count; i++ {
		ids = append(ids, 2*int64(i))
		slots = append(slots, int32(i))
	}
	return ids, slots
}

func TestAnIndexIsAMap(t *testing.T) {
	m, random := newModelled(t), rand.New(rand.NewPCG(1, 1))
	all := []int64{math.MinInt64, math.MaxInt64}
	for id := range int64(20_000) {
		all = append(all, id-10_000)
	}
	m.check(all)
	for round := range 30 {
		ids, slots := make([]int64, 1+random.IntN(1<<(round%18))), []int32(nil)
		for i := range ids {
			ids[i] = all[random.IntN(len(all))]
			slots = append(slots, random.Int32())
			if round/4%2 == 0 && round > 8 {
				slots[i] = Absent
			}
		}
		if err := m.update(ids, slots); err != nil {
			t.Fatal(err)
		}
		m.check(all)
		m.check(ids[:min(len(ids), 1000)])
	}
	if names, _ := os.ReadDir(m.folder); len(names) > 0 {
		t.Errorf("the folder has %v", names)
	}
}

func TestLookupsGoOnWhileAnIndexGrows(t *testing.T) {
	m := newModelled(t)
	old, slots := evenIDs(0, 3000)
	if err := m.update(old, slots); err != nil {
		t.Fatal(err)
	}
	var readers sync.WaitGroup
	readers.Go(func() {
		for range 100 {
			m.check(old)
		}
	})
	ids, slots := evenIDs(0, 200_000)
	for i := range ids {
		ids[i]++
	}
	if err := m.Update(ids, slots); err != nil {
		t.Error(err)
	}
	readers.Wait()
}

func TestAnUpdateThatFindsNoRoomCanBeRepeated(t *testing.T) {
	signal.Ignore(unix.SIGXFSZ)
	var usual unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_FSIZE, &usual)
	m := newModelled(t)
	for i, room := range []uint64{100, 700 << 10} {
		ids, slots := evenIDs(i*40_000, 40_000)
		_ = unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: room, Max: usual.Max})
		err := m.update(ids, slots)
		_ = unix.Setrlimit(unix.RLIMIT_FSIZE, &usual)
		if status.CodeOf(err) != status.Resource || !strings.Contains(err.Error(), "GRADWIRE_STORAGE") {
			t.Errorf("with room for %d bytes, got %v", room, err)
		}
		earlier, _ := evenIDs(0, i*40_000)
		m.check(earlier)
		if err := m.update(ids, slots); err != nil {
			t.Fatal(err)
		}
		m.check(slices.Concat(earlier, ids))
	}
}

func TestClosingFreesAnIndexThatAChildHolds(t *testing.T) {
	m := newModelled(t)
	if err := m.update(evenIDs(0, 10_000)); err != nil {
		t.Fatal(err)
	}
	links, _ := filepath.Glob("/proc/self/fd/*")
	at := slices.IndexFunc(links, func(link string) bool {
		target, _ := os.Readlink(link)
		return strings.Contains(target, t.Name())
	})
	inherited, err := os.Open(links[at])
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = inherited.Close() }()
	m.Close()
	if info, err := inherited.Stat(); err != nil || info.Size() > 0 {
		t.Errorf("got %+v and %v", info, err)
	}
}

func mappedBytes(t *testing.T) int {
	text, err := os.ReadFile("/proc/self/status")
	if err != nil {
		t.Fatal(err)
	}
	total := 0
	for _, found := range regexp.MustCompile(`Rss(?:File|Shmem):\s*(\d+)`).FindAllSubmatch(text, -1) {
		kibibytes, _ := strconv.Atoi(string(found[1]))
		total += kibibytes << 10
	}
	return total
}

func TestIndexesKeepFewPagesMapped(t *testing.T) {
	defer func(usual int64) { resident.most = usual }(resident.most)
	resident.most = 1 << 20
	ids, slots := evenIDs(0, 600_000)
	x := newModelled(t)
	if err := x.Update(ids, slots); err != nil {
		t.Fatal(err)
	}
	before := mappedBytes(t)
	if err := x.Lookup(ids, slots); err != nil {
		t.Fatal(err)
	}
	if grown := mappedBytes(t) - before; grown > len(ids)*pairBytes/2 {
		t.Errorf("reading an index mapped %d bytes", grown)
	}
}
