//go:build rdma

package rdma

import (
	"cmp"
	"errors"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/forkguard"
	"github.com/gradwire/gradwire/core/transport"
)

// Try does all that Connect does without a peer, and undoes it. One port that works is enough.
func Try(options Options) error {
	sources, failure := findSources(netip.Addr{}, options)
	for _, from := range sources {
		pair, err := openPair(from)
		if err == nil {
			pair.close()
			return nil
		}
		failure = cmp.Or(failure, err)
	}
	return failure
}

// Connect is called at both ends of an authenticated TCP connection.
// It takes ownership of socket, unless it returns an UnavailableError.
func Connect(socket *transport.Socket, options Options) (transport.Link, error) {
	l := &link{socket: -1, epoll: -1, layout: plainLayout{}}
	var err error
	l.rails, err = findRails(socket, options)
	if err == nil && options.Sealed {
		err = l.sealWith(socket)
	}
	if err == nil {
		err = l.watch(socket, options.PeerTimeout)
	}
	if err == nil {
		return l, nil
	}
	l.free()
	if _, declined := errors.AsType[*UnavailableError](err); !declined {
		_ = socket.Close()
	}
	return nil, err
}

// watch joins the socket and the completion channels in the one descriptor that a loop sleeps on.
func (l *link) watch(socket *transport.Socket, peerTimeout time.Duration) (err error) {
	if l.socket, err = socket.Detach(); err != nil {
		return err
	}
	// The socket is silent, so this bounds how long its keep-alive probes may go unanswered.
	_ = unix.SetsockoptInt(l.socket, unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(min(peerTimeout.Milliseconds(), 1<<31-1)))
	if l.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return err
	}
	forkguard.Add(l.epoll)
	readable := unix.EpollEvent{Events: unix.EPOLLIN}
	err = unix.EpollCtl(l.epoll, unix.EPOLL_CTL_ADD, l.socket, &readable)
	for _, r := range l.rails {
		err = errors.Join(err, unix.EpollCtl(l.epoll, unix.EPOLL_CTL_ADD, r.pair.signals, &readable))
	}
	return err
}
