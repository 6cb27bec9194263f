package control

import (
	"io"
	"log/slog"
	"math"
	"math/rand/v2"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/transport"
)

// Patience is how long a test waits for what must happen.
const Patience = 20 * time.Second

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// Check ends the test on an error.
func Check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Patience); !holds(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("still waiting for %s", what)
		}
	}
}

func listen(t *testing.T, handle func(*transport.Socket)) *transport.Listener {
	listener, err := transport.Listen("tcp", "127.0.0.1:0")
	Check(t, err)
	t.Cleanup(listener.Close)
	listener.Serve(func(err error) { t.Error(err) }, handle)
	return listener
}

// Proxy forwards loopback connections, and breaks them.
type Proxy struct {
	*transport.Listener
	// Cuts counts the connections that ran out of their allowance.
	Cuts atomic.Int64

	mutex     sync.Mutex
	target    string
	random    *rand.Rand
	mostBytes int64
	severed   bool
	flips     bool // the last bit of each write
	epoch     int  // a connection of an earlier one loses all its bytes, and never learns
	conns     []net.Conn
}

// handshakeBytes is a little less than either end sends in a handshake, so a few cuts fall within one.
const handshakeBytes = 600

// NewProxy cuts each connection after a random number of further bytes either way, below mostBytes unless that is 0.
func NewProxy(t *testing.T, target string, seed uint64, mostBytes int64) *Proxy {
	p := &Proxy{target: target, random: rand.New(rand.NewPCG(seed, 0)), mostBytes: mostBytes}
	t.Cleanup(p.drop)
	p.Listener = listen(t, p.forward)
	return p
}

func (p *Proxy) change(change func()) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	change()
}

func (p *Proxy) drop() {
	p.change(func() {
		for _, conn := range p.conns {
			_ = conn.Close()
		}
		p.conns = nil
	})
}

// sever silences the connections that exist for good, and hangs up on new ones until reconnect.
func (p *Proxy) sever()     { p.change(func() { p.severed = true; p.epoch++ }) }
func (p *Proxy) reconnect() { p.change(func() { p.severed = false }) }

func (p *Proxy) forward(socket *transport.Socket) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if p.severed {
		_ = socket.Close()
		return
	}
	far, err := net.Dial("tcp", p.target)
	if err != nil {
		_ = socket.Close()
		return
	}
	p.conns = append(p.conns, socket, far)
	if p.random.IntN(2) == 0 { // a reset in place of an orderly end
		_, _ = socket.Conn.(*net.TCPConn).SetLinger(0), far.(*net.TCPConn).SetLinger(0)
	}
	for _, ends := range [][2]net.Conn{{socket, far}, {far, socket}} {
		allowance := int64(math.MaxInt64)
		if p.mostBytes > 0 {
			allowance = handshakeBytes + p.random.Int64N(p.mostBytes)
		}
		go p.pump(lossyWriter{p, p.epoch, ends[0]}, ends[1], allowance)
	}
}

func (p *Proxy) pump(to lossyWriter, from net.Conn, allowance int64) {
	if _, err := io.CopyN(to, from, allowance); err == nil {
		p.Cuts.Add(1)
	}
	if _ = from.Close(); to.works() {
		_ = to.conn.Close()
	}
}

type lossyWriter struct {
	proxy *Proxy
	epoch int
	conn  net.Conn
}

func (w lossyWriter) works() (works bool) {
	w.proxy.change(func() { works = w.epoch == w.proxy.epoch })
	return works
}

func (w lossyWriter) Write(data []byte) (int, error) {
	if !w.works() {
		return len(data), nil
	}
	w.proxy.change(func() {
		if w.proxy.flips {
			data[len(data)-1] ^= 1
		}
	})
	return w.conn.Write(data)
}

func settingsAt(address string, peerTimeout time.Duration) config.Config {
	return config.Config{
		Role: config.Scheduler, NumWorkers: 2, Rendezvous: config.Rendezvous{Address: address},
		Token: "the tests' own token", PeerTimeout: peerTimeout,
	}
}

