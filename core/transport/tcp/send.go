package tcp

import (
	"slices"
	"time"
	"unsafe"

	"github.com/valyala/bytebufferpool"
	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

const (
	batchBytes = 64 << 10
	maxVectors = 64
)

var (
	segmentBytes bytebufferpool.Pool
	padding      [wire.HeaderBytes]byte
)

// segment is a run of frames in the byte stream: copied bytes, then at most one borrowed payload.
type segment struct {
	copied       *bytebufferpool.ByteBuffer
	borrowed     []byte
	paddingBytes int
	lender       transport.Lender
	lastSequence uint32
}

func (s *segment) parts() [3][]byte {
	return [3][]byte{s.copied.B, s.borrowed, padding[:s.paddingBytes]}
}

func (s *segment) size() int { return len(s.copied.B) + len(s.borrowed) + s.paddingBytes }

func (l *lane) send(frame *wire.Frame, lender transport.Lender) {
	l.sent++
	l.enqueue(frame, lender)
	l.gauge.sent(l.inFlight, time.Now)
}

// enqueue adds a frame to the byte stream. Small frames share a segment, and so one write.
func (l *lane) enqueue(frame *wire.Frame, lender transport.Lender) {
	count := l.outgoing.Len()
	if count == l.unwritten || l.outgoing.At(count-1).borrowed != nil || l.outgoing.At(count-1).size() > batchBytes {
		l.outgoing.Push(segment{copied: segmentBytes.Get()})
	}
	last := l.outgoing.At(l.outgoing.Len() - 1)
	frame.Sequence, frame.Acknowledged = l.sent, l.consumed
	last.lastSequence, l.owedBytes = l.sent, 0

	extent := wire.Measure(len(frame.Meta), len(frame.Payload), alignment)
	l.inFlight += extent.End
	start := len(last.copied.B)
	bytes := append(append(last.copied.B, padding[:]...), frame.Meta...)
	frame.PutHeader(bytes[start:])
	bytes = append(bytes, padding[:start+extent.PayloadStart-len(bytes)]...)
	paddingBytes := extent.End - extent.PayloadStart - len(frame.Payload)
	if lender != nil && len(frame.Payload) >= borrowBytes {
		last.copied.B, last.borrowed, last.paddingBytes, last.lender = bytes, frame.Payload, paddingBytes, lender
		return
	}
	last.copied.B = append(append(bytes, frame.Payload...), padding[:paddingBytes]...)
	if lender != nil {
		lender.Release()
	}
}

func (l *lane) flush() error {
	if l.owedBytes >= acknowledgeBytes && !l.paused() {
		l.enqueue(&wire.Frame{}, nil)
	}
	for l.wantsWrite() && !l.blocked {
		written, errno := l.write()
		switch errno {
		case 0:
			l.advance(written)
		case unix.EAGAIN:
			l.blocked = true
		case unix.EINTR:
		case unix.EFAULT, unix.ENOMEM, unix.ENOBUFS: // another connection would do no better
			return errno
		default:
			l.drop()
		}
	}
	return nil
}

func (l *lane) write() (int, unix.Errno) {
	l.vectors = l.vectors[:0]
	skip := l.partialBytes
	for i := l.unwritten; i < l.outgoing.Len() && len(l.vectors) < maxVectors; i++ {
		for _, part := range l.outgoing.At(i).parts() {
			if skip < len(part) {
				vector := unix.Iovec{Base: &part[skip]}
				vector.SetLen(len(part) - skip)
				l.vectors = append(l.vectors, vector)
			}
			skip = max(0, skip-len(part))
		}
	}
	message := unix.Msghdr{Iov: &l.vectors[0]}
	message.SetIovlen(len(l.vectors))
	// The call cannot block, so it need not tell Go's scheduler, which would hand our processor to another thread.
	written, _, errno := unix.RawSyscall(unix.SYS_SENDMSG, uintptr(l.socket), uintptr(unsafe.Pointer(&message)), unix.MSG_NOSIGNAL)
	clear(l.vectors) // keep no pointer into memory that its owner may free
	return int(written), errno
}

func (l *lane) advance(written int) {
	l.partialBytes += written
	for l.wantsWrite() && l.partialBytes >= l.outgoing.At(l.unwritten).size() {
		l.partialBytes -= l.outgoing.At(l.unwritten).size()
		l.unwritten++
	}
	// Bare acknowledgements are never acknowledged themselves, and go as soon as they are written.
	l.acknowledge(l.acknowledged)
}

func (l *lane) checkAcknowledgement(sequence uint32) error {
	if int32(l.sent-sequence) < 0 {
		return wire.Malformed("frame %d was acknowledged but never sent", sequence)
	}
	return nil
}

// acknowledge retires the segments whose frames, up to sequence, the peer has all consumed.
func (l *lane) acknowledge(sequence uint32) {
	before := l.inFlight
	if int32(sequence-l.acknowledged) > 0 { // a frame that is written again carries an old one
		l.acknowledged = sequence
	}
	for l.unwritten > 0 && int32(l.acknowledged-l.outgoing.At(0).lastSequence) >= 0 {
		l.unwritten--
		l.retire()
	}
	if l.gauge.acknowledged(before-l.inFlight, l.inFlight, time.Now) {
		l.gauge.resize(l.leastRoundTrip())
	}
}

func (l *lane) retire() {
	oldest := l.outgoing.Pop()
	l.inFlight -= oldest.size()
	segmentBytes.Put(oldest.copied)
	if oldest.lender != nil {
		oldest.lender.Release()
	}
}

func (l *lane) reclaim() {
	for i := range l.outgoing.Len() {
		if entry := l.outgoing.At(i); entry.lender != nil {
			lender := entry.lender
			entry.borrowed, entry.lender = slices.Clone(entry.borrowed), nil
			lender.Release()
		}
	}
}
