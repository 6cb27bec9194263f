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
func (l *lane) missingBytes() int {
	have := l.end - l.start
	if have < wire.HeaderBytes {
		return wire.HeaderBytes - have
	}
	extent, _ := wire.ReadExtent(l.incoming[l.start:], alignment)
	return extent.End - have
}

func (l *lane) receive(frame *wire.Frame) (bool, error) {
	for {
		if missing := l.missingBytes(); missing > 0 {
			if !l.readable {
				return false, l.failure
			}
			l.read(missing)
			continue
		}
		extent, err := wire.ReadExtent(l.incoming[l.start:], alignment)
		if err != nil {
			return false, err
		}
		frame.Parse(l.incoming[l.start:], extent)
		if err := l.checkAcknowledgement(frame.Acknowledged); err != nil {
			return false, err
		}
		l.acknowledge(frame.Acknowledged)
		if frame.Service == wire.ServiceLink && frame.Kind == kindGoodbye {
			l.keeper.close()
			l.drop()
			return false, transport.ErrClosed
		}
		if frame.Service == wire.ServiceLink || l.repeats(frame) {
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
func (l *lane) read(missing int) {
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
	case errno != 0 || count == 0:
		l.drop()
		l.readable = false
	default:
		l.end += int(count)
		l.readable = int(count) == len(space) || l.dropped // nothing will tell of the rest
	}
}

// holdsAcknowledgement reports whether the next frame is one that receive takes for itself.
func (l *lane) holdsAcknowledgement() bool {
	if l.missingBytes() > 0 {
		return false
	}
	var next wire.Frame
	next.Parse(l.incoming[l.start:], wire.Extent{})
	return next.Service == wire.ServiceLink || l.repeats(&next)
}

func (l *lane) consume() {
	l.start += l.lent.End
	l.consumed++
	l.owedBytes += l.lent.End
	if l.lent.End-l.lent.PayloadStart >= borrowBytes {
		l.owedBytes += acknowledgeBytes // its owner is waiting to have it back
	}
}
