package mesh

import (
	"errors"
	"io"
	"log/slog"
	"math/rand/v2"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/handshake"
	"github.com/gradwire/gradwire/core/wire"
)

const patience = 20 * time.Second

type outcome struct {
	incarnation int
	link        transport.Link
	err         error
}

type node struct {
	*Mesh
	outcomes chan outcome
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func listen(t *testing.T, subflows int, peerTimeout time.Duration) node {
	n := node{outcomes: make(chan outcome, 8)}
	settings := config.Config{NumWorkers: 2, Transport: config.TCP, Encryption: config.EncryptEverything, Connections: subflows,
		PeerTimeout: peerTimeout, Token: "token"}
	var err error
	n.Mesh, err = Listen(settings, handshake.JobID{1}, "127.0.0.1", nil, slog.New(slog.DiscardHandler), Hooks{
		Linked: func(_ Route, incarnation int, link transport.Link, err error) {
			n.outcomes <- outcome{incarnation, link, err}
		},
		Failed: func(err error) { t.Error(err) },
	})
	must(t, err)
	t.Cleanup(n.Close)
	n.Contact.Loops = 1
	return n
}

func (n node) start(self int, contacts ...scheduler.Contact) {
	roster := &scheduler.Roster{Contacts: contacts}
	n.Start(self, roster, "")
}

func (n node) outcome(t *testing.T) outcome {
	t.Helper()
	select {
	case got := <-n.outcomes:
		if got.link != nil {
			t.Cleanup(got.link.Close)
		}
		return got
	case <-time.After(patience):
		t.Fatal("Linked was not called")
		return outcome{}
	}
}

func (n node) link(t *testing.T) transport.Link {
	t.Helper()
	got := n.outcome(t)
	must(t, got.err)
	return got.link
}

// proxy returns a contact that leads to n. budget says after how many bytes to cut each direction of a connection.
func proxy(t *testing.T, n node, budget func() int64) scheduler.Contact {
	listener, err := transport.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(listener.Close)
	target := n.Contact.TCP
	listener.Serve(func(err error) { t.Error(err) }, func(near *transport.Socket) {
		defer func() { _ = near.Close() }()
		far, err := transport.Dial(t.Context(), "tcp", target)
		if err != nil {
			return
		}
		defer func() { _ = far.Close() }()
		ended := make(chan struct{}, 2)
		for _, ends := range [][2]net.Conn{{near, far}, {far, near}} {
			go func() {
				_, _ = io.CopyN(ends[0], ends[1], budget())
				ended <- struct{}{}
			}()
		}
		<-ended
	})
	contact := n.Contact
	contact.TCP = listener.Address().String()
	return contact
}

// exchange has each link send count numbered frames, each large enough to move on to the next subflow.
func exchange(count uint64, links ...transport.Link) error {
	sent, received := make([]uint64, len(links)), make([]uint64, len(links))
	descriptors, payload := make([]unix.PollFd, len(links)), make([]byte, 16<<10)
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); _, _ = unix.Poll(descriptors, 1) {
		done := true
		for i, link := range links {
			descriptors[i] = unix.PollFd{Fd: int32(link.Descriptor()), Events: unix.POLLIN}
			for ; sent[i] < count && link.Ready(); sent[i]++ {
				link.Send(&wire.Frame{Header: wire.Header{Service: wire.ServiceLoop, Ticket: sent[i]}, Payload: payload}, nil)
			}
			link.Notify()
			var frame wire.Frame
			arrived, err := link.Receive(&frame)
			if arrived {
				if frame.Ticket != received[i] {
					return errors.New("a frame was lost or repeated")
				}
				received[i]++
				link.Consume()
			}
			if err = errors.Join(err, link.Flush()); err != nil {
				return err
			}
			done = done && received[i] == count
		}
		if done {
			return nil
		}
	}
	return errors.New("the frames did not arrive")
}

