package shm

import (
	"testing"

	"github.com/gradwire/gradwire/core/wire"
)

// FuzzReceive lets a peer put anything in its ring and its counter.
func FuzzReceive(f *testing.F) {
	encoded := make([]byte, 3*wire.HeaderBytes)
	(&wire.Frame{Meta: []byte("meta"), Payload: []byte("payload")}).PutHeader(encoded)
	f.Add(encoded, uint64(0), uint64(len(encoded)))
	f.Add(encoded, uint64(MinRingBytes-alignment), uint64(len(encoded)))
	f.Add(encoded, uint64(0), uint64(1<<63))
	segment, err := Reserve(MinRingBytes)
	if err != nil {
		f.Fatal(err)
	}
	f.Cleanup(segment.Close)
	f.Fuzz(func(t *testing.T, contents []byte, start, unread uint64) {
		start &^= alignment - 1
		l := &Link{
			ringBytes: MinRingBytes, own: segment.side(0), peer: segment.side(1), incoming: segment.ring(1),
			consumed: start, peerWritten: start,
		}
		clear(l.incoming[:MinRingBytes])
		copy(l.incoming[start%MinRingBytes:], contents)
		l.peer.written.Store(start + unread)
		var frame wire.Frame
		for {
			if arrived, _ := l.Receive(&frame); !arrived {
				return
			}
			if l.Consume(); l.consumed-start > min(unread, MinRingBytes) || len(frame.Payload) > wire.MaxPayloadBytes {
				t.Fatalf("%d bytes were read of the %d that were written", l.consumed-start, unread)
			}
		}
	})
}
