package transport_test

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/loopback"
	"github.com/gradwire/gradwire/core/transport/shm"
	"github.com/gradwire/gradwire/core/transport/tcp"
)

// transports lists what the suite runs on. To add one, give a function that returns the two ends of a new link.
var transports = []struct {
	name    string
	connect func(*testing.T) (a, b transport.Link)
	// remote is false for a link whose two ends are one object.
	remote bool
}{
	{"tcp", connectTCP(0), true},
	{"tcp with small socket buffers", connectTCP(70 << 10), true},
	{"tcp over 3 connections", connectBundle, true},
	{"shm", connectShared(shm.MaxRingBytes), true},
	{"shm with small rings", connectShared(shm.MinRingBytes), true},
	{"loopback", func(*testing.T) (a, b transport.Link) { link := new(loopback.Link); return link, link }, false},
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func sockets(t *testing.T, network string) (dialed, accepted *transport.Socket) {
	address := "127.0.0.1:0"
	if network == "unix" {
		address = "" // the kernel picks an abstract name
	}
	listener, err := transport.Listen(network, address)
	must(t, err)
	defer listener.Close()
	arrivals := make(chan *transport.Socket, 1)
	listener.Serve(func(err error) { t.Error(err) }, func(socket *transport.Socket) { arrivals <- socket })
	dialed, err = transport.Dial(t.Context(), network, listener.Address().String())
	must(t, err)
	return dialed, <-arrivals
}

// connectTCP can shrink the send buffers, which cuts writes at arbitrary places.
func connectTCP(sendBufferBytes int) func(*testing.T) (a, b transport.Link) {
	return func(t *testing.T) (a, b transport.Link) {
		open := func(socket *transport.Socket) transport.Link {
			link, err := tcp.New(socket, time.Minute)
			must(t, err)
			if sendBufferBytes > 0 {
				must(t, unix.SetsockoptInt(link.Descriptor(), unix.SOL_SOCKET, unix.SO_SNDBUF, sendBufferBytes))
			}
			return link
		}
		dialed, accepted := sockets(t, "tcp")
		return open(dialed), open(accepted)
	}
}

func connectBundle(t *testing.T) (a, b transport.Link) {
	var near, far []*transport.Socket
	for range 3 {
		dialed, accepted := sockets(t, "tcp")
		near, far = append(near, dialed), append(far, accepted)
	}
	a, err := tcp.Join(near, time.Minute)
	must(t, err)
	b, err = tcp.Join(far, time.Minute)
	must(t, err)
	return a, b
}

func connectShared(ringBytes int) func(*testing.T) (a, b transport.Link) {
	return func(t *testing.T) (a, b transport.Link) {
		dialed, accepted := sockets(t, "unix")
		segment, err := shm.Reserve(ringBytes)
		must(t, err)
		outcome := make(chan error)
		go func() {
			var err error
			b, err = shm.Accept(accepted)
			outcome <- err
		}()
		a, err = shm.Offer(dialed, segment)
		must(t, err)
		must(t, <-outcome)
		return a, b
	}
}
