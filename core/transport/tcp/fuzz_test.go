package tcp

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/wire"
)

// FuzzReceive gives a lane that has sent two frames whatever a peer might write, on a first connection or a later one.
func FuzzReceive(f *testing.F) {
	var sender lane
	sender.send(&wire.Frame{Header: wire.Header{Service: wire.ServiceEngine}, Meta: []byte("meta"), Payload: []byte("payload")}, nil)
	sender.enqueue(&wire.Frame{}, nil)
	stream := sender.outgoing.At(0).copied.B
	f.Add(stream, false)
	f.Add(append(append([]byte{1, 0, 0, 0}, stream...), stream...), true)
	incoming := make([]byte, wire.MaxFrameBytes+readAheadBytes)
	f.Fuzz(func(t *testing.T, stream []byte, resumed bool) {
		pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK, 0)
		if err != nil {
			t.Fatal(err)
		}
		near, far := connection{socket: pair[0]}, connection{socket: pair[1]}
		defer near.close()
		defer far.close()
		written, _ := unix.Write(far.socket, stream)
		l := &lane{connection: near, incoming: incoming, keeper: newKeeper(Options{}, 0, near, func() {})}
		defer l.keeper.close()
		for range 2 {
			l.send(&wire.Frame{Header: wire.Header{Service: wire.ServiceEngine}}, nil)
		}
		if resumed {
			l.resume(connection{near.socket, 1})
		}
		l.notify()
		var frame wire.Frame
		for count, bytes := uint32(1), 0; l.flush() == nil; count++ {
			if arrived, _ := l.receive(&frame); !arrived {
				break
			}
			bytes += wire.HeaderBytes + len(frame.Meta) + len(frame.Payload)
			if frame.Sequence != count || frame.Service == wire.ServiceLink || bytes > written {
				t.Fatalf("frame %d is %+v, and ends at byte %d of %d", count, frame.Header, bytes, written)
			}
			l.consume()
		}
		if l.acknowledged > l.sent || l.inFlight < 0 {
			t.Fatalf("%d of %d frames are acknowledged, with %d bytes in flight", l.acknowledged, l.sent, l.inFlight)
		}
	})
}
