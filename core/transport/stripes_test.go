package transport_test

import (
	"fmt"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/transport"
)

// A fickle Striper asks for another width every few frames.
type fickle struct{ asked, busy, delivered int }

func (f *fickle) Width() int {
	f.asked++
	return []int{2, 1, 4, 8, 3}[f.asked/20%5]
}

func (f *fickle) Report(bytes, busyChange int, _ func() time.Time) {
	f.delivered += bytes
	f.busy += busyChange
}

func TestFramesKeepTheirOrderWhileTheWidthChanges(t *testing.T) {
	for seed, n := range []network{{}, {sealed: true}, {cutWithin: 4 << 20}, {sealed: true, cutWithin: 4 << 20}, {onlyOne: true}} {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			n.subflows, n.seed = 1, uint64(seed)
			n.stripers = [2]*fickle{{}, {asked: 50}}
			p := n.open(t)
			a, b := &end{link: p.ends[0]}, &end{link: p.ends[1]}
			defer a.close()
			defer b.close()
			widest := map[transport.Link]int{}
			// Connections open at their own pace, so it goes on until both ends have used them.
			for round := 0; round < 3 || !n.onlyOne && min(widest[a.link], widest[b.link]) < 3; round++ {
				if round == 200 {
					t.Fatalf("the ends sent over at most %v connections", widest)
				}
				a.plan(b, randomShapes(uint64(round), 60)...)
				b.plan(a, repeat(shape{3, 20000, true}, 25)...)
				concurrently(t, a, b, func(e *end) error { return finish(e) })
				for _, link := range p.ends {
					widest[link] = max(widest[link], link.Width())
				}
			}
			a.close()
			a.requireReleased(t)
			if told := n.stripers[0]; told.busy != 0 || told.delivered == 0 || n.onlyOne && widest[b.link] > 1 {
				t.Errorf("the striper was told %+v, and the widths were %v", told, widest)
			}
		})
	}
}

// crowd leaves the process with half of its limit on open files in use.
func crowd(t *testing.T) (closeLowest func()) {
	var limit unix.Rlimit
	must(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 600, Max: limit.Max}))
	var held []int
	t.Cleanup(func() {
		for _, descriptor := range held {
			_ = unix.Close(descriptor)
		}
		must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit))
	})
	for len(held) == 0 || held[len(held)-1] < 300 {
		descriptor, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
		must(t, err)
		held = append(held, descriptor)
	}
	return func() {
		must(t, unix.Close(held[0]))
		held = held[1:]
	}
}

// Every connection that a link takes over leaves such a gap.
func TestOneFreeNumberIsNotSpareDescriptors(t *testing.T) {
	if !transport.HasSpareDescriptors() {
		t.Error("an idle process has none")
	}
	closeLowest := crowd(t)
	closeLowest()
	if transport.HasSpareDescriptors() {
		t.Error("a process at half of its limit has some")
	}
}

// A server has many links, and each of its workers asks for more connections by its own limit alone.
func TestAnEndThatIsShortOfDescriptorsTakesNoFurtherConnections(t *testing.T) {
	p := network{subflows: 2, sealed: true, stripers: [2]*fickle{{}, {}}}.open(t)
	a, b := &end{link: p.ends[0]}, &end{link: p.ends[1]}
	defer a.close()
	defer b.close()
	crowd(t)
	if !p.ends[1].Resumable(1) || p.ends[1].Resumable(2) {
		t.Error("it should take the connections that were configured, and no others")
	}
	for range 6 {
		a.plan(b, repeat(shape{3, 20000, true}, 25)...)
		b.plan(a, repeat(shape{3, 20000, true}, 25)...)
		concurrently(t, a, b, func(e *end) error { return finish(e) })
	}
	if opened := p.opened.Load(); opened != 1 {
		t.Errorf("%d connections followed the first", opened)
	}
}
