package tcp

import (
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

// readAheadBytes lets one read fetch many small frames.
const readAheadBytes = 64 << 10

// missingBytes is how much of the next frame, or of its header, has yet to be read.
// It is not positive if the frame is whole, or if its header is bad.
func (l *Link) missingBytes() int {
	have := l.end - l.start
	if have < wire.HeaderBytes {
		return wire.HeaderBytes - have
	}
	extent, _ := wire.ReadExtent(l.incoming[l.start:], alignment)
	return extent.End - have
}

// Receive implements transport.Link.
func (l *Link) Receive(frame *wire.Frame) (bool, error) {
	for {
		if missing := l.missingBytes(); missing > 0 {
			if !l.readable {
				return false, nil
			}
			if err := l.read(missing); err != nil {
				return false, err
			}
			continue
		}
		extent, err := wire.ReadExtent(l.incoming[l.start:], alignment)
		if err != nil {
			return false, err
		}
		frame.Parse(l.incoming[l.start:], extent)
		if int32(l.sent-frame.Acknowledged) < 0 {
			return false, wire.Malformed("frame %d was acknowledged but never sent", frame.Acknowledged)
		}
		l.acknowledge(frame.Acknowledged)
		if frame.Service == wire.ServiceLink {
			l.start += extent.End
			continue
		}
		if frame.Sequence != l.consumed+1 {
			return false, wire.Malformed("frame %d follows frame %d", frame.Sequence, l.consumed)
		}
		l.lent = extent
		return true, nil
	}
}

// read fetches at least some of the missing bytes. The frame always starts at the front of the
// buffer, so the same memory, still in cache, serves every chunk.
func (l *Link) read(missing int) error {
	if l.start > 0 {
		l.start, l.end = 0, copy(l.incoming, l.incoming[l.start:l.end])
	}
	// After a large frame, take only the next header, so that little has to move to the front.
	wanted := readAheadBytes
	if l.end+missing >= readAheadBytes {
		wanted = missing + wire.HeaderBytes
	}
	space := l.incoming[l.end : l.end+wanted]
	count, _, errno := unix.RawSyscall(unix.SYS_READ, uintptr(l.socket), uintptr(unsafe.Pointer(&space[0])), uintptr(len(space)))
	switch {
	case errno == unix.EAGAIN:
		l.readable = false
	case errno == unix.EINTR:
	case errno != 0:
		return errno
	case count == 0:
		return transport.ErrClosed
	default:
		l.end += int(count)
		l.readable = int(count) == len(space)
	}
	return nil
}

// Consume implements transport.Link.
func (l *Link) Consume() {
	l.start += l.lent.End
	l.consumed++
	l.owedBytes += l.lent.End
	if l.lent.End-l.lent.PayloadStart >= borrowBytes {
		l.owedBytes += acknowledgeBytes // its owner is waiting to have it back
	}
}
