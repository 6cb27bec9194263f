package tcp

import (
	"testing"
	"time"
)

// settle runs a saturated link of the given rate and round trip on a made-up clock, and returns its window and throughput.
func settle(w *windowSizer, bytesPerSecond float64, roundTrip time.Duration) (window int, throughput float64) {
	now := time.Unix(1, 0)
	clock := func() time.Time { return now }
	for range 100 {
		window = w.windowBytes
		w.sent(window, clock)
		took := max(roundTrip, time.Duration(float64(window)/bytesPerSecond*float64(time.Second)))
		if now = now.Add(took); w.acknowledged(window, 0, clock) {
			w.resize(roundTrip)
		}
		throughput = float64(window) / took.Seconds()
		now = now.Add(time.Second) // idle time must not count
	}
	return window, throughput
}

func TestTheWindowFollowsTheLink(t *testing.T) {
	w := &windowSizer{windowBytes: minWindowBytes}
	for _, link := range []struct {
		name      string
		rate      float64
		roundTrip time.Duration
		mostBytes int
	}{
		{"400 Mbit/s", 50e6, 100 * time.Microsecond, 1 << 20},
		{"100 Gbit/s", 12.5e9, 200 * time.Microsecond, 16 << 20},
		{"a continent away", 1.25e9, 60 * time.Millisecond, 200 << 20},
		{"100 Mbit/s", 12.5e6, 100 * time.Microsecond, 256 << 10},
	} {
		if window, throughput := settle(w, link.rate, link.roundTrip); throughput < 0.99*link.rate || window > link.mostBytes {
			t.Errorf("%s: a window of %d bytes carries %.3g bytes a second", link.name, window, throughput)
		}
	}
}
