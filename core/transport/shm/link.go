// Package shm links two loops of one host. A pair has only a small queue in each direction, of headers and short
// payloads. A longer payload stays in its sender's memory, or is staged in its sender's region of the arena.
// A Unix socket passes the memory, wakes a sleeping peer, and reports its death.
//
// Invariants:
//   - A handler never sees a peer's caller's memory, only a copy that was made while the reference to it stood.
//   - What a handler reads in place does not change until Consume, even if its sender closes or dies.
//   - No method waits for the peer.
package shm

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/arena"
	"github.com/gradwire/gradwire/core/base/forkguard"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

// Bits of side.awaits.
const (
	awaitsFrame = 1 << iota
	awaitsRoom
)

// ends is what a link's two directions have in common.
//
// No wake-up is lost: a sleeper stores awaits and then reads the peer's counters, while the peer stores
// a counter and then reads awaits. The atomics are sequentially consistent, so one of them sees the other.
type ends struct {
	own, peer *side
	view      *arena.View
	staging   *Staging
	news      uint32 // what the peer may be waiting for, since the last Flush
	hungUp    bool
}

// Link is one end. It needs StageIn before any frame is sent or received.
type Link struct {
	ends
	out     sender
	in      receiver
	segment *Segment
	socket  int
	armed   bool
}

var (
	_ transport.Link     = (*Link)(nil)
	_ transport.Neighbor = (*Link)(nil)
)

func newLink(socket int, segment *Segment, view *arena.View, index int) *Link {
	l := &Link{ends: ends{own: segment.side(index), peer: segment.side(1 - index), view: view}, segment: segment, socket: socket}
	l.out = sender{ends: &l.ends, queue: segment.queue(index)}
	l.in = receiver{ends: &l.ends, queue: segment.queue(1 - index)}
	return l
}

// StageIn gives the link its loop's memory.
func (l *Link) StageIn(staging *Staging) { l.staging = staging }

// Ready implements transport.Link.
func (l *Link) Ready() bool { return l.out.ready() }

// Send implements transport.Link.
func (l *Link) Send(frame *wire.Frame, lender transport.Lender) { l.out.send(frame, lender) }

// Reclaim implements transport.Link.
func (l *Link) Reclaim() { l.out.reclaim() }

var bell = []byte{0}

// Flush implements transport.Link.
func (l *Link) Flush() error {
	l.out.advance()
	if l.news != 0 && l.peer.awaits.Load()&l.news != 0 && l.peer.awaits.Swap(0) != 0 {
		// If the socket is full the peer has been woken already, and if it is dead Receive will say so.
		_ = unix.Send(l.socket, bell, unix.MSG_NOSIGNAL|unix.MSG_DONTWAIT)
	}
	l.news = 0
	return nil
}

// Receive implements transport.Link.
func (l *Link) Receive(frame *wire.Frame) (bool, error) {
	arrived, err := l.in.receive(frame)
	if !arrived && err == nil && l.hungUp {
		err = transport.ErrClosed
	}
	return arrived, err
}

// Consume implements transport.Link.
func (l *Link) Consume() { l.in.consume() }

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
	if wantsRoom || l.out.waits() {
		awaits |= awaitsRoom
	}
	l.own.awaits.Store(awaits)
	l.armed = true
	return !l.hungUp && l.news == 0 && l.in.idle() && l.out.idle() && (!wantsRoom || !l.out.ready())
}

// Disarm implements transport.Link.
func (l *Link) Disarm() {
	if l.armed {
		l.own.awaits.Store(0)
		l.armed = false
	}
}

// Close implements transport.Link.
func (l *Link) Close() {
	if unread := l.out.close(peerHasClosed(l.socket)); len(unread) > 0 {
		l.staging.linger(l.socket, unread)
	} else {
		forkguard.Close(l.socket)
	}
	l.in.drop()
	l.segment.Close()
	l.view.Close()
}

// peerHasClosed reports whether the peer has closed its end or died, even if bells are left to read.
func peerHasClosed(socket int) bool {
	polled := []unix.PollFd{{Fd: int32(socket), Events: unix.POLLRDHUP}}
	_, _ = unix.Poll(polled, 0)
	return polled[0].Revents&(unix.POLLHUP|unix.POLLRDHUP) != 0
}

// View implements transport.Neighbor.
func (l *Link) View() *arena.View { return l.view }

// SetCore implements transport.Neighbor.
func (l *Link) SetCore(core int) { l.own.core.Store(int32(core + 1)) }

// PeerCore implements transport.Neighbor.
func (l *Link) PeerCore() int { return max(transport.NoCore, int(l.peer.core.Load())-1) }

// Descriptor implements transport.Link.
func (l *Link) Descriptor() int { return l.socket }

// Polled implements transport.Link.
func (l *Link) Polled() bool { return true }

// Name implements transport.Link.
func (l *Link) Name() string { return "shm" }

// WindowBytes implements transport.Link.
func (l *Link) WindowBytes() int { return windowBytes }
