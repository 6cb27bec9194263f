package tcp

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/wire"
)

// FuzzReceive gives a subflow that has sent two frames whatever a peer might write, on a first connection or a later one.
func FuzzReceive(f *testing.F) {
	var sender subflow
	sender.send(&wire.Frame{Header: wire.Header{Service: wire.ServiceLoop}, Meta: []byte("meta"), Payload: []byte("payload")}, nil)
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
		f := &subflow{connection: near, incoming: incoming, redialer: newRedialer(Options{}, 0, near, func() {})}
		defer f.redialer.close()
		for range 2 {
			f.send(&wire.Frame{Header: wire.Header{Service: wire.ServiceLoop}}, nil)
		}
		if resumed {
			f.resume(connection{socket: near.socket, number: 1})
		}
		f.notify()
		var frame wire.Frame
		for count, bytes := uint32(1), 0; f.flush() == nil; count++ {
			if arrived, _ := f.receive(&frame); !arrived {
				break
			}
			bytes += wire.HeaderBytes + len(frame.Meta) + len(frame.Payload)
			if frame.Sequence != count || !numbered(&frame) || bytes > written {
				t.Fatalf("frame %d is %+v, and ends at byte %d of %d", count, frame.Header, bytes, written)
			}
			f.consume()
		}
		if f.acknowledged > f.sent || f.inFlight < 0 {
			t.Fatalf("%d of %d frames are acknowledged, with %d bytes in flight", f.acknowledged, f.sent, f.inFlight)
		}
	})
}
