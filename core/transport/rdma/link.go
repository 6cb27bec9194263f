//go:build rdma

package rdma

import (
	"cmp"
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/fifo"
	"github.com/gradwire/gradwire/core/forkguard"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

const (
	alignment = 64
	ringBytes = 1 << 20
	// Each write uses up one of the peer's receives, so the window bounds writes as well as bytes.
	windowWrites = 128
	// Credit rides on the next write going back. It goes alone once this much is owed.
	creditBytes, creditWrites = ringBytes / 8, windowWrites / 4
	// queueDepth holds a window of writes, all the lone credits that one window can earn, and the first probe.
	queueDepth = windowWrites + ringBytes/creditBytes + windowWrites/creditWrites + 1
	// One Send and the Flush after it post at most this many writes.
	turnWrites = 2
	// linger bounds Close's wait for the last writes. The peer's device acknowledges them by itself,
	// so the wait is one round trip unless the fabric has failed.
	linger = 500 * time.Millisecond
)

// link is one end. A frame is laid out in the outgoing ring, and written to the same place in the peer's incoming
// ring. Every write's immediate holds the sender's posted and consumed counters, so it announces frames and returns
// credit at once. Credit also frees the outgoing ring, since what the peer has consumed has surely left.
//
// No wake-up is lost: Arm asks for a signal and then polls, so a completion is either found or signalled.
type link struct {
	pair   *pair
	socket int
	epoll  int // of socket and pair.signals

	// Bytes ever laid out, posted to the device, and credited by the peer.
	written, posted, peerConsumed uint64
	// Bytes ever announced by the peer, consumed, and credited to it.
	peerPosted, consumed, credited uint64
	// Where each write ends that is not yet credited, and each of the peer's that is not yet consumed.
	sentEnds, arrivedEnds fifo.Queue[uint64]
	owedWrites            int

	lentBytes uint64
	// failure is held back until the frames that came before it are consumed.
	failure error
	hungUp  bool
}

// Ready implements transport.Link.
func (l *link) Ready() bool {
	if !l.hasRoom() {
		l.poll()
	}
	return l.hasRoom()
}

func (l *link) hasRoom() bool {
	return l.written-l.peerConsumed <= ringBytes-wire.MaxFrameBytes && l.sentEnds.Len()+turnWrites <= windowWrites && l.canPost()
}

func (l *link) canPost() bool { return l.pair.unfinished+turnWrites <= queueDepth }

// Send implements transport.Link.
func (l *link) Send(frame *wire.Frame, lender transport.Lender) {
	extent := wire.Measure(len(frame.Meta), len(frame.Payload), alignment)
	slot := l.pair.outgoing[l.written%ringBytes:]
	frame.PutHeader(slot)
	copy(slot[wire.HeaderBytes:], frame.Meta)
	copy(slot[extent.PayloadStart:], frame.Payload)
	l.written += uint64(extent.End)
	if l.written/ringBytes != l.posted/ringBytes { // the next frame will not adjoin this one
		l.post()
	}
	if lender != nil {
		lender.Release()
	}
}

// Flush implements transport.Link. Receive reports failures.
func (l *link) Flush() error {
	if l.written != l.posted || l.owesCredit() && l.canPost() {
		l.post()
	}
	return nil
}

func (l *link) owesCredit() bool {
	return l.consumed-l.credited >= creditBytes || l.owedWrites >= creditWrites
}

// An immediate has 16 bits for each counter, in units of alignment. That spans more than a ring,
// which is the most by which a counter can have moved.
func abridge(counter uint64) uint16 { return uint16(counter / alignment) }

func advance(counter uint64, abridged uint16) uint64 {
	return counter + uint64(abridged-abridge(counter))*alignment
}

func (l *link) post() {
	if l.failure == nil {
		l.failure = l.pair.write(l.posted%ringBytes, l.written-l.posted, uint32(abridge(l.written))<<16|uint32(abridge(l.consumed)))
	}
	if l.written != l.posted {
		l.sentEnds.Push(l.written)
	}
	l.posted, l.credited, l.owedWrites = l.written, l.consumed, 0
}

func (l *link) poll() {
	if l.failure == nil {
		l.failure = l.pair.poll(l.arrived)
	}
}

func (l *link) arrived(immediate uint32) error {
	posted, consumed := advance(l.peerPosted, uint16(immediate>>16)), advance(l.peerConsumed, uint16(immediate))
	if posted-l.credited > ringBytes || consumed > l.posted {
		return wire.Malformed("an RDMA write overruns its window, or credits bytes that were never sent")
	}
	if posted != l.peerPosted {
		l.arrivedEnds.Push(posted)
	}
	l.peerPosted, l.peerConsumed = posted, consumed
	popThrough(&l.sentEnds, consumed)
	return nil
}

func popThrough(ends *fifo.Queue[uint64], position uint64) (count int) {
	for ; ends.Len() > 0 && *ends.At(0) <= position; count++ {
		ends.Pop()
	}
	return count
}

// Receive implements transport.Link.
func (l *link) Receive(frame *wire.Frame) (bool, error) {
	if l.consumed == l.peerPosted {
		if l.poll(); l.consumed == l.peerPosted {
			if l.hungUp {
				return false, transport.ErrClosed
			}
			return false, l.failure
		}
	}
	slot := l.pair.incoming[l.consumed%ringBytes:]
	extent, err := wire.ReadExtent(slot, alignment)
	if err != nil {
		return false, err
	}
	if unread := l.peerPosted - l.consumed; uint64(extent.End) > unread {
		return false, wire.Malformed("a frame of %d bytes lies in %d bytes of RDMA writes", extent.End, unread)
	}
	frame.Parse(slot, extent)
	l.lentBytes = uint64(extent.End)
	return true, nil
}

// Consume implements transport.Link.
func (l *link) Consume() {
	l.consumed += l.lentBytes
	l.owedWrites += popThrough(&l.arrivedEnds, l.consumed)
}

// Notify implements transport.Link. The peer sends nothing on the socket, so anything there is its end.
func (l *link) Notify() {
	l.pair.takeSignals()
	var anything [1]byte
	if _, err := unix.Read(l.socket, anything[:]); !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) {
		l.hungUp = true
	}
}