// serve starts the scheduler of two workers.
func serve(t *testing.T, peerTimeout time.Duration) *Service {
	service, err := Serve(settingsAt("127.0.0.1:0", peerTimeout), config.Unset, slog.New(slog.DiscardHandler))
	Check(t, err)
	t.Cleanup(func() { _ = service.Close() })
	return service
}

// dialAt tries until a connection survives the proxy, as a joining node does.
func dialAt(t *testing.T, address string, peerTimeout time.Duration) (connection *Connection) {
	eventually(t, "a session", func() bool {
		connection, _ = Dial(t.Context(), settingsAt(address, peerTimeout))
		return connection != nil
	})
	t.Cleanup(connection.Close)
	return connection
}

func expect(t *testing.T, channel *Channel, kind scheduler.Kind) scheduler.Message {
	t.Helper()
	defer time.AfterFunc(Patience, channel.Close).Stop()
	for {
		message, err := channel.Receive()
		if Check(t, err); message.Kind == kind {
			return message
		}
	}
}

func expectFailure(t *testing.T, channel *Channel, words string) (err error) {
	t.Helper()
	defer time.AfterFunc(Patience, func() { channel.fail(io.ErrNoProgress) }).Stop()
	for err == nil {
		_, err = channel.Receive()
	}
	if !strings.Contains(err.Error(), words) {
		t.Fatalf("got %q, want %q", err, words)
	}
	return err
}

// kill ends a channel as the death of its process would, with no farewell.
func kill(channel *Channel) {
	channel.mutex.Lock()
	defer channel.mutex.Unlock()
	channel.hangUp()
	channel.failLocked(errHungUp)
}

// duo is a formed job. Rank 1 reaches the scheduler through the proxy.
type duo struct {
	service         *Service
	proxy           *Proxy
	witness, victim *Channel
	dataPort        *transport.Listener // the victim's
}

func formDuo(t *testing.T, peerTimeout time.Duration, advertise bool) duo {
	d := duo{service: serve(t, peerTimeout), dataPort: listen(t, func(socket *transport.Socket) { _ = socket.Close() })}
	d.proxy = NewProxy(t, d.service.Rendezvous.Address, 0, 0)
	d.witness = dialAt(t, d.service.Rendezvous.Address, peerTimeout).Channel
	d.victim = dialAt(t, d.proxy.Address().String(), peerTimeout).Channel
	var contact scheduler.Contact
	if advertise {
		contact.TCP = d.dataPort.Address().String()
	}
	d.witness.Send(application(0, scheduler.Contact{}))
	d.victim.Send(application(1, contact))
	expect(t, d.witness, scheduler.Welcome)
	expect(t, d.victim, scheduler.Welcome)
	return d
}

func application(rank int, contact scheduler.Contact) scheduler.Message {
	return scheduler.Message{Kind: scheduler.Join, Application: &scheduler.Application{Rank: rank, Size: scheduler.Size{Workers: 2}, Contact: contact}}
}

func (d duo) passBarrier(t *testing.T) {
	t.Helper()
	for _, channel := range []*Channel{d.witness, d.victim} {
		channel.Send(scheduler.Message{Kind: scheduler.Open, Group: 1, Spec: &scheduler.GroupSpec{Members: []int{0, 1}}})
		channel.Send(scheduler.Message{Kind: scheduler.Arrive, Group: 1})
	}
	expect(t, d.witness, scheduler.Passed)
	expect(t, d.victim, scheduler.Passed)
}

func (d duo) expectLoss(t *testing.T, words string) {
	t.Helper()
	if lost := expect(t, d.witness, scheduler.Lost); lost.Node != 1 || !strings.Contains(lost.Failure.Message, words) {
		t.Fatalf("got %v, want rank 1 and %q", lost.Failure, words)
	}
}
