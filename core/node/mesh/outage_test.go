package mesh

import (
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

// cutOff has the kernel drop, or pass again, every packet to the nodes' ports and from them.
func cutOff(cut bool, nodes ...node) {
	theirs := func(address unix.Sockaddr, _ error) bool {
		inet, ok := address.(*unix.SockaddrInet4)
		return ok && slices.ContainsFunc(nodes, func(n node) bool { return int(netip.MustParseAddrPort(n.Contact.TCP).Port()) == inet.Port })
	}
	entries, _ := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		switch socket, _ := strconv.Atoi(entry.Name()); {
		case !theirs(unix.Getsockname(socket)) && !theirs(unix.Getpeername(socket)):
		case cut:
			dropAll := &unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET}}
			_ = unix.SetsockoptSockFprog(socket, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, dropAll)
		default:
			_ = unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_DETACH_FILTER, 0)
		}
	}
}

// serve drives a link that expects no frame, until it fails or the time is up.
func serve(link transport.Link, duration time.Duration) (err error) {
	for end := time.Now().Add(duration); err == nil && time.Now().Before(end); time.Sleep(10 * time.Millisecond) {
		link.Notify()
		if _, err = link.Receive(new(wire.Frame)); err == nil {
			err = link.Flush()
		}
	}
	return err
}

func TestOutages(t *testing.T) {
	pair := func(t *testing.T, peerTimeout time.Duration) (a, b node) {
		a, b = listen(t, 1, peerTimeout), listen(t, 1, peerTimeout)
		a.start(0, a.Contact, b.Contact)
		b.start(1, a.Contact, b.Contact)
		return a, b
	}
	requireTimeout := func(t *testing.T, err error) {
		if err == nil || !strings.Contains(err.Error(), "GRADWIRE_PEER_TIMEOUT") {
			t.Errorf("got %v, want a timeout", err)
		}
	}
	cases := map[string]func(*testing.T){
		"an idle link fails at both ends": func(t *testing.T) {
			a, b := pair(t, time.Second)
			a.Connect(Route{Peer: 1})
			near, far := a.link(t), b.link(t)
			cutOff(true, a, b)
			requireTimeout(t, serve(near, patience))
			requireTimeout(t, serve(far, patience))
		},
		"a first use fails": func(t *testing.T) {
			a, b := pair(t, time.Second)
			cutOff(true, a, b)
			a.Connect(Route{Peer: 1})
			b.Connect(Route{Peer: 0})
			requireTimeout(t, a.outcome(t).err)
			requireTimeout(t, b.outcome(t).err)
		},
		"a short one heals": func(t *testing.T) {
			a, b := pair(t, 10*time.Second)
			a.Connect(Route{Peer: 1})
			near, far := a.link(t), b.link(t)
			cutOff(true, a, b)
			time.AfterFunc(2*time.Second, func() { cutOff(false, a, b) })
			must(t, exchange(40, near, far))
		},
		"an idle link is not one": func(t *testing.T) {
			a, b := pair(t, time.Second)
			a.Connect(Route{Peer: 1})
			near, far := a.link(t), b.link(t)
			must(t, serve(near, 3*time.Second))
			must(t, exchange(1, near, far))
		},
		"a peer that does not read is not one": func(t *testing.T) {
			a, b := pair(t, time.Second)
			a.Connect(Route{Peer: 1})
			near, _ := a.link(t), b.link(t)
			b.Close() // so that any redial would fail the link
			for near.Ready() {
				near.Send(&wire.Frame{Header: wire.Header{Service: wire.ServiceLoop}, Payload: make([]byte, wire.MaxPayloadBytes)}, nil)
			}
			must(t, serve(near, 4*time.Second))
		},
	}
	// They only sleep, so all run at once however few cores there are.
	done := make(chan bool)
	for name, test := range cases {
		go func() { done <- t.Run(name, test) }()
	}
	for range cases {
		<-done
	}
}