// Arm implements transport.Link. A write's own completion is worth waking for only while the send queue is full.
func (l *link) Arm(wantsRoom bool) bool {
	l.armAndPoll(!l.canPost())
	busy := l.consumed != l.peerPosted || wantsRoom && l.hasRoom() || l.owesCredit() && l.canPost()
	return !busy && l.failure == nil && !l.hungUp
}

func (l *link) armAndPoll(writesToo bool) {
	l.failure = cmp.Or(l.failure, l.pair.arm(writesToo))
	l.poll()
}

var errUnacknowledged = errors.New("a write was not acknowledged in time")

// settle waits until the peer's device has every write.
func (l *link) settle(timeout time.Duration) error {
	watched := []unix.PollFd{{Fd: int32(l.pair.signals), Events: unix.POLLIN}, {Fd: int32(l.socket), Events: unix.POLLIN}}
	for deadline := time.Now().Add(timeout); ; l.pair.takeSignals() {
		if l.armAndPoll(true); l.failure != nil || l.pair.unfinished == 0 {
			return l.failure
		}
		left := time.Until(deadline)
		if left <= 0 || watched[1].Revents != 0 {
			return errUnacknowledged
		}
		_, _ = unix.Poll(watched, int(left.Milliseconds())+1)
	}
}

// Close implements transport.Link. The socket closes after the last write has landed, so the peer finds that first.
func (l *link) Close() {
	_ = l.settle(linger)
	l.free()
}

// free also serves a link that is only partly made.
func (l *link) free() {
	for _, descriptor := range []int{l.epoll, l.socket} {
		if descriptor >= 0 {
			forkguard.Close(descriptor)
		}
	}
	if l.pair != nil {
		l.pair.close()
	}
}

// Disarm implements transport.Link. A request for a signal cannot be withdrawn, and lapses after one.
func (l *link) Disarm() {}

// Reclaim implements transport.Link. Send borrows nothing.
func (l *link) Reclaim() {}

// Descriptor implements transport.Link.
func (l *link) Descriptor() int { return l.epoll }

// Polled implements transport.Link.
func (l *link) Polled() bool { return true }

// WantsWrite implements transport.Link.
func (l *link) WantsWrite() bool { return false }

// Name implements transport.Link.
func (l *link) Name() string { return "rdma" }

// WindowBytes implements transport.Link.
func (l *link) WindowBytes() int { return ringBytes }
