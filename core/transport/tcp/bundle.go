package tcp

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/forkguard"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

// Options describe one end of a Bundle.
type Options struct {
	// Subflows is the least number of connections, the same at both ends.
	Subflows int
	// Striper, if set, may have this end send over more.
	Striper Striper
	// Sealed has every connection encrypted, under secrets of its own session. It is the same at both ends.
	Sealed bool
	// WithinHost says that no packet leaves the host, so the link is limited by copies and not by a network.
	WithinHost bool
	// Leads is true at exactly one end. Only its dials become connections, so two redials cannot cross.
	Leads bool
	// The link fails when a subflow has had no sound connection for PeerTimeout.
	PeerTimeout time.Duration
	// Redial makes one attempt at an authenticated connection, which the other end passes to Resume with the
	// same subflow and number. An error that is transport.ErrClosed says that the other end is gone for good.
	Redial func(ctx context.Context, subflow int, number uint32) (*transport.Socket, error)
	// Reconnected is told of each connection that replaces another. It must not block.
	Reconnected func()
	// Failed reports a panic.
	Failed func(error)
}

// Bundle is a link over one connection, or over several for networks that cap each flow below the link's rate.
// Both ends move to the next subflow after each large frame, so frames keep their order with no more framing.
type Bundle struct {
	options            Options
	subflows           []*subflow
	needed             int // subflows that have been dealt frames. The loss of a later one does not fail the link
	sending, receiving turn
	lentBytes          int
	busy               int // 1 while Options.Striper counts the link as sending

	mutex     sync.Mutex // guards these two
	redialers [config.MaxConnections]*redialer
	closed    bool

	// epoll holds the subflows and the bell, and is itself readable when one of them needs attention.
	// It stays the same while sockets come and go.
	epoll  int
	events []unix.EpollEvent
	bell   int
	news   atomic.Int64 // rings of the bell that have yet to be read; a redialer counts its ring just before it
}

var _ transport.Link = (*Bundle)(nil)

const bellID = -1

