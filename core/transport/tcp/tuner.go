package tcp

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/gradwire/gradwire/core/transport"
)

const (
	maxStripes = 8
	// A sample of a node's rate covers at least this much sending.
	sampleBytes = 8 << 20
	sampleTime  = 100 * time.Millisecond
	// Twice the connections are kept if they raise the rate by this factor.
	leastGain = 1.25
	// firstRest is the number of samples between the first trial that fails and the next.
	firstRest = 64
)

// Tuner finds over how many connections a node's links should deal their large frames. One connection may be capped
// by the network, by loss, or by the one core that takes its interrupts, and none of those can be asked about. So it tries.
//
// It judges by all of the node's links together. A link that judged by itself would gain on a full card too, at its
// neighbors' cost. The zero value is ready, and it is safe for concurrent use.
type Tuner struct {
	doublings atomic.Int32

	mutex     sync.Mutex
	busyLinks int
	since     time.Time // the last report
	busy      time.Duration
	delivered int
	trials    trials
}

// Width implements Striper.
func (t *Tuner) Width() int { return 1 << t.doublings.Load() }

// Report implements Striper.
func (t *Tuner) Report(bytes, busyChange int, now func() time.Time) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	at := now()
	if t.busyLinks > 0 {
		t.busy += at.Sub(t.since)
		t.delivered += bytes
	}
	t.since = at
	t.busyLinks += busyChange
	if t.delivered >= sampleBytes && t.busy >= sampleTime {
		t.trials.take(float64(t.delivered)/t.busy.Seconds(), transport.HasSpareDescriptors)
		t.doublings.Store(int32(t.trials.doublings))
		t.busy, t.delivered = 0, 0
	}
}

// trials doubles the connections for as long as that pays, and tries again ever more rarely once it has not.
type trials struct {
	doublings int
	trying    bool    // the last doubling is on trial
	toBeat    float64 // the best rate without it
	samples   int     // since doublings changed
	rest      int     // further samples before the next trial
}

func (t *trials) take(rate float64, affordable func() bool) {
	t.samples++
	if t.trying {
		if t.samples == 1 { // connections were still opening, and their windows growing
			return
		}
		t.trying = false
		if rate < leastGain*t.toBeat {
			*t = trials{doublings: t.doublings - 1, rest: max(firstRest, 4*t.rest)}
			return
		}
		t.rest = 0
	}
	t.toBeat = max(t.toBeat, rate)
	if t.samples > 2+t.rest && 1<<t.doublings < maxStripes && affordable() {
		t.doublings++
		t.trying = true
		t.samples = 0
	}
}
