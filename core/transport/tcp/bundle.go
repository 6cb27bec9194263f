package tcp

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/forkguard"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

// Bundle is one link over several connections, for networks that cap each flow below the link's rate.
// Both ends move to the next connection after each large frame, so frames keep their order with no more framing.
type Bundle struct {
	lanes              []lane
	sending, receiving int
	lentBytes          int
	epoll              int // of the lanes, and itself readable when one of them needs attention
	events             []unix.EpollEvent
}

type lane struct {
	*Link
	interest uint32
	ended    bool // the peer closed it, which counts once its turn has come
}

var _ transport.Link = (*Bundle)(nil)

// Join takes ownership of authenticated connections to one peer, who must list them in the same order.
func Join(sockets []*transport.Socket, peerTimeout time.Duration) (transport.Link, error) {
	b := &Bundle{epoll: -1, events: make([]unix.EpollEvent, len(sockets))}
	var err error
	for _, socket := range sockets {
		link, linkErr := New(socket, peerTimeout)
		if err = errors.Join(err, linkErr); linkErr == nil {
			b.lanes = append(b.lanes, lane{Link: link, interest: unix.EPOLLIN})
		}
	}
	if err == nil && len(sockets) == 1 {
		return b.lanes[0].Link, nil
	}
	if err == nil {
		err = b.watchLanes()
	}
	if err != nil {
		b.Close()
		return nil, err
	}
	return b, nil
}

func (b *Bundle) watchLanes() (err error) {
	if b.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err == nil {
		forkguard.Add(b.epoll)
	}
	for i := 0; err == nil && i < len(b.lanes); i++ {
		err = b.control(unix.EPOLL_CTL_ADD, i)
	}
	return err
}

func (b *Bundle) control(operation, index int) error {
	return unix.EpollCtl(b.epoll, operation, b.lanes[index].socket, &unix.EpollEvent{Events: b.lanes[index].interest, Fd: int32(index)})
}

func (b *Bundle) after(index, payloadBytes int) int {
	if payloadBytes >= borrowBytes {
		return (index + 1) % len(b.lanes)
	}
	return index
}

// Ready implements transport.Link.
func (b *Bundle) Ready() bool { return b.lanes[b.sending].Ready() }

// Send implements transport.Link.
func (b *Bundle) Send(frame *wire.Frame, lender transport.Lender) {
	b.lanes[b.sending].Send(frame, lender)
	b.sending = b.after(b.sending, len(frame.Payload))
}

// Flush implements transport.Link.
func (b *Bundle) Flush() error {
	for i := range b.lanes {
		l := &b.lanes[i]
		if l.ended {
			continue
		}
		err, interest := l.Flush(), uint32(0)
		// A lane whose next frame is whole and waits for its turn would otherwise keep the engine awake.
		if l.missingBytes() > 0 || i == b.receiving {
			interest |= unix.EPOLLIN
		}
		if l.WantsWrite() {
			interest |= unix.EPOLLOUT
		}
		if err == nil && interest != l.interest {
			l.interest = interest
			err = b.control(unix.EPOLL_CTL_MOD, i)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Receive implements transport.Link.
func (b *Bundle) Receive(frame *wire.Frame) (bool, error) {
	arrived, err := b.lanes[b.receiving].Receive(frame)
	if arrived || err != nil {
		b.lentBytes = len(frame.Payload)
		return arrived, err
	}
	// The other lanes carry acknowledgements, and may as well fetch their next frames.
	for i := range b.lanes {
		if l := &b.lanes[i]; i != b.receiving && !l.ended {
			var early wire.Frame
			if _, err = l.Receive(&early); errors.Is(err, transport.ErrClosed) {
				l.ended = true
				err = b.control(unix.EPOLL_CTL_DEL, i)
			}
			if err != nil {
				return false, err
			}
		}
	}
	return false, nil
}

// Consume implements transport.Link.
func (b *Bundle) Consume() {
	b.lanes[b.receiving].Consume()
	b.receiving = b.after(b.receiving, b.lentBytes)
}

// Reclaim implements transport.Link.
func (b *Bundle) Reclaim() {
	for i := range b.lanes {
		b.lanes[i].Reclaim()
	}
}

// Notify implements transport.Link.
func (b *Bundle) Notify() {
	count, _ := unix.EpollWait(b.epoll, b.events, 0)
	for _, event := range b.events[:max(count, 0)] {
		b.lanes[event.Fd].Notify()
	}
}

// Arm implements transport.Link.
func (b *Bundle) Arm(wantsRoom bool) bool {
	for i := range b.lanes {
		// An acknowledgement may lie behind a frame that was just consumed, where the descriptor will not show it.
		if l := &b.lanes[i]; !l.ended && l.holdsAcknowledgement() {
			return false
		}
	}
	return b.lanes[b.receiving].Arm(false) && (!wantsRoom || !b.Ready())
}

func (l *Link) holdsAcknowledgement() bool {
	var next wire.Frame
	if l.end-l.start >= wire.HeaderBytes {
		next.Parse(l.incoming[l.start:], wire.Extent{})
	}
	return l.end-l.start >= wire.HeaderBytes && next.Service == wire.ServiceLink
}

// WindowBytes implements transport.Link.
func (b *Bundle) WindowBytes() (bytes int) {
	for i := range b.lanes {
		bytes += b.lanes[i].WindowBytes()
	}
	return bytes
}

// Close implements transport.Link.
func (b *Bundle) Close() {
	if b.epoll >= 0 {
		forkguard.Close(b.epoll)
	}
	for i := range b.lanes {
		b.lanes[i].Close()
	}
}

// Descriptor implements transport.Link.
func (b *Bundle) Descriptor() int { return b.epoll }

// WantsWrite implements transport.Link. Descriptor becomes readable when a lane can be written.
func (b *Bundle) WantsWrite() bool { return false }

// Disarm implements transport.Link.
func (b *Bundle) Disarm() {}

// Polled implements transport.Link.
func (b *Bundle) Polled() bool { return false }

// Name implements transport.Link.
func (b *Bundle) Name() string { return "tcp" }
