//go:build rdma

package rdma

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/forkguard"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

const (
	longestProbe   = 5 * time.Second
	maxReasonBytes = 4 << 10
)

// Try does all that Connect does without a peer, and undoes it.
func Try(options Options) error {
	pair, err := openFrom(netip.Addr{}, options)
	if err == nil {
		pair.close()
	}
	return err
}

func openFrom(jobAddress netip.Addr, options Options) (*pair, error) {
	ports, err := usablePorts(listPorts(sysfs), options.Device)
	if err != nil {
		return nil, err
	}
	from, err := chooseSource(sysfs, ports, options.Device, jobAddress, interfaceOf(jobAddress))
	if err != nil {
		return nil, err
	}
	return openPair(from)
}

func interfaceOf(wanted netip.Addr) string {
	interfaces, _ := net.Interfaces()
	for _, candidate := range interfaces {
		addresses, _ := candidate.Addrs()
		for _, address := range addresses {
			if network, ok := address.(*net.IPNet); ok && network.IP.Equal(wanted.AsSlice()) {
				return candidate.Name
			}
		}
	}
	return ""
}

// Connect is called at both ends of an authenticated TCP connection.
// It takes ownership of socket, unless it returns an UnavailableError.
func Connect(socket *transport.Socket, options Options) (transport.Link, error) {
	l := &link{socket: -1, epoll: -1}
	err := l.negotiate(socket, options)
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

// negotiate has three steps, and after each the ends tell each other how it went, so they give up together.
// The last is a real write: two hosts may each have a working port and share no fabric.
func (l *link) negotiate(socket *transport.Socket, options Options) (err error) {
	var own endpoint
	if l.pair, err = openFrom(socket.LocalAddr().(*net.TCPAddr).AddrPort().Addr(), options); err == nil {
		own = l.pair.own
	}
	peer, err := agree(socket, options, own, err)
	if err != nil {
		return err
	}
	if _, err = agree(socket, options, own, l.pair.connect(peer, options.PeerTimeout)); err != nil {
		return err
	}
	l.post()
	if err = l.settle(min(options.PeerTimeout/2, longestProbe)); err != nil {
		err = l.pair.unreachable(err)
	}
	_, err = agree(socket, options, own, err)
	return err
}

// outcome is one end's account of a step. It travels as JSON, after its length in 16 bits.
type outcome struct {
	Endpoint endpoint `json:"endpoint"`
	Failure  string   `json:"failure,omitempty"`
}

func agree(socket *transport.Socket, options Options, own endpoint, failure error) (endpoint, error) {
	ours := outcome{Endpoint: own}
	if failure != nil {
		ours.Failure = fmt.Sprintf("%.*s", maxReasonBytes, failure)
	}
	_ = socket.SetDeadline(time.Now().Add(options.PeerTimeout))
	theirs, err := exchange(socket, ours)
	switch {
	case err != nil:
		return endpoint{}, fmt.Errorf("setting up RDMA: %w", err)
	case failure != nil:
		return endpoint{}, &UnavailableError{failure}
	case theirs.Failure != "":
		return endpoint{}, &UnavailableError{fmt.Errorf("the peer reports: %s", theirs.Failure)}
	}
	return theirs.Endpoint, nil
}

func exchange(socket io.ReadWriter, ours outcome) (theirs outcome, err error) {
	encoded, err := json.Marshal(ours)
	if err != nil {
		return theirs, err
	}
	length := uint16(len(encoded))
	if _, err = socket.Write(append(binary.LittleEndian.AppendUint16(nil, length), encoded...)); err != nil {
		return theirs, err
	}
	if err = binary.Read(socket, binary.LittleEndian, &length); err != nil {
		return theirs, err
	}
	encoded = make([]byte, length)
	if _, err = io.ReadFull(socket, encoded); err != nil {
		return theirs, err
	}
	if err = json.Unmarshal(encoded, &theirs); err != nil {
		return theirs, wire.Malformed("%v", err)
	}
	return theirs, nil
}

// watch joins the socket and the completion channel in the one descriptor that an engine sleeps on.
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
	return errors.Join(unix.EpollCtl(l.epoll, unix.EPOLL_CTL_ADD, l.socket, &readable),
		unix.EpollCtl(l.epoll, unix.EPOLL_CTL_ADD, l.pair.signals, &readable))
}
