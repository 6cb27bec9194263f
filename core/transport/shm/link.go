// Package shm links two nodes of one host through a ring of shared memory in each direction.
// A Unix socket passes the memory, wakes a sleeping peer, and reports its death.
package shm

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/buffer"
	"github.com/gradwire/gradwire/core/fifo"
	"github.com/gradwire/gradwire/core/forkguard"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

const alignment = 64

// Bits of side.awaits.
const (
	awaitsFrame = 1 << iota
	awaitsRoom
)

// Link is one end. The ring's free space is its credit window.
//
// No wake-up is lost: a sleeper stores awaits and then reads the peer's counters, while the peer stores
// a counter and then reads awaits. The atomics are sequentially consistent, so one of them sees the other.
type Link struct {
	segment            *Segment
	socket             int
	own, peer          *side
	outgoing, incoming []byte
	ringBytes          uint64

	// Private copies of the counters, so that the peer's cache lines are read only when they must be.
	written, consumed         uint64
	peerWritten, peerConsumed uint64

	kept          fifo.Queue[kept]
	answered      uint64 // peerConsumed, as of peerWritten
	lendsReturned bool

	copier    copier
	lentBytes uint64
	news      uint32 // what the peer may be waiting for, since the last Flush
	armed     bool
	hungUp    bool
}

var _ transport.Link = (*Link)(nil)

func newLink(socket *transport.Socket, segment *Segment, index int) (*Link, error) {
	segment.closeDescriptor()
	descriptor, err := socket.Detach()
	if err != nil {
		segment.Close()
		return nil, err
	}
	return &Link{
		segment: segment, socket: descriptor, ringBytes: uint64(segment.ringBytes),
		own: segment.side(index), peer: segment.side(1 - index),
		outgoing: segment.ring(index), incoming: segment.ring(1 - index),
	}, nil
}

// Ready implements transport.Link.
func (l *Link) Ready() bool {
	limit := l.ringBytes - wire.MaxFrameBytes
	if l.written-l.peerConsumed > limit {
		l.peerConsumed = l.peer.consumed.Load()
	}
	return l.written-l.reusable() <= limit
}

// Send implements transport.Link.
func (l *Link) Send(frame *wire.Frame, lender transport.Lender) {
	extent := wire.Measure(len(frame.Meta), len(frame.Payload), alignment)
	slot := l.outgoing[l.written&(l.ringBytes-1):]
	if frame.Sequence = 0; frame.Returnable {
		frame.Sequence = returnableMark
		l.kept.Push(kept{l.written, extent})
		buffer.Copy(slot[extent.PayloadStart:], frame.Payload)
	} else {
		l.copier.copy(slot[extent.PayloadStart:], frame.Payload)
	}
	frame.PutHeader(slot)
	copy(slot[wire.HeaderBytes:], frame.Meta)
	l.written += uint64(extent.End)
	l.own.written.Store(l.written)
	l.news |= awaitsFrame
	if lender != nil {
		lender.Release()
	}
}

var bell = []byte{0}

// Flush implements transport.Link.
func (l *Link) Flush() error {
	if l.news != 0 && l.peer.awaits.Load()&l.news != 0 && l.peer.awaits.Swap(0) != 0 {
		// If the socket is full the peer has been woken already, and if it is dead Receive will say so.
		_ = unix.Send(l.socket, bell, unix.MSG_NOSIGNAL|unix.MSG_DONTWAIT)
	}
	l.news = 0
	return nil
}

// Receive implements transport.Link.
func (l *Link) Receive(frame *wire.Frame) (bool, error) {
	if l.receiveReturned(frame) {
		return true, nil
	}
	if l.consumed == l.peerWritten {
		l.look()
	}
	switch {
	case l.receiveReturned(frame):
		return true, nil
	case l.consumed == l.peerWritten && l.hungUp:
		return false, transport.ErrClosed
	case l.consumed == l.peerWritten:
		return false, nil
	}
	slot := l.incoming[l.consumed&(l.ringBytes-1):]
	extent, err := wire.ReadExtent(slot, alignment)
	if err != nil {
		return false, err
	}
	if unread := l.peerWritten - l.consumed; unread > l.ringBytes || uint64(extent.End) > unread {
		return false, wire.Malformed("a frame of %d bytes lies in %d bytes of shared memory", extent.End, unread)
	}
	frame.Parse(slot, extent)
	l.lentBytes, frame.Returnable = uint64(extent.End), frame.Sequence == returnableMark
	return true, nil
}

// Consume implements transport.Link.
func (l *Link) Consume() {
	if l.lendsReturned {
		l.lendsReturned = false
		l.kept.Pop()
		return
	}
	l.consumed += l.lentBytes
	l.own.consumed.Store(l.consumed)
	l.news |= awaitsRoom
}

// Notify implements transport.Link.
func (l *Link) Notify() {
	var bells [64]byte
	count, err := unix.Read(l.socket, bells[:])
	if count <= 0 && !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) {
		l.hungUp = true
	}
}

// Arm implements transport.Link.
func (l *Link) Arm(wantsRoom bool) bool {
	awaits := uint32(awaitsFrame)
	if wantsRoom || l.kept.Len() > 0 {
		awaits |= awaitsRoom
	}
	l.own.awaits.Store(awaits)
	l.armed = true
	return l.peer.written.Load() == l.consumed && !l.hungUp && !l.mayHaveAnswer() && (!wantsRoom || !l.Ready())
}

// Disarm implements transport.Link.
func (l *Link) Disarm() {
	if l.armed {
		l.own.awaits.Store(0)
		l.armed = false
	}
}

// SetCore implements transport.Neighbor.
func (l *Link) SetCore(core int) { l.own.core.Store(int32(core + 1)) }

// PeerCore implements transport.Neighbor.
func (l *Link) PeerCore() int { return max(transport.NoCore, int(l.peer.core.Load())-1) }

// Close implements transport.Link.
func (l *Link) Close() {
	forkguard.Close(l.socket)
	l.segment.Close()
}

// Reclaim implements transport.Link. Send borrows nothing.
func (l *Link) Reclaim() {}

// Descriptor implements transport.Link.
func (l *Link) Descriptor() int { return l.socket }

// Polled implements transport.Link.
func (l *Link) Polled() bool { return true }

// WantsWrite implements transport.Link.
func (l *Link) WantsWrite() bool { return false }

// Name implements transport.Link.
func (l *Link) Name() string { return "shm" }

// WindowBytes implements transport.Link.
func (l *Link) WindowBytes() int { return int(l.ringBytes) }