func TestALinkIsMadeOnceThoughItsSetUpIsCut(t *testing.T) {
	for seed := range uint64(24) {
		var mutex sync.Mutex
		random, cuts := rand.New(rand.NewPCG(seed, 0)), 16
		budget := func() int64 {
			mutex.Lock()
			defer mutex.Unlock()
			if cuts--; cuts < 0 {
				return 1 << 40
			}
			// A dialer sends about 700 bytes before its first frame, and a listener about 650. The last 50 follow the handshake.
			return []int64{random.Int64N(720), 620 + random.Int64N(100), 1 << 14}[random.IntN(3)]
		}
		a, b := listen(t, 1+int(seed%2), patience), listen(t, 1+int(seed%4), patience)
		contacts := []scheduler.Contact{proxy(t, a, budget), proxy(t, b, budget)}
		a.start(0, contacts...)
		b.start(1, contacts...)
		if seed%3 != 0 {
			a.Connect(Route{Peer: 1})
		}
		if seed%3 != 1 {
			b.Connect(Route{Peer: 0})
		}
		if err := exchange(8, a.link(t), b.link(t)); err != nil || len(a.outcomes)+len(b.outcomes) > 0 {
			t.Fatalf("seed %d: %v, and %d more links", seed, err, len(a.outcomes)+len(b.outcomes))
		}
	}
}

func TestARedialEndsAtOnceForADeadPeerAndInTimeForAnUnreachableOne(t *testing.T) {
	for name, c := range map[string]struct {
		peerTimeout time.Duration
		fate        func(survivor, peer node, peerID int)
		cause       string
	}{
		"banned":         {time.Hour, func(survivor, _ node, id int) { survivor.Ban(id) }, "declared dead"},
		"replaced":       {time.Hour, func(survivor, peer node, id int) { survivor.Replace(id, peer.Contact) }, "taken its place"},
		"never answered": {time.Second, func(_, _ node, _ int) {}, "GRADWIRE_PEER_TIMEOUT"},
	} {
		for self := range 2 {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				var budget atomic.Int64
				budget.Store(1000)
				nodes := []node{listen(t, 1, c.peerTimeout), listen(t, 1, c.peerTimeout)}
				contacts := []scheduler.Contact{proxy(t, nodes[0], budget.Load), proxy(t, nodes[1], budget.Load)}
				nodes[0].start(0, contacts...)
				nodes[1].start(1, contacts...)
				nodes[self].Connect(Route{Peer: 1 - self})
				link, _ := nodes[self].link(t), nodes[1-self].link(t)
				budget.Store(0)
				c.fate(nodes[self], nodes[1-self], 1-self)
				if err := exchange(1, link); err == nil || !strings.Contains(err.Error(), c.cause) {
					t.Errorf("got %v, want %q", err, c.cause)
				}
			})
		}
	}
}

func TestAConnectionThatIsLedToAnotherNodeIsRefused(t *testing.T) {
	a, b, c := listen(t, 1, patience), listen(t, 1, patience), listen(t, 1, patience)
	a.start(0, a.Contact, c.Contact, c.Contact)
	c.start(2, a.Contact, b.Contact, c.Contact)
	if a.Connect(Route{Peer: 1}); !errors.Is(a.outcome(t).err, errRefused) {
		t.Error("node 2 was taken for node 1")
	}
}

func unlimited() int64 { return 1 << 40 }

func TestAPlainLinkTakesNoConnectionThatMayLeaveTheHost(t *testing.T) {
	a, b := listen(t, 1, patience), listen(t, 1, patience)
	a.config.Encryption, b.config.Encryption = config.EncryptBetweenHosts, config.EncryptBetweenHosts
	a.start(0, a.Contact, b.Contact)
	b.start(1, a.Contact, b.Contact)
	a.Connect(Route{Peer: 1})
	must(t, exchange(3, a.link(t), b.link(t)))
	peer, _ := a.present(1)
	r := &remote{process: peer, route: Route{Peer: 1}}
	if _, _, err := a.introduce(t.Context(), r, "tcp", proxy(t, b, unlimited).TCP, introduction{Number: 1}); !errors.Is(err, errRefused) {
		t.Errorf("a redial through a tunnel got %v", err)
	}
}

