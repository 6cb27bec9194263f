package shm

import (
	"net"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/arena"
	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/wire"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// viewOf has a region exchange with itself.
func viewOf(region *arena.Region) *arena.View {
	views := make(chan *arena.View)
	for _, descriptor := range must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)) {
		go func() {
			file := os.NewFile(uintptr(descriptor), "socket")
			defer file.Close()
			conn := must(net.FileConn(file))
			defer conn.Close()
			views <- must(region.Exchange(conn.(*net.UnixConn)))
		}()
	}
	(<-views).Close()
	return <-views
}

// FuzzReceive lets a peer put anything in its queue and its counter.
func FuzzReceive(f *testing.F) {
	for by := range piecemeal + 2 {
		for _, place := range []uint64{0, 1<<placeBits - 1} {
			encoded := make([]byte, 3*wire.HeaderBytes)
			(&wire.Frame{Meta: []byte("meta"), Payload: []byte("payload")}).PutHeader(encoded)
			referenceIn(encoded).Store(uint64(refer(by, place)))
			f.Add(encoded, uint64(0), uint64(len(encoded)))
			f.Add(encoded, uint64(queueBytes-alignment), uint64(len(encoded)))
			f.Add(encoded, uint64(0), uint64(1<<63))
		}
	}
	segment, region := must(Reserve()), must(arena.New(arena.Options{}))
	view, pool := viewOf(region), new(buffer.Pool)
	for _, cleanup := range []func(){segment.Close, region.Close, view.Close, pool.Close} {
		f.Cleanup(cleanup)
	}
	f.Fuzz(func(t *testing.T, contents []byte, start, unread uint64) {
		start &^= alignment - 1
		l := newLink(-1, segment, view, 0)
		l.StageIn(NewStaging(region, pool))
		defer l.in.drop()
		l.in.consumed, l.in.peerWritten = start, start
		clear(l.in.queue.at(0))
		copy(l.in.queue.at(start), contents)
		l.peer.written.Store(start + unread)
		var frame wire.Frame
		for {
			if arrived, _ := l.Receive(&frame); !arrived {
				return
			}
			l.Consume()
			if l.in.consumed-start > min(unread, queueBytes) || len(frame.Payload) > wire.MaxPayloadBytes {
				t.Fatalf("%d bytes were read of the %d that were written", l.in.consumed-start, unread)
			}
		}
	})
}
