package tcp

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/buffer"
	"github.com/gradwire/gradwire/core/forkguard"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

// Options describe one end of a Bundle.
type Options struct {
	// Lanes is the number of connections, the same at both ends.
	Lanes int
	// Leads is true at exactly one end. Only its dials become connections, so two redials cannot cross.
	Leads bool
	// The link fails when a lane has had no sound connection for PeerTimeout.
	PeerTimeout time.Duration
	// Redial makes one attempt at an authenticated connection, which the other end passes to Resume with the
	// same lane and number. An error that is transport.ErrClosed says that the other end is gone for good.
	Redial func(ctx context.Context, lane int, number uint32) (*transport.Socket, error)
	// Reconnected is told of each connection that replaces another. It must not block.
	Reconnected func()
	// Failed reports a panic.
	Failed func(error)
}

// Bundle is a link over one connection, or over several for networks that cap each flow below the link's rate.
// Both ends move to the next lane after each large frame, so frames keep their order with no more framing.
type Bundle struct {
	lanes              []*lane
	leads              bool
	sending, receiving int
	lentBytes          int
	// epoll holds the lanes and the bell, and is itself readable when one of them needs attention.
	// It stays the same while sockets come and go.
	epoll  int
	events []unix.EpollEvent
	bell   int
	news   atomic.Int64 // how often the keepers have rung the bell, or are about to, less the rings that were read
}

var _ transport.Link = (*Bundle)(nil)

const bellID = -1

// Join takes ownership of first, an authenticated connection for lane 0. Lanes with none, as lane 0
// is if first is nil, get theirs through Options.Redial.
func Join(first *transport.Socket, options Options) (_ *Bundle, err error) {
	b := &Bundle{epoll: -1, bell: -1, leads: options.Leads, events: make([]unix.EpollEvent, options.Lanes+1)}
	given := connection{socket: -1}
	if first != nil {
		given, err = detach(first, 0)
	}
	for index := range options.Lanes {
		l := &lane{connection: given, dropped: given.socket < 0, readable: given.socket >= 0, gauge: gauge{windowBytes: minWindowBytes}}
		l.keeper = newKeeper(options, index, given, b.ring)
		b.lanes, given = append(b.lanes, l), connection{socket: -1}
		if err == nil {
			l.incoming, err = buffer.Map(wire.MaxFrameBytes + readAheadBytes)
		}
	}
	if err == nil {
		err = b.openDescriptors()
	}
	if err != nil {
		b.Close()
		return nil, err
	}
	for _, l := range b.lanes {
		status.Go(options.Failed, l.keeper.run)
	}
	return b, nil
}

func (b *Bundle) openDescriptors() (err error) {
	if b.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return err
	}
	forkguard.Add(b.epoll)
	if b.bell, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK|unix.EFD_SEMAPHORE); err != nil {
		return err
	}
	forkguard.Add(b.bell)
	return cmp.Or(unix.EpollCtl(b.epoll, unix.EPOLL_CTL_ADD, b.bell, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: bellID}), b.watch(0))
}

// Resumable reports whether Resume has a use for a connection of this lane. It may be called at any time.
func (b *Bundle) Resumable(lane int) bool { return lane < len(b.lanes) && b.lanes[lane].keeper.open() }

// Resume takes ownership of a connection that the other end's Options.Redial made. It may be called at any time.
func (b *Bundle) Resume(socket *transport.Socket, lane int, number uint32) {
	if keeper := b.lanes[lane].keeper; b.leads {
		_ = socket.Close()
		keeper.reportDrop(number)
	} else {
		_ = keeper.offer(socket, number) // the other end sees a failure as another drop
	}
}

var one = [8]byte{1}

func (b *Bundle) ring() {
	b.news.Add(1)
	_, _ = unix.Write(b.bell, one[:])
}

// takeNews gives each lane what its keeper has found.
func (b *Bundle) takeNews() {
	var ring [8]byte
	if _, err := unix.Read(b.bell, ring[:]); err != nil {
		return
	}
	b.news.Add(-1)
	for index, l := range b.lanes {
		next, fresh, failure := l.keeper.collect()
		if fresh {
			b.unwatch(l)
			l.close()
			l.resume(next)
		}
		if failure != nil {
			l.drop()
		}
		l.failure = cmp.Or(l.failure, failure, b.watch(index))
	}
}

