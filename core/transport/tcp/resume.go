package tcp

import (
	"encoding/binary"
	"errors"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/wire"
)

// On a lane's later connections, each end first sends a greeting: the number of the last frame that it consumed.
// The other end then writes again every segment that holds a later frame. A segment may also hold earlier
// frames, which the receiver knows by their numbers and skips.

// drop stops writing, and has the keeper find another connection.
func (l *lane) drop() {
	if !l.dropped {
		l.dropped, l.readable = true, l.greetingBytes == 0
		l.keeper.reportDrop(l.number)
	}
}

// resume moves to a new connection. The caller has closed the old one.
func (l *lane) resume(fresh connection) {
	// A whole frame at the front may be on loan. Whatever else was read will come again.
	kept := 0
	if l.missingBytes() <= 0 {
		extent, _ := wire.ReadExtent(l.incoming[l.start:], alignment)
		kept = max(extent.End, wire.HeaderBytes)
	}
	l.connection, l.end, l.greetingBytes = fresh, l.start+kept, len(l.greeting)
	l.dropped, l.readable, l.blocked = false, false, false
	greeting := binary.LittleEndian.AppendUint32(nil, l.consumed)
	if count, _ := unix.SendmsgN(l.socket, greeting, nil, nil, unix.MSG_NOSIGNAL); count != len(greeting) {
		l.drop()
	}
}

func (l *lane) readGreeting() {
	count, err := unix.Read(l.socket, l.greeting[len(l.greeting)-l.greetingBytes:])
	switch {
	case errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR):
	case count <= 0:
		l.drop()
	default:
		if l.greetingBytes -= count; l.greetingBytes == 0 {
			l.rewind(binary.LittleEndian.Uint32(l.greeting[:]))
		}
	}
}

func (l *lane) rewind(peerConsumed uint32) {
	if err := l.checkAcknowledgement(peerConsumed); err != nil {
		l.failure = err
		return
	}
	l.unwritten = l.outgoing.Len()
	l.acknowledge(peerConsumed)
	l.unwritten, l.partialBytes = 0, 0
	l.owedBytes = acknowledgeBytes // a bare acknowledgement may just have been retired unwritten
}

// repeats reports whether a frame is one that was consumed from an earlier connection.
func (l *lane) repeats(frame *wire.Frame) bool {
	return l.number > 0 && int32(l.consumed-frame.Sequence) >= 0
}

// sayGoodbye spares the peer a redial. If there is no room for it, that redial is refused, with the same outcome.
func (l *lane) sayGoodbye() {
	if !l.paused() && l.partialBytes == 0 {
		var encoded [wire.HeaderBytes]byte
		goodbye := wire.Frame{Header: wire.Header{Kind: kindGoodbye, Acknowledged: l.consumed}}
		goodbye.PutHeader(encoded[:])
		_ = unix.Send(l.socket, encoded[:], unix.MSG_NOSIGNAL)
	}
}
