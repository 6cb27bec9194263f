package shm

import (
	"errors"
	"fmt"
	"net"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/forkguard"
	"github.com/gradwire/gradwire/core/transport"
)

// The sizes that a ring may have: powers of two that hold the largest frame.
const (
	MinRingBytes = 512 << 10
	MaxRingBytes = 1 << 20
)

// side is the shared state that one end writes. Each word has its own pair of cache lines.
type side struct {
	written  atomic.Uint64 // bytes ever put in this side's outgoing ring
	_        [120]byte
	consumed atomic.Uint64 // bytes ever taken from its incoming ring
	_        [120]byte
	awaits   atomic.Uint32 // what it wants to be woken for; the waker clears it
	_        [124]byte
	core     atomic.Int32 // that it last polled on, plus one
	_        [124]byte
}

// Segment is an anonymous file: a page of two sides, then two rings. It has no name, so it cannot leak.
type Segment struct {
	descriptor int
	ringBytes  int
	memory     []byte
}

// Reserve makes a segment. Its pages are allocated now and its size is sealed, so using it can never raise SIGBUS.
func Reserve(ringBytes int) (*Segment, error) {
	descriptor, err := unix.MemfdCreate("gradwire", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("memfd_create: %w", err)
	}
	forkguard.Add(descriptor)
	size := os.Getpagesize() + 2*ringBytes
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Fallocate(descriptor, 0, 0, int64(size))
	}
	if err == nil {
		_, err = unix.FcntlInt(uintptr(descriptor), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW)
	}
	if err != nil {
		forkguard.Close(descriptor)
		return nil, fmt.Errorf("reserving %d bytes: %w", size, err)
	}
	return mapSegment(descriptor, ringBytes)
}

// mapSegment takes ownership of descriptor. It maps each ring twice in a row, so that a frame
// which wraps around the end is still contiguous.
func mapSegment(descriptor, ringBytes int) (*Segment, error) {
	page := os.Getpagesize()
	memory, err := unix.Mmap(-1, 0, page+4*ringBytes, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		forkguard.Close(descriptor)
		return nil, fmt.Errorf("mmap: %w", err)
	}
	segment := &Segment{descriptor, ringBytes, memory}
	for _, part := range []struct{ at, fileOffset, size int }{
		{0, 0, page + ringBytes},
		{page + ringBytes, page, 2 * ringBytes},
		{page + 3*ringBytes, page + ringBytes, ringBytes},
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

func (s *Segment) ring(index int) []byte {
	start := os.Getpagesize() + 2*index*s.ringBytes
	return s.memory[start : start+2*s.ringBytes]
}

// Offer passes the segment over an authenticated Unix socket, whose other end calls Accept.
// It takes ownership of both.
func Offer(socket *transport.Socket, segment *Segment) (*Link, error) {
	_, _, err := socket.Conn.(*net.UnixConn).WriteMsgUnix([]byte{0}, unix.UnixRights(segment.descriptor), nil)
	if err == nil {
		_, err = socket.Read(make([]byte, 1)) // the other end has mapped it
	}
	if err != nil {
		segment.Close()
		_ = socket.Close()
		return nil, err
	}
	return newLink(socket, segment, 0)
}

// Accept is the other end of Offer. It takes ownership of socket.
func Accept(socket *transport.Socket) (*Link, error) {
	segment, err := receiveSegment(socket.Conn.(*net.UnixConn))
	if err == nil {
		if _, err = socket.Write([]byte{0}); err != nil {
			segment.Close()
		}
	}
	if err != nil {
		_ = socket.Close()
		return nil, err
	}
	return newLink(socket, segment, 1)
}

func receiveSegment(conn *net.UnixConn) (*Segment, error) {
	control := make([]byte, unix.CmsgSpace(4))
	_, controlBytes, _, _, err := conn.ReadMsgUnix(make([]byte, 1), control)
	if err != nil {
		return nil, err
	}
	var descriptors []int
	if messages, _ := unix.ParseSocketControlMessage(control[:controlBytes]); len(messages) == 1 {
		descriptors, _ = unix.ParseUnixRights(&messages[0])
	}
	if len(descriptors) != 1 {
		for _, descriptor := range descriptors {
			forkguard.Close(descriptor)
		}
		return nil, errors.New("no shared memory was passed")
	}
	descriptor := descriptors[0]
	forkguard.Add(descriptor)
	var file unix.Stat_t
	seals, sealsErr := unix.FcntlInt(uintptr(descriptor), unix.F_GET_SEALS, 0)
	statErr := unix.Fstat(descriptor, &file)
	ringBytes := (int(file.Size) - os.Getpagesize()) / 2
	if sealsErr != nil || statErr != nil || seals&unix.F_SEAL_SHRINK == 0 ||
		ringBytes < MinRingBytes || ringBytes > MaxRingBytes || ringBytes&(ringBytes-1) != 0 {
		forkguard.Close(descriptor)
		return nil, errors.New("the shared memory that was passed is not a sealed segment")
	}
	return mapSegment(descriptor, ringBytes)
}
