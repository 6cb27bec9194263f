package transport_test

import (
	"context"
	"testing"

	"github.com/gradwire/gradwire/core/arena"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/inproc"
	"github.com/gradwire/gradwire/core/transport/loopback"
)

type linkKind struct {
	name    string
	connect func(*testing.T) (a, b transport.Link)
	// remote is false for a link whose two ends are one object.
	remote bool
}

// transports lists what the suite runs on. To add one, give a function that returns the two ends of a new link.
var transports = []linkKind{
	{"tcp", network{subflows: 1}.connect, true},
	{"tcp with small socket buffers", network{subflows: 1, sendBufferBytes: 70 << 10}.connect, true},
	{"tcp over 3 connections", network{subflows: 3}.connect, true},
	{"sealed tcp with small socket buffers", network{subflows: 1, sealed: true, sendBufferBytes: 70 << 10}.connect, true},
	{"sealed tcp over 3 connections", network{subflows: 3, sealed: true}.connect, true},
	{"shm", sharing{}.connect, true},
	{"shm with a full arena", sharing{options: arena.Options{MaxBytes: 1 << 20}}.connect, true},
	{"shm from the arena", sharing{moves: true}.connect, true},
	{"inproc", connectInProcess, true},
	{"loopback", func(*testing.T) (a, b transport.Link) { link := new(loopback.Link); return link, link }, false},
}

var dropping = []linkKind{
	{"tcp that keeps dropping", network{subflows: 1, seed: 1, cutWithin: 2 << 20}.connect, true},
	{"sealed tcp over 3 connections that keep dropping", network{subflows: 3, sealed: true, seed: 2, cutWithin: 2 << 20}.connect, true},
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
	// Not the test's context: a link may still be redialing between the end of that and its own Close.
	dialed, err = transport.Dial(context.Background(), network, listener.Address().String())
	must(t, err)
	return dialed, <-arrivals
}

func connectInProcess(t *testing.T) (a, b transport.Link) {
	a, b, err := inproc.Pair()
	must(t, err)
	return a, b
}
