package transport_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/seal"
	"github.com/gradwire/gradwire/core/transport/tcp"
)

// A network is what lies between the ends of a TCP link.
type network struct {
	subflows int
	// Small send buffers cut writes at arbitrary places.
	sendBufferBytes int
	// If cutWithin is set, each connection is cut after a random number of bytes, which may be very few.
	cutWithin int
	seed      uint64
	sealed    bool
	stripers  [2]*fickle
	// onlyOne refuses every subflow but the first.
	onlyOne bool
	// tap sees, and may change, each piece that the first end sends after a connection's handshake.
	tap func(connection, offset int, piece []byte)
}

// A path joins two ends across a network, as the mesh does.
type path struct {
	network
	t *testing.T

	mutex                 sync.Mutex
	random                *rand.Rand
	ends                  [2]*tcp.Bundle
	over                  bool
	dials, connections    int
	reconnections, opened atomic.Int32
}

func (n network) connect(t *testing.T) (a, b transport.Link) {
	p := n.open(t)
	return p.ends[0], p.ends[1]
}

func (n network) open(t *testing.T) *path {
	p := &path{network: n, t: t, random: rand.New(rand.NewPCG(n.seed, 0))}
	t.Cleanup(func() { p.locked(func() { p.over = true }) })
	p.locked(func() {
		near, far := p.connection(0)
		for side, socket := range []*transport.Socket{near, far} {
			options := withoutRedial(t)
			options.Subflows, options.Leads, options.Reconnected = n.subflows, side == 0, func() { p.reconnections.Add(1) }
			options.Sealed = n.sealed
			if n.stripers[side] != nil {
				options.Striper = n.stripers[side]
			}
			options.Redial = func(_ context.Context, subflow int, number uint32) (*transport.Socket, error) {
				return p.redial(1-side, subflow, number)
			}
			var err error
			p.ends[side], err = tcp.Join(socket, options)
			must(t, err)
		}
	})
	// Tests count descriptors, so the further subflows must be there.
	for n.cutWithin == 0 && int(p.opened.Load()) < n.subflows-1 {
		time.Sleep(time.Millisecond)
	}
	if n.cutWithin == 0 && n.subflows > 1 {
		a, b := &end{link: p.ends[0]}, &end{link: p.ends[1]}
		for sleep(quiet, a, b) == nil {
			must(t, errors.Join(a.step(), b.step()))
		}
	}
	return p
}

func withoutRedial(t testing.TB) tcp.Options {
	return tcp.Options{
		Subflows: 1, Leads: true, PeerTimeout: time.Minute, Failed: func(err error) { t.Error(err) },
		Redial: func(context.Context, int, uint32) (*transport.Socket, error) { return nil, transport.ErrClosed },
	}
}

func (p *path) locked(work func()) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	work()
}

func (p *path) redial(callee, subflow int, number uint32) (*transport.Socket, error) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if p.dials++; p.over || p.onlyOne && subflow > 0 || !p.ends[callee].Resumable(subflow) {
		return nil, transport.ErrClosed
	}
	near, far := p.connection(1 - callee)
	p.ends[callee].Resume(far, subflow, number)
	p.opened.Add(int32(callee))
	if p.cutWithin > 0 && p.random.IntN(8) == 0 {
		return nil, errors.Join(errors.New("the answer was lost"), near.Close())
	}
	return near, nil
}

// connection makes one that the given end has dialed.
func (p *path) connection(caller int) (near, far *transport.Socket) {
	near, far = sockets(p.t, "tcp")
	if p.sendBufferBytes > 0 {
		for _, socket := range []*transport.Socket{near, far} {
			must(p.t, socket.Conn.(*net.TCPConn).SetWriteBuffer(p.sendBufferBytes))
		}
	}
	if p.sealed {
		secure(p.t, near, far)
	}
	if p.cutWithin == 0 && p.tap == nil {
		return near, far
	}
	// The relay comes between the ends only now, so that it cuts no handshake.
	left := far
	right, far := sockets(p.t, "tcp")
	far.Secure(left)
	for sender, ends := range [][2]*transport.Socket{{left, right}, {right, left}} {
		budget, through := math.MaxInt, &tapped{to: ends[1].Conn, connection: p.connections}
		if p.cutWithin > 0 {
			budget = p.random.IntN(p.cutWithin>>(p.random.IntN(4)*p.random.IntN(7)) + 1)
		}
		if sender == caller {
			through.tap = p.tap
		}
		go relay(ends[0], ends[1], through, budget, p.random.IntN(2) == 0)
	}
	p.connections++
	return near, far
}

type tapped struct {
	to                 io.Writer
	tap                func(connection, offset int, piece []byte)
	connection, offset int
}

func (w *tapped) Write(piece []byte) (int, error) {
	if w.tap != nil {
		w.tap(w.connection, w.offset, piece)
	}
	w.offset += len(piece)
	return w.to.Write(piece)
}

// relay passes on some bytes, then closes or resets both connections.
func relay(from, to *transport.Socket, through io.Writer, budget int, reset bool) {
	_, _ = io.CopyN(through, from.Conn, int64(budget))
	for _, socket := range []*transport.Socket{from, to} {
		if reset {
			_ = socket.Conn.(*net.TCPConn).SetLinger(0)
		}
		_ = socket.Close()
	}
}

func TestEveryFrameArrivesOnceWhereverConnectionsAreCut(t *testing.T) {
	for seed := range uint64(12) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			// Small frames and early cuts put many of the cuts inside headers, greetings and acknowledgements.
			cutWithin, shapes := 1<<20, randomShapes(seed, 300)
			if seed%2 == 0 {
				cutWithin = 100 << 10
				for i := range shapes {
					shapes[i].metaBytes, shapes[i].payloadBytes = shapes[i].metaBytes%100, shapes[i].payloadBytes%20000
				}
			}
			sealed := seed%4 >= 2
			if sealed { // only whole records get through
				cutWithin = max(cutWithin, 4*seal.MaxRecordBytes)
			}
			p := network{subflows: 1 + int(seed%3), seed: seed, cutWithin: cutWithin, sealed: sealed}.open(t)
			a, b := &end{link: p.ends[0]}, &end{link: p.ends[1]}
			defer a.close()
			defer b.close()
			a.plan(b, shapes...)
			b.plan(a, shapes[:100*(seed%4)]...)
			concurrently(t, a, b, func(e *end) error { return finish(e) })
			a.requireReleased(t)
			b.requireReleased(t)
			if p.reconnections.Load() == 0 {
				t.Error("no connection was cut")
			}
		})
	}
}

func TestAnOrderlyCloseIsNotRedialed(t *testing.T) {
	p := network{subflows: 1, sealed: true}.open(t)
	a, b := &end{link: p.ends[0]}, &end{link: p.ends[1]}
	defer a.close()
	// A keeper that looks before the goodbye has been read redials, harmlessly. Each looks once as it starts.
	time.Sleep(4 * quiet)
	b.close()
	if err := a.drain(); !errors.Is(err, transport.ErrClosed) {
		t.Error(err)
	}
	time.Sleep(quiet)
	p.locked(func() {
		if p.dials > 0 {
			t.Errorf("%d dials followed", p.dials)
		}
	})
}
