// Package tcp links two nodes through a non-blocking TCP socket.
//
// Frames are numbered and acknowledged cumulatively. An acknowledgement means that the peer's engine
// has consumed the frame, which makes it the link's credit, and sent memory is kept until then.
package tcp

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/buffer"
	"github.com/gradwire/gradwire/core/fifo"
	"github.com/gradwire/gradwire/core/forkguard"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

const (
	alignment = 8
	// A payload under borrowBytes is copied: that costs less than the acknowledgement that would free it.
	borrowBytes = 16 << 10
	// Copied frames are acknowledged by the next frame going back, or after this many bytes.
	acknowledgeBytes = 64 << 10
)

// Link is one end.
type Link struct {
	socket int

	outgoing     fifo.Queue[segment] // unacknowledged, oldest first
	unwritten    int                 // index in outgoing of the first segment that is not wholly written
	partialBytes int                 // written of that segment
	inFlight     int                 // bytes that are sent and not yet acknowledged
	gauge        gauge
	sent         uint32
	acknowledged uint32
	blocked      bool
	vectors      []unix.Iovec

	incoming   []byte
	start, end int // the unconsumed part of incoming
	lent       wire.Extent
	readable   bool
	consumed   uint32
	owedBytes  int // consumed and not yet acknowledged
}

var _ transport.Link = (*Link)(nil)

// New takes ownership of an authenticated connection. The link fails if the peer's host
// acknowledges nothing for peerTimeout.
func New(socket *transport.Socket, peerTimeout time.Duration) (*Link, error) {
	descriptor, err := socket.Detach()
	if err != nil {
		return nil, err
	}
	_ = unix.SetsockoptInt(descriptor, unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(min(peerTimeout.Milliseconds(), 1<<31-1)))
	incoming, err := buffer.Map(wire.MaxFrameBytes + readAheadBytes)
	if err != nil {
		forkguard.Close(descriptor)
		return nil, err
	}
	return &Link{socket: descriptor, incoming: incoming, readable: true, gauge: gauge{windowBytes: minWindowBytes}}, nil
}

// Close implements transport.Link.
func (l *Link) Close() {
	forkguard.Close(l.socket)
	buffer.Unmap(l.incoming)
	for l.outgoing.Len() > 0 {
		l.retire()
	}
}

// Arm implements transport.Link.
func (l *Link) Arm(wantsRoom bool) bool {
	return !l.readable && l.missingBytes() > 0 && (!wantsRoom || !l.Ready())
}

// Notify implements transport.Link.
func (l *Link) Notify() { l.readable, l.blocked = true, false }

// WantsWrite implements transport.Link.
func (l *Link) WantsWrite() bool { return l.unwritten < l.outgoing.Len() }

// Disarm implements transport.Link.
func (l *Link) Disarm() {}

// Descriptor implements transport.Link.
func (l *Link) Descriptor() int { return l.socket }

// Polled implements transport.Link.
func (l *Link) Polled() bool { return false }

// Name implements transport.Link.
func (l *Link) Name() string { return "tcp" }
