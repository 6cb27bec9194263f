package tcp

import (
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/seal"
	"github.com/gradwire/gradwire/core/wire"
)

// readAheadBytes lets one read fetch many small frames, and leaves room for a record behind any part of a frame.
const readAheadBytes = seal.MaxRecordBytes

// missingBytes is how much of the next frame, or of its header, has yet to be read.
// It is not positive if the frame is whole, or if its header is bad.
func (f *subflow) missingBytes() int {
	have := f.end - f.start
	if have < wire.HeaderBytes {
		return wire.HeaderBytes - have
	}
	extent, _ := wire.ReadExtent(f.incoming[f.start:], alignment)
	return extent.End - have
}

func (f *subflow) receive(frame *wire.Frame) (bool, error) {
	for {
		if missing := f.missingBytes(); missing > 0 {
			if !f.hasInput() {
				return false, f.failure
			}
			if err := f.read(missing); err != nil {
				return false, err
			}
			continue
		}
		extent, err := wire.ReadExtent(f.incoming[f.start:], alignment)
		if err != nil {
			return false, err
		}
		frame.Parse(f.incoming[f.start:], extent)
		if err := f.checkAcknowledgement(frame.Acknowledged); err != nil {
			return false, err
		}
		f.acknowledge(frame.Acknowledged)
		if frame.Service == wire.ServiceLink && frame.Kind == kindGoodbye {
			f.redialer.close()
			f.drop()
			return false, transport.ErrClosed
		}
		if !numbered(frame) || f.repeats(frame) {
			f.start += extent.End
			continue
		}
		if frame.Sequence != f.consumed+1 {
			return false, wire.Malformed("frame %d follows frame %d", frame.Sequence, f.consumed)
		}
		f.lent = extent
		return true, nil
	}
}

// read fetches at least some of the missing bytes. The frame always starts at the front of the
// buffer, so the same memory, still in cache, serves every chunk.
func (f *subflow) read(missing int) error {
	if f.start > 0 {
		f.start, f.end = 0, copy(f.incoming, f.incoming[f.start:f.end])
	}
	// After a large frame, take only the next header, so that little has to move to the front.
	wanted := readAheadBytes
	if f.end+missing >= readAheadBytes && f.records.reader == nil {
		wanted = missing + wire.HeaderBytes
	}
	count, err := f.take(f.incoming[f.end : f.end+wanted])
	f.end += count
	return err
}

// holdsAcknowledgement reports whether the next frame is, or may be, one that receive takes for itself.
func (f *subflow) holdsAcknowledgement() bool {
	if f.missingBytes() > 0 {
		return f.greetingBytes == 0 && f.records.unopened()
	}
	var next wire.Frame
	next.Parse(f.incoming[f.start:], wire.Extent{})
	return !numbered(&next) || f.repeats(&next)
}

func numbered(frame *wire.Frame) bool {
	return frame.Service != wire.ServiceLink || frame.Kind > kindGoodbye
}

func (f *subflow) consume() {
	f.start += f.lent.End
	f.consumed++
	f.owedBytes += f.lent.End
	if f.lent.End-f.lent.PayloadStart >= borrowBytes {
		f.owedBytes += acknowledgeBytes // its owner is waiting to have it back
	}
}