// watch brings the epoll set up to date with what a lane waits for.
func (b *Bundle) watch(index int) error {
	l, interest := b.lanes[index], uint32(0)
	if l.dropped {
		b.unwatch(l)
		return nil
	}
	// A lane whose next frame is whole and waits for its turn would otherwise keep the engine awake.
	if index == b.receiving || l.greetingBytes > 0 || l.missingBytes() > 0 {
		interest |= unix.EPOLLIN
	}
	if l.wantsWrite() {
		interest |= unix.EPOLLOUT
	}
	operation := unix.EPOLL_CTL_MOD
	if !l.watched {
		operation = unix.EPOLL_CTL_ADD
	} else if interest == l.interest {
		return nil
	}
	l.watched, l.interest = true, interest
	return unix.EpollCtl(b.epoll, operation, l.socket, &unix.EpollEvent{Events: interest, Fd: int32(index)})
}

func (b *Bundle) unwatch(l *lane) {
	if l.watched {
		l.watched = false
		_ = unix.EpollCtl(b.epoll, unix.EPOLL_CTL_DEL, l.socket, nil)
	}
}

func (b *Bundle) after(index, payloadBytes int) int {
	if payloadBytes >= borrowBytes {
		return (index + 1) % len(b.lanes)
	}
	return index
}

// Ready implements transport.Link.
func (b *Bundle) Ready() bool { return b.lanes[b.sending].ready() }

// Send implements transport.Link.
func (b *Bundle) Send(frame *wire.Frame, lender transport.Lender) {
	b.lanes[b.sending].send(frame, lender)
	b.sending = b.after(b.sending, len(frame.Payload))
}

// Flush implements transport.Link.
func (b *Bundle) Flush() error {
	for index, l := range b.lanes {
		// Only a peer that has closed the link is drained first.
		if l.failure != nil && !errors.Is(l.failure, transport.ErrClosed) {
			return l.failure
		}
		if err := l.flush(); err != nil {
			return err
		}
		if err := b.watch(index); err != nil {
			return err
		}
	}
	return nil
}

// Receive implements transport.Link.
func (b *Bundle) Receive(frame *wire.Frame) (bool, error) {
	arrived, err := b.lanes[b.receiving].receive(frame)
	if arrived || err != nil {
		b.lentBytes = len(frame.Payload)
		return arrived, err
	}
	// The other lanes carry acknowledgements, and may as well fetch their next frames.
	for index, l := range b.lanes {
		if index != b.receiving && !l.ended {
			var early wire.Frame
			_, err = l.receive(&early)
			if l.ended = errors.Is(err, transport.ErrClosed); err != nil && !l.ended {
				return false, err
			}
		}
	}
	return false, nil
}

// Consume implements transport.Link.
func (b *Bundle) Consume() {
	b.lanes[b.receiving].consume()
	b.receiving = b.after(b.receiving, b.lentBytes)
}

// Reclaim implements transport.Link.
func (b *Bundle) Reclaim() {
	for _, l := range b.lanes {
		l.reclaim()
	}
}

// Notify implements transport.Link.
func (b *Bundle) Notify() {
	if b.news.Load() > 0 {
		b.takeNews()
	}
	if len(b.lanes) == 1 { // trying the socket costs no more than asking about it
		b.lanes[0].notify()
		return
	}
	count, _ := unix.EpollWait(b.epoll, b.events, 0)
	for _, event := range b.events[:max(count, 0)] {
		if event.Fd == bellID {
			continue
		}
		l := b.lanes[event.Fd]
		// A lane that waits for its turn does not read, and would not find out.
		if l.notify(); event.Events&(unix.EPOLLERR|unix.EPOLLHUP) != 0 {
			l.drop()
		}
	}
}

// Arm implements transport.Link.
func (b *Bundle) Arm(wantsRoom bool) bool {
	for _, l := range b.lanes {
		// An acknowledgement may lie behind a frame that was just consumed, where the descriptor will not show it.
		if !l.ended && l.holdsAcknowledgement() {
			return false
		}
	}
	return b.lanes[b.receiving].idle() && (!wantsRoom || !b.Ready())
}

// WindowBytes implements transport.Link.
func (b *Bundle) WindowBytes() (bytes int) {
	for _, l := range b.lanes {
		bytes += l.gauge.windowBytes
	}
	return bytes
}

// Close implements transport.Link.
func (b *Bundle) Close() {
	for _, l := range b.lanes {
		l.keeper.close() // all of them first, so that the peer's redial of any lane is refused
	}
	for _, l := range b.lanes {
		l.sayGoodbye()
		l.close()
		if l.incoming != nil {
			buffer.Unmap(l.incoming)
		}
		for l.outgoing.Len() > 0 {
			l.retire()
		}
	}
	for _, descriptor := range []int{b.epoll, b.bell} {
		if descriptor >= 0 {
			forkguard.Close(descriptor)
		}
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