// Join takes ownership of first, an authenticated connection for subflow 0. Subflows with none, as subflow 0
// is if first is nil, get theirs through Options.Redial.
func Join(first *transport.Socket, options Options) (_ *Bundle, err error) {
	width := options.Subflows
	b := &Bundle{
		options: options, needed: width, sending: turn{width: width}, receiving: turn{width: width},
		epoll: -1, bell: -1, events: make([]unix.EpollEvent, config.MaxConnections+1),
	}
	given := connection{socket: -1}
	if first != nil {
		if given, err = detach(first, 0, options); err != nil {
			return nil, err
		}
	}
	b.redialers[0] = newRedialer(options, 0, given, b.ring)
	f, err := newSubflow(given, b.redialers[0], options)
	if err != nil {
		given.close()
		return nil, err
	}
	b.subflows = []*subflow{f}
	if err = b.openDescriptors(); err == nil {
		err = b.grow(width)
	}
	if err != nil {
		b.Close()
		return nil, err
	}
	status.Go(options.Failed, f.redialer.run)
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

// Resumable reports whether Resume has a use for a connection of this subflow. It may be called at any time.
func (b *Bundle) Resumable(subflow int) bool {
	return subflow < config.MaxConnections && b.redialerOf(subflow).open()
}

// Resume takes ownership of a connection that the other end's Options.Redial made. It may be called at any time.
func (b *Bundle) Resume(socket *transport.Socket, subflow int, number uint32) {
	if redialer := b.redialerOf(subflow); b.options.Leads {
		_ = socket.Close()
		redialer.reportDrop(number)
	} else {
		_ = redialer.offer(socket, number) // the other end sees a failure as another drop
	}
}

var one = [8]byte{1}

func (b *Bundle) ring() {
	b.news.Add(1)
	_, _ = unix.Write(b.bell, one[:])
}

// collectRedials gives each subflow what its redialer has found.
func (b *Bundle) collectRedials() {
	var ring [8]byte
	if _, err := unix.Read(b.bell, ring[:]); err != nil {
		return
	}
	b.news.Add(-1)
	for index, f := range b.subflows {
		next, fresh, failure := f.redialer.collect()
		if fresh {
			b.unwatch(f)
			f.close()
			f.resume(next)
		}
		if failure != nil {
			f.drop()
			if index >= b.needed {
				failure = transport.ErrClosed // which is reported only if its turn comes
			}
		}
		f.failure = cmp.Or(f.failure, failure, b.watch(index))
	}
}

// watch brings the epoll set up to date with what a subflow waits for.
func (b *Bundle) watch(index int) error {
	f, interest := b.subflows[index], uint32(0)
	if f.dropped {
		b.unwatch(f)
		return nil
	}
	// A subflow whose next frame is whole and waits for its turn would otherwise keep the loop awake.
	if index == b.receiving.subflow || f.greetingBytes > 0 || f.missingBytes() > 0 {
		interest |= unix.EPOLLIN
	}
	if f.wantsWrite() {
		interest |= unix.EPOLLOUT
	}
	operation := unix.EPOLL_CTL_MOD
	if !f.watched {
		operation = unix.EPOLL_CTL_ADD
	} else if interest == f.interest {
		return nil
	}
	f.watched = true
	f.interest = interest
	return unix.EpollCtl(b.epoll, operation, f.socket, &unix.EpollEvent{Events: interest, Fd: int32(index)})
}

func (b *Bundle) unwatch(f *subflow) {
	if f.watched {
		f.watched = false
		_ = unix.EpollCtl(b.epoll, unix.EPOLL_CTL_DEL, f.socket, nil)
	}
}

// Ready implements transport.Link.
func (b *Bundle) Ready() bool { return b.subflows[b.sending.subflow].ready() }

// Send implements transport.Link.
func (b *Bundle) Send(frame *wire.Frame, lender transport.Lender) {
	b.subflows[b.sending.subflow].send(frame, lender)
	b.sending.pass(len(frame.Payload))
	if b.options.Striper != nil && len(frame.Payload) >= borrowBytes {
		b.steer()
	}
}

// Flush implements transport.Link.
func (b *Bundle) Flush() error {
	for index, f := range b.subflows {
		// Only a peer that has closed the link is drained first.
		if f.failure != nil && !errors.Is(f.failure, transport.ErrClosed) {
			return f.failure
		}
		if err := f.flush(); err != nil {
			return err
		}
		if err := b.watch(index); err != nil {
			return err
		}
	}
	if b.options.Striper != nil {
		b.meter()
	}
	return nil
}

// Receive implements transport.Link.
func (b *Bundle) Receive(frame *wire.Frame) (bool, error) {
	arrived, err := b.subflows[b.receiving.subflow].receive(frame)
	for arrived && frame.Service == wire.ServiceLink {
		if err := b.obey(frame); err != nil {
			return false, err
		}
		arrived, err = b.subflows[b.receiving.subflow].receive(frame)
	}
	if arrived || err != nil {
		b.lentBytes = len(frame.Payload)
		return arrived, err
	}
	// The other subflows carry acknowledgements, and may as well fetch their next frames.
	for index, f := range b.subflows {
		if index != b.receiving.subflow && !f.ended {
			var early wire.Frame
			_, err = f.receive(&early)
			f.ended = errors.Is(err, transport.ErrClosed)
			if err != nil && !f.ended {
				return false, err
			}
		}
	}
	return false, nil
}

// Consume implements transport.Link.
func (b *Bundle) Consume() {
	b.subflows[b.receiving.subflow].consume()
	b.receiving.pass(b.lentBytes)
}

// Reclaim implements transport.Link.
func (b *Bundle) Reclaim() {
	for _, f := range b.subflows {
		f.reclaim()
	}
}

// Notify implements transport.Link.
func (b *Bundle) Notify() {
	if b.news.Load() > 0 {
		b.collectRedials()
	}
	if len(b.subflows) == 1 { // trying the socket costs no more than asking about it
		b.subflows[0].notify()
		return
	}
	count, _ := unix.EpollWait(b.epoll, b.events, 0)
	for _, event := range b.events[:max(count, 0)] {
		if event.Fd == bellID {
			continue
		}
		f := b.subflows[event.Fd]
		f.notify()
		// A subflow that waits for its turn does not read, so it would not notice a dead connection by itself.
		if event.Events&(unix.EPOLLERR|unix.EPOLLHUP) != 0 {
			f.drop()
		}
	}
}

// Arm implements transport.Link.
func (b *Bundle) Arm(wantsRoom bool) bool {
	for _, f := range b.subflows {
		// An acknowledgement may lie behind a frame that was just consumed, where the descriptor will not show it.
		if !f.ended && f.holdsAcknowledgement() {
			return false
		}
	}
	return b.subflows[b.receiving.subflow].idle() && (!wantsRoom || !b.Ready())
}

// WindowBytes implements transport.Link.
func (b *Bundle) WindowBytes() (bytes int) {
	for _, f := range b.subflows[:b.sending.width] {
		bytes += f.windowSizer.windowBytes
	}
	return bytes
}

// Close implements transport.Link.
func (b *Bundle) Close() {
	b.closeRedialers() // all of them first, so that the peer's redial of any subflow is refused
	if b.busy > 0 {
		b.options.Striper.Report(0, -b.busy, time.Now)
	}
	for _, f := range b.subflows {
		f.sayGoodbye()
		f.close()
		buffer.Unmap(f.memory)
		for f.outgoing.Len() > 0 {
			f.retire()
		}
	}
	for _, descriptor := range []int{b.epoll, b.bell} {
		if descriptor >= 0 {
			forkguard.Close(descriptor)
		}
	}
}

func (b *Bundle) closeRedialers() {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	b.closed = true
	for _, redialer := range b.redialers {
		if redialer != nil {
			redialer.close()
		}
	}
}

// Descriptor implements transport.Link.
func (b *Bundle) Descriptor() int { return b.epoll }

// Disarm implements transport.Link.
func (b *Bundle) Disarm() {}

// Polled implements transport.Link.
func (b *Bundle) Polled() bool { return false }

// Encrypted is for transport.Encrypted.
func (b *Bundle) Encrypted() bool { return b.options.Sealed }

// Name implements transport.Link.
func (b *Bundle) Name() string { return "tcp" }