// Clones of a virtual machine have one host ID, and cannot reach each other's Unix sockets.
func TestACloneIsReachedOverEncryptedTCP(t *testing.T) {
	a, b := listen(t, 1, patience), listen(t, 1, patience)
	a.config.Encryption, b.config.Encryption = config.EncryptBetweenHosts, config.EncryptBetweenHosts
	a.Contact.Unix, b.Contact.Unix = "@gradwire-test-absent-a", "@gradwire-test-absent-b"
	contacts := []scheduler.Contact{a.Contact, proxy(t, b, unlimited)}
	a.start(0, contacts...)
	b.start(1, contacts...)
	a.Connect(Route{Peer: 1})
	near, far := a.link(t), b.link(t)
	if err := exchange(3, near, far); err != nil || !transport.Encrypted(near) || !transport.Encrypted(far) {
		t.Errorf("it is not encrypted, or %v", err)
	}
}

func TestWhichLinksAreEncrypted(t *testing.T) {
	for place, change := range map[string]func(node){
		"this host":    func(node) {},
		"another host": func(n node) { n.Contact.HostID = "another" },
		// Nothing in the roster tells it from this host, and both ends of the connection see loopback.
		"a clone behind a tunnel": func(n node) { n.Contact = proxy(t, n, unlimited) },
	} {
		for encryption, want := range map[config.Encryption]bool{
			config.EncryptNothing: false, config.EncryptBetweenHosts: place != "this host", config.EncryptEverything: true,
		} {
			a, b := listen(t, 0, patience), listen(t, 0, patience)
			a.config.Encryption, b.config.Encryption = encryption, encryption
			change(a)
			a.start(0, a.Contact, b.Contact)
			b.start(1, a.Contact, b.Contact)
			b.Connect(Route{Peer: 0})
			near, far := a.link(t), b.link(t)
			if err := exchange(3, near, far); err != nil || transport.Encrypted(near) != want || transport.Encrypted(far) != want {
				t.Errorf("%q to %s: want %v; %v", encryption, place, want, err)
			}
		}
	}
}

func TestAClosedPortIsADeath(t *testing.T) {
	a, b := listen(t, 1, time.Hour), listen(t, 1, time.Hour)
	a.start(0, a.Contact, b.Contact)
	b.Close()
	a.Connect(Route{Peer: 1})
	if err := a.outcome(t).err; !errors.Is(err, unix.ECONNREFUSED) {
		t.Error(err)
	}
}

func TestOnlyThePresentIncarnationIsLinked(t *testing.T) {
	survivor, banned, older, newer := listen(t, 1, patience), listen(t, 1, patience), listen(t, 1, patience), listen(t, 1, patience)
	newer.Contact.Incarnation = 1
	survivor.start(0, survivor.Contact, banned.Contact)
	for _, n := range []node{banned, older, newer} {
		n.start(1, survivor.Contact, n.Contact)
	}
	requireRefusal := func(n node) {
		if n.Connect(Route{Peer: 0}); !errors.Is(n.outcome(t).err, errRefused) {
			t.Error("a dead incarnation was not refused")
		}
	}
	survivor.Ban(1)
	requireRefusal(banned)
	newer.Connect(Route{Peer: 0})
	if time.Sleep(50 * time.Millisecond); len(newer.outcomes) > 0 {
		t.Fatal("the replacement did not wait to be announced")
	}
	survivor.Replace(1, newer.Contact)
	got := survivor.outcome(t)
	if must(t, got.err); got.incarnation != 1 {
		t.Errorf("incarnation %d was linked", got.incarnation)
	}
	requireRefusal(older)
	must(t, exchange(3, got.link, newer.link(t)))
}
