package sim

import (
	"bytes"
	"errors"
	"time"

	"github.com/gradwire/gradwire/core/node/mesh"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

var errUnreachable = errors.New("it could not be reached")

// path is one direction of a connection. It keeps order, and races every other path.
type path struct {
	from, to *process
	slowest  time.Duration
	queue    []func()
	stalled  int // deliveries that are due
	// timedOut, if set, tells the receiver that an outage has lasted too long.
	timedOut func()
}

func newPath(from, to *process) *path {
	const ms = time.Millisecond
	p := &path{from: from, to: to, slowest: pick(from.world, ms, 5*ms, 5*ms, 20*ms, 100*ms)}
	from.paths = append(from.paths, p)
	return p
}

func (p *path) send(arrive func()) {
	if !p.from.crashed {
		p.queue = append(p.queue, arrive)
		p.from.schedule(p.from.upTo(p.slowest), p.deliver)
	}
}

// hangUp may lose the last things that were sent. The receiver then learns that the connection has ended.
func (p *path) hangUp(lossy bool, ended func()) {
	if lossy {
		p.queue = p.queue[:p.from.IntN(len(p.queue)+1)]
	}
	p.queue = append(p.queue, ended)
	p.from.schedule(p.from.upTo(p.slowest), p.deliver)
}

func (p *path) deliver() {
	switch {
	case len(p.queue) == 0:
	case p.to.frozen || p.to.cutFrom[p.from]:
		p.stalled++
	default:
		arrive := p.queue[0]
		p.queue = p.queue[1:]
		p.to.run(arrive)
		p.to.countDelivery()
	}
}

// sentFrame borrows its payload until the sender learns that it was consumed, so that an early reuse shows.
type sentFrame struct {
	wire.Frame
	lender transport.Lender
}

func (f *sentFrame) release() {
	if f.lender != nil {
		f.lender.Release()
		f.lender = nil
	}
}

// link is one end of a transport.Link.
type link struct {
	peer    *link
	route   mesh.Route
	out     *path
	window  int          // in frames
	sent    []*sentFrame // whose credit is yet to be taken back
	credits int          // that have arrived for those
	inbox   []*sentFrame
	failure error
}

func newLinks(a, b *process, route mesh.Route) (near, far *link) {
	near = &link{route: route, out: newPath(a, b), window: pick(a.world, 1, 4, 64, 64)}
	far = &link{route: mesh.Route{From: route.To, Peer: a.id, To: route.From}, out: newPath(b, a), window: near.window, peer: near}
	near.peer = far
	near.out.timedOut = func() { far.failure = errUnreachable }
	far.out.timedOut = func() { near.failure = errUnreachable }
	return near, far
}

func (l *link) Ready() bool { return len(l.sent)-l.credits < l.window }

func (l *link) Send(frame *wire.Frame, lender transport.Lender) {
	sent := &sentFrame{wire.Frame{Header: frame.Header, Meta: bytes.Clone(frame.Meta), Payload: frame.Payload}, lender}
	if lender == nil {
		sent.Payload = bytes.Clone(frame.Payload)
	}
	l.sent = append(l.sent, sent)
	l.out.send(func() { l.peer.inbox = append(l.peer.inbox, sent) })
}

func (l *link) Flush() error {
	for ; l.credits > 0; l.credits-- {
		l.sent[0].release()
		l.sent = l.sent[1:]
	}
	return nil
}

func (l *link) Receive(frame *wire.Frame) (bool, error) {
	if len(l.inbox) == 0 {
		return false, l.failure
	}
	*frame = l.inbox[0].Frame
	if self := l.out.from; self.transcript != nil {
		self.log("%v loop %d gets from %v loop %d: %+v and %d bytes", self, l.route.From, l.out.to, l.route.To, frame.Header, len(frame.Payload))
	}
	return true, nil
}

func (l *link) Consume() {
	l.inbox = l.inbox[1:]
	l.out.send(func() { l.peer.credits++ })
}

func (l *link) Reclaim() {
	for _, sent := range l.sent {
		if sent.lender != nil {
			sent.Payload = bytes.Clone(sent.Payload)
			sent.release()
		}
	}
}

func (l *link) Close() {
	l.Reclaim()
	l.out.hangUp(true, func() { l.peer.failure = transport.ErrClosed })
}

func (l *link) WindowBytes() int { return 2 * wire.MaxPayloadBytes }
func (l *link) Descriptor() int  { return -1 }
func (l *link) Polled() bool     { return true }
func (l *link) Notify()          {}
func (l *link) Arm(bool) bool    { return true }
func (l *link) Disarm()          {}
func (l *link) Name() string     { return "simulated" }

// linker is a process's node.Linker.
type linker struct {
	self    *process
	peers   []*process // by node ID, as this process knows them
	banned  map[*process]bool
	settled map[routeTo]bool
}

type routeTo struct {
	mesh.Route
	target *process
}

func (l *linker) Connect(route mesh.Route) {
	to := routeTo{route, l.peers[route.Peer]}
	l.self.After(l.self.upTo(10*time.Millisecond), func() { l.dial(to) })
}

func (l *linker) dial(to routeTo) {
	self, target := l.self, to.target
	back, theirs := routeTo{mesh.Route{From: to.To, Peer: self.id, To: to.From}, self}, &target.linker
	switch {
	case l.settled[to]:
	case target.exited || self.severed[target] || l.banned[target] || theirs.banned[self] || theirs.settled[back]:
		l.settled[to] = true
		self.node.Linked(to.Route, target.incarnation, nil, errUnreachable)
	case target.frozen || self.cutFrom[target] || theirs.peers == nil || theirs.peers[self.id] != self:
		self.After(50*time.Millisecond, func() { l.dial(to) })
	default:
		l.settled[to], theirs.settled[back] = true, true
		near, far := newLinks(self, target, to.Route)
		target.After(self.upTo(near.out.slowest), func() { target.node.Linked(back.Route, self.incarnation, far, nil) })
		target.links = append(target.links, far)
		self.node.Linked(to.Route, target.incarnation, near, nil)
	}
}

func (l *linker) Ban(peer int) { l.banned[l.peers[peer]] = true }

func (l *linker) Replace(peer int, contact scheduler.Contact) {
	l.peers[peer] = l.self.processes[contact.PID]
	l.peers[peer].incarnation = contact.Incarnation
}

func (l *linker) Reconnections() uint64 { return 0 }
func (l *linker) Close()                {}
