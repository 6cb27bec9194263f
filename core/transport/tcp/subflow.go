// Package tcp links two nodes through non-blocking TCP sockets, and re-makes those that drop.
//
// Frames are numbered and acknowledged cumulatively. An acknowledgement means that the peer's loop
// has consumed the frame, which makes it the link's credit, and sent memory is kept until then.
// So a new connection can go on where the last one ended: see resume.go.
package tcp

import (
	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/fifo"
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
	// These two are numbered, and have a count of subflows in Chunk. See stripes.go.
	kindOpen
	kindWidth
)

// subflow is one stream of frames in each direction, which outlives its connections.
type subflow struct {
	connection
	redialer *redialer
	records  records
	memory   []byte // of incoming and sealed
	sealed   []byte // the buffers of records

	outgoing       fifo.Queue[segment] // unacknowledged, oldest first
	unwritten      int                 // index in outgoing of the first segment that is not wholly written
	partialBytes   int                 // written of that segment
	inFlight       int                 // bytes that are sent and not yet acknowledged
	deliveredBytes int                 // acknowledged since the bundle last looked
	windowSizer    windowSizer
	sent           uint32
	acknowledged   uint32
	blocked        bool
	vectors        []unix.Iovec

	incoming   []byte
	start, end int // the unconsumed part of incoming
	lent       wire.Extent
	readable   bool
	consumed   uint32
	owedBytes  int // consumed and not yet acknowledged

	dropped       bool // the connection is dead, though what it had received can still be read
	greeted       bool // both ends have had a connection
	greeting      [4]byte
	greetingBytes int   // that have yet to be read
	failure       error // reported only once what has arrived is drained

	watched  bool // it is in the bundle's epoll set
	interest uint32
	ended    bool // the peer closed it; reported only once it is this subflow's turn to receive
}

// newSubflow takes a first connection, or none. Its buffers take no memory until they are used.
func newSubflow(first connection, redialer *redialer, options Options) (*subflow, error) {
	const incomingBytes = wire.MaxFrameBytes + readAheadBytes
	size := incomingBytes
	if options.Sealed {
		size += 2 * sealedBytes
	}
	memory, err := buffer.Map(size)
	if err != nil {
		return nil, err
	}
	connected := first.socket >= 0
	f := &subflow{
		redialer: redialer, windowSizer: windowSizer{windowBytes: minWindowBytes, withinHost: options.WithinHost},
		memory: memory, incoming: memory[:incomingBytes:incomingBytes], sealed: memory[incomingBytes:],
		dropped: !connected, readable: connected, greeted: connected,
	}
	f.use(first)
	return f, nil
}

func (f *subflow) ready() bool { return f.inFlight < f.windowSizer.windowBytes && !f.blocked }

func (f *subflow) paused() bool { return f.dropped || f.greetingBytes > 0 }

func (f *subflow) wantsWrite() bool {
	return (f.unwritten < f.outgoing.Len() || f.records.unsent()) && !f.paused()
}

func (f *subflow) hasInput() bool { return f.readable || f.greetingBytes == 0 && f.records.unopened() }

// idle reports whether receive has nothing to say until the next notify.
func (f *subflow) idle() bool { return !f.hasInput() && f.missingBytes() > 0 && f.failure == nil }

func (f *subflow) notify() {
	if f.greetingBytes > 0 && !f.dropped {
		f.readGreeting()
	}
	f.readable = f.greetingBytes == 0
	f.blocked = false
}
