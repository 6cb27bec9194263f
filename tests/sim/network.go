package sim

import (
	"bytes"
	"errors"
	"time"

	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/node/mesh"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

var errUnreachable = errors.New("it could not be reached")

// path is one direction of a connection. It keeps order, and races every other path.
type path struct {
	from, to *process
	// link is the receiving end, if the path is a data link's.
	link    *link
	slowest time.Duration
	// bursts makes what one event sends arrive together, as one write to a socket may.
	bursts   bool
	lastSent int // the event
	queue    []packet
	arrived  int    // packets at the front of the queue
	stalled  int    // deliveries that are due
	due      func() // deliver, bound once
	// heldUntil stalls this path alone.
	heldUntil time.Duration
	// timedOut, if set, tells the receiver that an outage has lasted too long.
	timedOut func()
}

// packet is a frame, anything else that is to happen at the far end, or with neither the credit for one frame.
type packet struct {
	frame  *sentFrame
	arrive func()
	kind   messageKind
	// follows says that it arrives with the one before.
	follows bool
}

func newPath(from, to *process) *path {
	const ms = time.Millisecond
	p := &path{from: from, to: to, slowest: pick(from.world, ms, 5*ms, 5*ms, 20*ms, 100*ms), bursts: !from.oneIn(4), lastSent: -1}
	p.due = p.deliver
	from.paths = append(from.paths, p)
	return p
}

func (p *path) send(sent packet) {
	if p.from.crashed {
		return
	}
	sent.follows = p.bursts && p.lastSent == p.from.events
	p.lastSent = p.from.events
	p.queue = append(p.queue, sent)
	if !sent.follows {
		p.from.schedule(p.from.upTo(p.slowest), p.due)
	}
}

// hangUp may lose the last things that were sent. The receiver then learns that the connection has ended.
func (p *path) hangUp(lossy bool, ended func()) {
	if lossy {
		p.queue = p.queue[:p.arrived+p.from.IntN(len(p.queue)-p.arrived+1)]
	}
	p.queue = append(p.queue, packet{arrive: ended})
	p.from.schedule(p.from.upTo(p.slowest), p.due)
}

// resume makes the deliveries that an outage held up.
func (p *path) resume() {
	for ; p.stalled > 0; p.stalled-- {
		p.from.schedule(p.from.upTo(p.slowest), p.due)
	}
}

func (p *path) deliver() {
	if p.arrived == len(p.queue) || p.to.exited {
		return
	}
	if p.to.frozen || p.to.cutFrom[p.from] || p.to.now < p.heldUntil {
		p.stalled++
		return
	}
	first := p.arrived
	for p.arrived++; p.arrived < len(p.queue) && p.queue[p.arrived].follows; {
		p.arrived++
	}
	burst := p.queue[first:p.arrived]
	if p.link != nil {
		p.link.take(burst)
	}
	for _, each := range burst {
		if p.link == nil {
			p.to.run(each.arrive)
		}
		if each.kind != (messageKind{}) {
			p.to.faults.countDelivery(p, each.kind)
		}
	}
	if p.arrived == len(p.queue) {
		p.queue, p.arrived = p.queue[:0], 0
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

// link is one end of a transport.Link. Like the real ones, it never repeats a frame.
type link struct {
	peer    *link
	route   mesh.Route
	out     *path
	window  int                    // in frames
	sent    fifo.Queue[*sentFrame] // whose credit is yet to be taken back
	credits int                    // that have arrived for those
	inbox   fifo.Queue[*sentFrame]
	failure error
	closed  bool
}

func newLinks(a, b *process, route mesh.Route) (near, far *link) {
	near = &link{route: route, out: newPath(a, b), window: pick(a.world, 1, 4, 64, 64)}
	far = &link{route: mesh.Route{From: route.To, Peer: a.id, To: route.From}, out: newPath(b, a), window: near.window, peer: near}
	near.peer = far
	near.out.link, far.out.link = far, near
	near.out.timedOut = func() { far.failure = errUnreachable }
	far.out.timedOut = func() { near.failure = errUnreachable }
	return near, far
}

func (l *link) take(burst []packet) {
	for _, each := range burst {
		switch {
		case each.frame != nil:
			l.inbox.Push(each.frame)
		case each.arrive != nil:
			each.arrive()
		default:
			l.credits++
		}
	}
	if !l.closed {
		l.out.from.drive(l.out.from.node.Sites()[l.route.From:][:1])
	}
}

func (l *link) Ready() bool { return l.sent.Len()-l.credits < l.window }

func (l *link) Send(frame *wire.Frame, lender transport.Lender) {
	sent := &sentFrame{wire.Frame{Header: frame.Header, Meta: bytes.Clone(frame.Meta), Payload: frame.Payload}, lender}
	if lender == nil {
		sent.Payload = bytes.Clone(frame.Payload)
	}
	l.sent.Push(sent)
	l.out.send(packet{frame: sent, kind: messageKind{service: frame.Service, number: frame.Kind}})
}

func (l *link) Flush() error {
	for ; l.credits > 0; l.credits-- {
		l.sent.Pop().release()
	}
	return nil
}

func (l *link) Receive(frame *wire.Frame) (bool, error) {
	if l.inbox.Len() == 0 {
		return false, l.failure
	}
	*frame = (*l.inbox.At(0)).Frame
	if self := l.out.from; self.transcript != nil {
		self.log("%v/%d gets from %v/%d: %s", self, l.route.From, l.out.to, l.route.To, describeFrame(frame))
	}
	return true, nil
}

func (l *link) Consume() {
	l.inbox.Pop()
	l.out.send(packet{})
}

func (l *link) Reclaim() {
	for i := range l.sent.Len() {
		if sent := *l.sent.At(i); sent.lender != nil {
			sent.Payload = bytes.Clone(sent.Payload)
			sent.release()
		}
	}
}

func (l *link) Close() {
	if !l.closed {
		l.closed = true
		l.Reclaim()
		l.out.hangUp(true, func() { l.peer.failure = transport.ErrClosed })
	}
}

func (l *link) Arm(wantsRoom bool) bool {
	return l.inbox.Len() == 0 && l.failure == nil && (!wantsRoom || !l.Ready())
}

func (l *link) WindowBytes() int { return l.out.from.linkWindowBytes }
func (l *link) Descriptor() int  { return -1 }
func (l *link) Polled() bool     { return true }
func (l *link) Notify()          {}
func (l *link) Disarm()          {}
func (l *link) Name() string     { return "simulated" }

// linker is a process's node.Linker.
type linker struct {
	self    *process
	peers   map[int]*process // by node ID, as this process knows them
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
	if target == nil {
		self.node.Linked(to.Route, 0, nil, errUnreachable) // the rank is vacant
		return
	}
	back, theirs := routeTo{mesh.Route{From: to.To, Peer: self.id, To: to.From}, self}, &target.linker
	switch {
	case l.settled[to]:
	case target.exited || self.severed[target] || l.banned[target] || theirs.banned[self] || theirs.settled[back]:
		l.settled[to] = true
		self.node.Linked(to.Route, target.incarnation, nil, errUnreachable)
	case target.frozen || self.cutFrom[target] || theirs.peers[self.id] != self:
		self.After(100*time.Millisecond, func() { l.dial(to) })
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
	if !contact.Unfilled() {
		l.peers[peer] = l.self.processes[contact.PID-1]
		l.peers[peer].incarnation = contact.Incarnation
	}
}

func (l *linker) Reconnections() uint64 { return 0 }
func (l *linker) Close()                {}
