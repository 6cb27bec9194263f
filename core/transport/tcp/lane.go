// Package tcp links two nodes through non-blocking TCP sockets, and re-makes those that drop.
//
// Frames are numbered and acknowledged cumulatively. An acknowledgement means that the peer's engine
// has consumed the frame, which makes it the link's credit, and sent memory is kept until then.
// So a new connection can go on where the last one ended: see resume.go.
package tcp

import (
	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/fifo"
	"github.com/gradwire/gradwire/core/wire"
)

const (
	alignment = 8
	// A payload under borrowBytes is copied: that costs less than the acknowledgement that would free it.
	borrowBytes = 16 << 10
	// Copied frames are acknowledged by the next frame going back, or after this many bytes.
	acknowledgeBytes = 64 << 10
)

// Kinds of the frames of wire.ServiceLink.
const (
	kindAcknowledgement = iota
	kindGoodbye
)

// lane is one stream of frames in each direction, which outlives its connections.
type lane struct {
	connection
	keeper *keeper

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

	dropped       bool // the connection is dead, though what it had received can still be read
	greeting      [4]byte
	greetingBytes int   // that have yet to be read
	failure       error // counts once what has arrived is drained

	watched  bool // it is in the bundle's epoll set
	interest uint32
	ended    bool // the peer closed it, which counts once its turn has come
}

func (l *lane) ready() bool { return l.inFlight < l.gauge.windowBytes && !l.blocked }

func (l *lane) paused() bool { return l.dropped || l.greetingBytes > 0 }

func (l *lane) wantsWrite() bool { return l.unwritten < l.outgoing.Len() && !l.paused() }

// idle reports whether receive has nothing to say until the next notify.
func (l *lane) idle() bool { return !l.readable && l.missingBytes() > 0 && l.failure == nil }

func (l *lane) notify() {
	if l.greetingBytes > 0 && !l.dropped {
		l.readGreeting()
	}
	l.readable, l.blocked = l.greetingBytes == 0, false
}
