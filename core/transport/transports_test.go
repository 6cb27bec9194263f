package transport_test

import (
	"testing"

	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/loopback"
	"github.com/gradwire/gradwire/core/transport/shm"
)

type linkKind struct {
	name    string
	connect func(*testing.T) (a, b transport.Link)
	// remote is false for a link whose two ends are one object.
	remote bool
}

// transports lists what the suite runs on. To add one, give a function that returns the two ends of a new link.
var transports = []linkKind{
	{"tcp", network{lanes: 1}.connect, true},
	{"tcp with small socket buffers", network{lanes: 1, sendBufferBytes: 70 << 10}.connect, true},
	{"tcp over 3 connections", network{lanes: 3}.connect, true},
	{"shm", connectShared(shm.MaxRingBytes), true},
	{"shm with small rings", connectShared(shm.MinRingBytes), true},
	{"loopback", func(*testing.T) (a, b transport.Link) { link := new(loopback.Link); return link, link }, false},
}

var dropping = []linkKind{
	{"tcp that keeps dropping", network{lanes: 1, seed: 1, cutWithin: 2 << 20}.connect, true},
	{"tcp over 3 connections that keep dropping", network{lanes: 3, seed: 2, cutWithin: 2 << 20}.connect, true},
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
