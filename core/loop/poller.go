package loop

import (
	"math"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/forkguard"
	"github.com/gradwire/gradwire/core/base/status"
)

const interruptID = -1

// poller is a level-triggered epoll set of the links' descriptors, each tagged with its peer's key.
type poller struct {
	epoll, interruption int
	interrupted         bool
	events              [64]unix.EpollEvent
}

func newPoller() (*poller, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, outOfDescriptors(err)
	}
	interruption, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		_ = unix.Close(epoll)
		return nil, outOfDescriptors(err)
	}
	forkguard.Add(epoll)
	forkguard.Add(interruption)
	p := &poller{epoll: epoll, interruption: interruption}
	if err := p.control(unix.EPOLL_CTL_ADD, interruption, interruptID); err != nil {
		p.close()
		return nil, outOfDescriptors(err)
	}
	return p, nil
}

func outOfDescriptors(err error) error {
	return status.Errorf(status.Resource, "cannot start a loop: %v; raise the limit on open files (ulimit -n)", err)
}

func (p *poller) control(operation, descriptor int, tag peerKey) error {
	event := unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(tag)}
	return unix.EpollCtl(p.epoll, operation, descriptor, &event)
}

// wait blocks until something is ready, and takes nothing. It alone needs no lock.
func (p *poller) wait(timeout time.Duration) {
	milliseconds := -1
	if timeout >= 0 {
		milliseconds = int(min(timeout.Milliseconds()+1, math.MaxInt32))
	}
	var event [1]unix.EpollEvent
	_, _ = unix.EpollWait(p.epoll, event[:], milliseconds)
}

// collect notifies the links that are ready, without blocking.
func (p *poller) collect(peers map[peerKey]*Peer) {
	count, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(p.epoll),
		uintptr(unsafe.Pointer(&p.events[0])), uintptr(len(p.events)), 0, 0, 0)
	if errno != 0 {
		return
	}
	for _, event := range p.events[:count] {
		if event.Fd == interruptID {
			var counter [8]byte
			_, _ = unix.Read(p.interruption, counter[:])
			p.interrupted = false
		} else if peer := peers[peerKey(event.Fd)]; peer != nil && peer.link != nil {
			peer.link.Notify()
		}
	}
}

var one = [8]byte{1}

// interrupt ends every wait until the next collect.
func (p *poller) interrupt() {
	if !p.interrupted {
		p.interrupted = true
		_, _ = unix.Write(p.interruption, one[:])
	}
}

func (p *poller) close() {
	forkguard.Close(p.epoll)
	forkguard.Close(p.interruption)
}
