package shm

import (
	"errors"
	"fmt"
	"net"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/arena"
	"github.com/gradwire/gradwire/core/base/forkguard"
	"github.com/gradwire/gradwire/core/transport"
)

// queueBytes is a power of two that holds the largest entry, and a multiple of every size of page.
const queueBytes = 64 << 10

// SegmentBytes is all the memory that a pair of loops has to itself.
var SegmentBytes = os.Getpagesize() + 2*queueBytes

// side is the shared state that one end writes. Words that change often have their own pair of cache lines.
type side struct {
	written  atomic.Uint64 // bytes ever put in this side's outgoing queue
	_        [120]byte
	consumed atomic.Uint64 // bytes ever taken from its incoming queue
	_        [120]byte
	awaits   atomic.Uint32 // what it wants to be woken for; the waker clears it
	_        [124]byte
	core     atomic.Int32 // that it last polled on, plus one
	_        [124]byte
}

// Segment is an anonymous file: a page of two sides, then two queues. It has no name, so it cannot leak.
type Segment struct {
	descriptor int
	memory     []byte
}

// Reserve makes a segment. Its pages are allocated now and its size is sealed, so using it can never raise SIGBUS.
func Reserve() (*Segment, error) {
	descriptor, err := arena.CreateFile(SegmentBytes)
	if err != nil {
		return nil, err
	}
	if err = arena.Populate(descriptor, 0, SegmentBytes); err != nil {
		forkguard.Close(descriptor)
		return nil, fmt.Errorf("reserving %d bytes: %w", SegmentBytes, err)
	}
	return mapSegment(descriptor)
}

// mapSegment takes ownership of descriptor. It maps each queue twice in a row, so that an entry
// which wraps around the end is still contiguous.
func mapSegment(descriptor int) (*Segment, error) {
	page := os.Getpagesize()
	memory, err := unix.Mmap(-1, 0, page+4*queueBytes, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		forkguard.Close(descriptor)
		return nil, fmt.Errorf("mmap: %w", err)
	}
	segment := &Segment{descriptor, memory}
	for _, part := range []struct{ at, fileOffset, size int }{
		{0, 0, page + queueBytes},
		{page + queueBytes, page, 2 * queueBytes},
		{page + 3*queueBytes, page + queueBytes, queueBytes},
	} {
		_, err := unix.MmapPtr(descriptor, int64(part.fileOffset), unsafe.Pointer(&memory[part.at]), uintptr(part.size),
			unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_FIXED|unix.MAP_POPULATE)
		if err != nil {
			segment.Close()
			return nil, fmt.Errorf("mmap: %w", err)
		}
	}
	_ = unix.Madvise(memory, unix.MADV_DONTFORK) // so that a child does not keep the pages alive
	return segment, nil
}

// Close frees a segment that was not given to Offer.
func (s *Segment) Close() {
	s.closeDescriptor()
	_ = unix.Munmap(s.memory)
}

func (s *Segment) closeDescriptor() {
	if s.descriptor >= 0 {
		forkguard.Close(s.descriptor)
		s.descriptor = -1
	}
}

func (s *Segment) side(index int) *side {
	return &(*[2]side)(unsafe.Pointer(&s.memory[0]))[index]
}

func (s *Segment) queue(index int) queue {
	return s.memory[os.Getpagesize()+2*index*queueBytes:][:2*queueBytes]
}

// queue is both mappings of one direction's entries.
type queue []byte

// at returns a whole queue's worth of bytes from a position.
func (q queue) at(position uint64) []byte { return q[position%queueBytes:][:queueBytes] }

// Offer passes the segment over an authenticated Unix socket, whose other end calls Accept, and shows that end the
// region. It takes ownership of the socket and the segment.
func Offer(socket *transport.Socket, segment *Segment, region *arena.Region) (*Link, error) {
	if err := arena.SendFile(socket.Conn.(*net.UnixConn), segment.descriptor, []byte{0}); err != nil {
		segment.Close()
		_ = socket.Close()
		return nil, err
	}
	return connect(socket, segment, region, 0)
}

// Accept is the other end of Offer. It takes ownership of socket.
func Accept(socket *transport.Socket, region *arena.Region) (*Link, error) {
	segment, err := receiveSegment(socket.Conn.(*net.UnixConn))
	if err != nil {
		_ = socket.Close()
		return nil, err
	}
	return connect(socket, segment, region, 1)
}

func receiveSegment(conn *net.UnixConn) (*Segment, error) {
	descriptor, bytes, err := arena.ReceiveFile(conn, []byte{0})
	if err != nil {
		return nil, err
	}
	if bytes != SegmentBytes {
		forkguard.Close(descriptor)
		return nil, errors.New("the shared memory that was passed is not a segment")
	}
	return mapSegment(descriptor)
}

func connect(socket *transport.Socket, segment *Segment, region *arena.Region, index int) (*Link, error) {
	segment.closeDescriptor()
	view, err := region.Exchange(socket.Conn.(*net.UnixConn))
	if err != nil {
		segment.Close()
		_ = socket.Close()
		return nil, err
	}
	descriptor, err := socket.Detach()
	if err != nil {
		view.Close()
		segment.Close()
		return nil, err
	}
	return newLink(descriptor, segment, view, index), nil
}
