package sim

import "fmt"

// process is what every role has: a life, timers and links.
type process struct {
	*world
	pid  int
	role string
	// node and incarnation are set when the scheduler seats it. Until then node is negative.
	node, incarnation int
	frozen, exited    bool
	// afflicted is set during a freeze or a partition, and writtenOff by a fault that the job cannot overlook.
	afflicted, writtenOff bool
	outgoing              map[*process]*link
	timers                []func() // that came due while it was frozen

	// accepts, if set, holds back the links that it refuses.
	accepts    func(from *process) bool
	linkBroken func(peer *process)
}

// link is one direction between two processes. It keeps order, and different links race.
type link struct {
	from, to *process
	slowest  int
	queue    []parcel
	stalled  int // parcels that are overdue
	cut      bool
}

type parcel struct {
	what    any
	deliver func()
}

func (w *world) spawn(role string) *process {
	p := &process{world: w, pid: len(w.processes), role: role, node: -1, outgoing: map[*process]*link{}}
	w.processes = append(w.processes, p)
	return p
}

func (p *process) String() string {
	if p.node < 0 {
		return fmt.Sprintf("%s[%d]", p.role, p.pid)
	}
	return fmt.Sprintf("%s[%d]", p.size.Name(p.node), p.pid)
}

func (p *process) after(delay int, do func()) {
	p.schedule(delay, func() {
		if p.frozen {
			p.timers = append(p.timers, do)
		} else if !p.exited {
			do()
		}
	})
}

func (p *process) linkTo(peer *process) *link {
	l := p.outgoing[peer]
	if l == nil {
		l = &link{from: p, to: peer, slowest: []int{2, 5, 10, 10, 40, 150}[p.IntN(6)]}
		p.outgoing[peer], p.links = l, append(p.links, l)
	}
	return l
}

func (p *process) send(to *process, what any, deliver func()) {
	l := p.linkTo(to)
	l.queue = append(l.queue, parcel{what, deliver})
	p.dispatch(l)
}

func (w *world) dispatch(l *link) {
	w.schedule(w.between(1, l.slowest), func() {
		switch to := l.to; {
		case len(l.queue) == 0 || to.exited:
		case l.cut || to.frozen || to.accepts != nil && !to.accepts(l.from):
			l.stalled++
		default:
			next := l.queue[0]
			l.queue = l.queue[1:]
			if w.transcript != nil {
				w.log("%v -> %v: %v", l.from, to, next.what)
			}
			next.deliver()
			w.countDelivery()
		}
	})
}

// retryStalled follows anything that may have unblocked a link.
func (w *world) retryStalled() {
	for _, l := range w.links {
		for ; l.stalled > 0; l.stalled-- {
			w.dispatch(l)
		}
	}
}

// peers are those that p may have a connection to. Workers reach each other only through servers and the scheduler.
func (p *process) peers() (peers []*process) {
	for _, other := range p.processes {
		if other.role != p.role && !other.exited {
			peers = append(peers, other)
		}
	}
	return peers
}

func (p *process) exit() {
	if p.exited {
		return
	}
	p.exited = true
	p.log("%v exits", p)
	for _, peer := range p.peers() {
		p.send(peer, "end of file", func() { peer.linkBroken(p) })
	}
}
