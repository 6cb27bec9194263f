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
	// Within a host, what is in flight should still be in cache when it is read.
	maxLocalWindowBytes = 1 << 20
)

// windowSizer measures a link's rate, over the time in which it has enough in flight to be owed an acknowledgement.
type windowSizer struct {
	withinHost  bool
	windowBytes int
	rate        float64 // bytes a second

	busySince time.Time // zero while the link is idle
	busy      time.Duration
	delivered int
}

// sent takes the bytes in flight after a frame was added.
func (w *windowSizer) sent(inFlight int, now func() time.Time) {
	if w.busySince.IsZero() && inFlight >= acknowledgeBytes {
		w.busySince = now()
	}
}

// acknowledged takes the bytes that were just delivered, and those still in flight. It reports whether a sample is due.
func (w *windowSizer) acknowledged(bytes, inFlight int, now func() time.Time) bool {
	if w.busySince.IsZero() || bytes == 0 {
		return false
	}
	at := now()
	w.busy += at.Sub(w.busySince)
	w.delivered += bytes
	w.busySince = at
	if inFlight < acknowledgeBytes {
		w.busySince = time.Time{}
	}
	return w.delivered >= 2*w.windowBytes && w.busy > 0
}

// resize takes the sample. A window that limits the rate doubles each time, until the link is the limit.
func (w *windowSizer) resize(leastRoundTrip time.Duration) {
	sample := float64(w.delivered) / w.busy.Seconds()
	w.busy, w.delivered = 0, 0
	if w.rate == 0 {
		w.rate = sample
	}
	w.rate += (min(sample, 4*w.rate) - w.rate) / 2
	wanted := 2*w.rate*leastRoundTrip.Seconds() + min(w.rate*queueTime.Seconds(), maxQueueBytes)
	w.windowBytes = max(minWindowBytes, min(int(wanted), 2*w.windowBytes, maxWindowBytes))
	if w.withinHost {
		w.windowBytes = min(w.windowBytes, maxLocalWindowBytes)
	}
}

func (f *subflow) leastRoundTrip() time.Duration {
	// unix.GetsockoptTCPInfo would allocate.
	var info unix.TCPInfo
	size := uint32(unsafe.Sizeof(info))
	_, _, errno := unix.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(f.socket), unix.IPPROTO_TCP, unix.TCP_INFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return 0
	}
	return time.Duration(min(info.Min_rtt, info.Rtt)) * time.Microsecond
}
