package tcp

import (
	"encoding/binary"

	"github.com/gradwire/gradwire/core/wire"
)

// On a subflow's later connections, each end first sends a greeting: the number of the last frame that it consumed.
// The other end then writes again every segment that holds a later frame. A segment may also hold earlier
// frames, which the receiver knows by their numbers and skips.

// drop stops writing, and has the redialer find another connection.
func (f *subflow) drop() {
	if !f.dropped {
		f.dropped = true
		f.readable = f.greetingBytes == 0
		f.redialer.reportDrop(f.number)
	}
}

// resume moves to a new connection. The caller has closed the old one.
func (f *subflow) resume(fresh connection) {
	// A whole frame at the front may be on loan. Whatever else was read will come again.
	kept := 0
	if f.missingBytes() <= 0 {
		extent, _ := wire.ReadExtent(f.incoming[f.start:], alignment)
		kept = max(extent.End, wire.HeaderBytes)
	}
	f.use(fresh)
	f.end = f.start + kept
	f.greetingBytes = len(f.greeting)
	f.dropped, f.readable, f.blocked = false, false, false
	if !f.say(binary.LittleEndian.AppendUint32(nil, f.consumed)) {
		f.drop()
	}
}

func (f *subflow) readGreeting() {
	count, err := f.take(f.greeting[len(f.greeting)-f.greetingBytes:])
	if err != nil {
		f.failure = err
		return
	}
	f.greetingBytes -= count
	if f.greetingBytes == 0 {
		f.greeted = true
		f.rewind(binary.LittleEndian.Uint32(f.greeting[:]))
	}
}

func (f *subflow) rewind(peerConsumed uint32) {
	if err := f.checkAcknowledgement(peerConsumed); err != nil {
		f.failure = err
		return
	}
	f.unwritten = f.outgoing.Len()
	f.acknowledge(peerConsumed)
	f.unwritten, f.partialBytes = 0, 0
	f.owedBytes = acknowledgeBytes // a bare acknowledgement may just have been retired unwritten
}

// repeats reports whether a frame is one that was consumed from an earlier connection.
func (f *subflow) repeats(frame *wire.Frame) bool {
	return f.number > 0 && int32(f.consumed-frame.Sequence) >= 0
}

// sayGoodbye spares the peer a redial. If there is no room for it, that redial is refused, with the same outcome.
func (f *subflow) sayGoodbye() {
	if !f.paused() && f.partialBytes == 0 && !f.records.unsent() {
		var encoded [wire.HeaderBytes]byte
		goodbye := wire.Frame{Header: wire.Header{Kind: kindGoodbye, Acknowledged: f.consumed}}
		goodbye.PutHeader(encoded[:])
		f.say(encoded[:])
	}
}
