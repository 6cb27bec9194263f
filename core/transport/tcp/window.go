package tcp

import (
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The window is twice what the path holds, plus what the link delivers in queueTime. More would only fill queues,
// where urgent frames cannot overtake and one peer's flow crowds out another's.
const (
	queueTime      = 20 * time.Millisecond
	maxQueueBytes  = 4 << 20
	minWindowBytes = 256 << 10
	maxWindowBytes = 256 << 20
)

// gauge measures a link's rate, over the time in which it has enough in flight to be owed an acknowledgement.
type gauge struct {
	windowBytes int
	rate        float64 // bytes a second

	busySince time.Time // zero while the link is idle
	busy      time.Duration
	delivered int
}

// sent takes the bytes in flight after a frame was added.
func (g *gauge) sent(inFlight int, now func() time.Time) {
	if g.busySince.IsZero() && inFlight >= acknowledgeBytes {
		g.busySince = now()
	}
}

// acknowledged takes the bytes that were just delivered, and those still in flight. It reports whether a sample is due.
func (g *gauge) acknowledged(bytes, inFlight int, now func() time.Time) bool {
	if g.busySince.IsZero() || bytes == 0 {
		return false
	}
	at := now()
	g.busy, g.delivered, g.busySince = g.busy+at.Sub(g.busySince), g.delivered+bytes, at
	if inFlight < acknowledgeBytes {
		g.busySince = time.Time{}
	}
	return g.delivered >= 2*g.windowBytes && g.busy > 0
}

// resize takes the sample. A window that limits the rate doubles each time, until the link is the limit.
func (g *gauge) resize(leastRoundTrip time.Duration) {
	sample := float64(g.delivered) / g.busy.Seconds()
	if g.busy, g.delivered = 0, 0; g.rate == 0 {
		g.rate = sample
	}
	g.rate += (min(sample, 4*g.rate) - g.rate) / 2
	wanted := 2*g.rate*leastRoundTrip.Seconds() + min(g.rate*queueTime.Seconds(), maxQueueBytes)
	g.windowBytes = max(minWindowBytes, min(int(wanted), 2*g.windowBytes, maxWindowBytes))
}

func (l *lane) leastRoundTrip() time.Duration {
	// unix.GetsockoptTCPInfo would allocate.
	var info unix.TCPInfo
	size := uint32(unsafe.Sizeof(info))
	_, _, errno := unix.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(l.socket), unix.IPPROTO_TCP, unix.TCP_INFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return 0
	}
	return time.Duration(min(info.Min_rtt, info.Rtt)) * time.Microsecond
}
