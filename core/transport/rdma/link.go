//go:build rdma

package rdma

import (
	"cmp"
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/forkguard"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

const (
	// stripeBytes is the least that a rail takes before the next has its turn.
	stripeBytes = 64 << 10
	// linger bounds Close's wait for the last writes. The peer's device acknowledges them by itself,
	// so the wait is one round trip unless the fabric has failed.
	linger = 500 * time.Millisecond
)

// link is one end. It deals its frames over its rails in stripes.
//
// No wake-up is lost: Arm asks for a signal and then polls, so a completion is either found or signalled.
type link struct {
	rails  []*rail
	socket int
	epoll  int // of socket and each rail's signals
	layout layout
	opened []byte // the memory of a sealed layout

	sending, receiving turn

	lent      wire.Frame
	lentBytes int // 0 unless a frame is on loan
	hungUp    bool
}

// turn says which rail has the next frame of one direction. It follows from the sizes of the earlier frames,
// so the receiver keeps their order with no numbers and no queue.
type turn struct{ rail, bytes int }

func (t *turn) advance(bytes, rails int) {
	t.bytes += bytes
	if t.bytes >= stripeBytes {
		*t = turn{rail: (t.rail + 1) % rails}
	}
}

// Ready implements transport.Link.
func (l *link) Ready() bool {
	r := l.rails[l.sending.rail]
	if !r.hasRoom() {
		r.poll()
	}
	return r.hasRoom()
}

// Send implements transport.Link.
func (l *link) Send(frame *wire.Frame, lender transport.Lender) {
	r := l.rails[l.sending.rail]
	bytes := l.layout.put(r.room(), frame)
	r.fill(bytes)
	l.sending.advance(bytes, len(l.rails))
	if lender != nil {
		lender.Release()
	}
}

// Flush implements transport.Link. Receive reports failures.
func (l *link) Flush() error {
	for _, r := range l.rails {
		r.flush()
	}
	return nil
}

// Receive implements transport.Link. A failure is held back until the frames that came before it are consumed.
func (l *link) Receive(frame *wire.Frame) (_ bool, err error) {
	r := l.rails[l.receiving.rail]
	if len(r.unread()) == 0 {
		r.poll()
	}
	if len(r.unread()) == 0 {
		return false, l.failure()
	}
	if l.lentBytes == 0 {
		if l.lentBytes, err = l.layout.get(r.unread(), &l.lent); err != nil {
			return false, err
		}
	}
	*frame = l.lent
	return true, nil
}

func (l *link) failure() (failure error) {
	if l.hungUp {
		return transport.ErrClosed
	}
	for _, r := range l.rails {
		failure = cmp.Or(failure, r.failure)
	}
	return failure
}

// Consume implements transport.Link.
func (l *link) Consume() {
	l.rails[l.receiving.rail].consume(l.lentBytes)
	l.receiving.advance(l.lentBytes, len(l.rails))
	l.lentBytes = 0
}

// Notify implements transport.Link. The peer sends nothing on the socket, so anything there is its end.
func (l *link) Notify() {
	for _, r := range l.rails {
		r.pair.takeSignals()
	}
	var anything [1]byte
	if _, err := unix.Read(l.socket, anything[:]); !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) {
		l.hungUp = true
	}
}

// Arm implements transport.Link. A write's own completion is worth waking for only while the send queue is full.
func (l *link) Arm(wantsRoom bool) bool {
	busy := false
	for _, r := range l.rails {
		r.armAndPoll(!r.canPost())
		busy = busy || r.canCredit()
	}
	busy = busy || len(l.rails[l.receiving.rail].unread()) > 0 || wantsRoom && l.rails[l.sending.rail].hasRoom()
	return !busy && l.failure() == nil
}

// Close implements transport.Link. The socket closes after the last write has landed, so the peer finds that first.
func (l *link) Close() {
	deadline := time.Now().Add(linger)
	for _, r := range l.rails {
		_ = r.settle(deadline, l.socket)
	}
	l.free()
}

// free also serves a link that is only partly made.
func (l *link) free() {
	for _, descriptor := range []int{l.epoll, l.socket} {
		if descriptor >= 0 {
			forkguard.Close(descriptor)
		}
	}
	if l.opened != nil {
		buffer.Unmap(l.opened)
	}
	for _, r := range l.rails {
		r.pair.close()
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

// sealWith has the link's frames encrypted, under secrets of the session over which it was set up.
func (l *link) sealWith(socket *transport.Socket) error {
	secrets, err := socket.Export("rdma")
	if err != nil {
		return err
	}
	if l.opened, err = buffer.Map(maxSlotBytes); err != nil {
		return err
	}
	l.layout = newSealedLayout(secrets, l.opened)
	return nil
}

// Encrypted is for transport.Encrypted.
func (l *link) Encrypted() bool { return l.opened != nil }

// Name implements transport.Link.
func (l *link) Name() string { return "rdma" }

// WindowBytes implements transport.Link.
func (l *link) WindowBytes() int { return len(l.rails) * ringBytes }
