package tcp

import (
	"slices"
	"time"

	"github.com/valyala/bytebufferpool"
	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

const batchBytes = 64 << 10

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

func (f *subflow) send(frame *wire.Frame, lender transport.Lender) {
	f.sent++
	f.enqueue(frame, lender)
	f.windowSizer.sent(f.inFlight, time.Now)
}

// enqueue adds a frame to the byte stream. Small frames share a segment, and so one write.
func (f *subflow) enqueue(frame *wire.Frame, lender transport.Lender) {
	count := f.outgoing.Len()
	if count == f.unwritten || f.outgoing.At(count-1).borrowed != nil || f.outgoing.At(count-1).size() > batchBytes {
		f.outgoing.Push(segment{copied: segmentBytes.Get()})
	}
	last := f.outgoing.At(f.outgoing.Len() - 1)
	frame.Sequence, frame.Acknowledged = f.sent, f.consumed
	last.lastSequence = f.sent
	f.owedBytes = 0

	extent := wire.Measure(len(frame.Meta), len(frame.Payload), alignment)
	f.inFlight += extent.End
	start := len(last.copied.B)
	bytes := append(append(last.copied.B, padding[:]...), frame.Meta...)
	frame.PutHeader(bytes[start:])
	bytes = append(bytes, padding[:start+extent.PayloadStart-len(bytes)]...)
	paddingBytes := extent.End - extent.PayloadStart - len(frame.Payload)
	if lender != nil && len(frame.Payload) >= borrowBytes {
		last.copied.B = bytes
		*last = segment{copied: last.copied, borrowed: frame.Payload, paddingBytes: paddingBytes, lender: lender, lastSequence: f.sent}
		return
	}
	last.copied.B = append(append(bytes, frame.Payload...), padding[:paddingBytes]...)
	if lender != nil {
		lender.Release()
	}
}

func (f *subflow) flush() error {
	if f.owedBytes >= acknowledgeBytes && !f.paused() {
		f.enqueue(&wire.Frame{}, nil)
	}
	for f.wantsWrite() && !f.blocked {
		switch errno := f.write(); errno {
		case 0, unix.EINTR:
		case unix.EAGAIN:
			f.blocked = true
		case unix.EFAULT, unix.ENOMEM, unix.ENOBUFS: // another connection would do no better
			return errno
		default:
			f.drop()
		}
	}
	return nil
}

// unwrittenParts yields the rest of the byte stream.
func (f *subflow) unwrittenParts(yield func([]byte) bool) {
	skip := f.partialBytes
	for i := f.unwritten; i < f.outgoing.Len(); i++ {
		for _, part := range f.outgoing.At(i).parts() {
			if skip < len(part) && !yield(part[skip:]) {
				return
			}
			skip = max(0, skip-len(part))
		}
	}
}

func (f *subflow) advance(written int) {
	f.partialBytes += written
	for f.unwritten < f.outgoing.Len() && f.partialBytes >= f.outgoing.At(f.unwritten).size() {
		f.partialBytes -= f.outgoing.At(f.unwritten).size()
		f.unwritten++
	}
	// Bare acknowledgements are never acknowledged themselves, and go as soon as they are written.
	f.acknowledge(f.acknowledged)
}

func (f *subflow) checkAcknowledgement(sequence uint32) error {
	if int32(f.sent-sequence) < 0 {
		return wire.Malformed("frame %d was acknowledged but never sent", sequence)
	}
	return nil
}

// acknowledge retires the segments whose frames, up to sequence, the peer has all consumed.
func (f *subflow) acknowledge(sequence uint32) {
	before := f.inFlight
	if int32(sequence-f.acknowledged) > 0 { // a frame that is written again carries an old one
		f.acknowledged = sequence
	}
	for f.unwritten > 0 && int32(f.acknowledged-f.outgoing.At(0).lastSequence) >= 0 {
		f.unwritten--
		f.retire()
	}
	f.deliveredBytes += before - f.inFlight
	if f.windowSizer.acknowledged(before-f.inFlight, f.inFlight, time.Now) {
		f.windowSizer.resize(f.leastRoundTrip())
	}
}

func (f *subflow) retire() {
	oldest := f.outgoing.Pop()
	f.inFlight -= oldest.size()
	segmentBytes.Put(oldest.copied)
	if oldest.lender != nil {
		oldest.lender.Release()
	}
}

func (f *subflow) reclaim() {
	for i := range f.outgoing.Len() {
		if entry := f.outgoing.At(i); entry.lender != nil {
			lender := entry.lender
			entry.borrowed, entry.lender = slices.Clone(entry.borrowed), nil
			lender.Release()
		}
	}
}
