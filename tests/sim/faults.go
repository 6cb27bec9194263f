package sim

import (
	"slices"
	"time"

	"github.com/gradwire/gradwire/core/config"
)

// trigger is a fault that is to follow some more messages. A worker arms one as it makes a call, so most fall within calls.
type trigger struct {
	messages int
	near     *trainer
}

func (w *world) countDelivery() {
	for i := 0; i < len(w.triggers); i++ {
		w.triggers[i].messages--
		if due := w.triggers[i]; due.messages < 0 {
			w.triggers = slices.Delete(w.triggers, i, i+1)
			w.strike(due.near)
			return
		}
	}
}

func (w *world) strike(near *trainer) {
	victim := near.process
	if w.oneIn(7) {
		victim = pick(w, slices.DeleteFunc(slices.Clone(w.processes), func(p *process) bool {
			return p.role == config.Worker && w.size.Servers > 0
		})...)
	}
	// Joining is not simulated, so a node that has yet to hear of its welcome has nothing to test.
	if victim.exited || victim.afflicted || victim.node.Node != nil && victim.node.Sites() == nil {
		return
	}
	switch choice := w.IntN(8); {
	case choice < 3:
		w.note(victim, string(victim.role)+" crashes")
		victim.crashed = true
		victim.writeOff()
		victim.exit()
		w.restart(victim)
	case choice < 5:
		victim.freeze()
	case choice < 7 || victim != near.process:
		victim.cut()
	case !near.leaving:
		w.note(victim, "worker closes early")
		near.closedEarly = true
		victim.run(near.leave)
		w.restart(victim)
	}
}

// writeOff lets the job go on without the process. If it has keys or the scheduler, no worker can be sure to go on.
func (p *process) writeOff() {
	p.writtenOff = true
	if p.role != config.Worker || p.size.Servers == 0 {
		p.doomed = true
	}
}

// mayBeDropped is false while all that the process sends must count.
func (p *process) mayBeDropped() bool { return p.writtenOff || p.doomed }

func (p *process) others() []*process {
	return slices.DeleteFunc(slices.Clone(p.processes), func(other *process) bool { return other == p })
}

func (p *process) freeze() {
	p.frozen = true
	p.outage("freeze", p.others, func() {
		p.frozen = false
		for _, work := range p.postponed {
			p.After(0, work)
		}
		p.postponed = nil
	})
}

// cut parts the process from all others, or from some.
func (p *process) cut() {
	whole := p.oneIn(2)
	far := slices.DeleteFunc(p.others(), func(other *process) bool { return other.afflicted || !whole && p.oneIn(2) })
	setCut := func(cut bool) {
		for _, other := range far {
			p.cutFrom[other], other.cutFrom[p] = cut, cut
		}
	}
	setCut(true)
	p.outage("cut", func() []*process { return far }, func() { setCut(false) })
}

// outage ends well before the time-out, after it, or never. What was sent meanwhile arrives when it ends, even if the
// peers have given up by then, so that nothing may rest on a closed socket alone.
func (p *process) outage(kind string, far func() []*process, end func()) {
	p.afflicted = true
	endAfter := func(delay time.Duration) {
		p.schedule(delay, func() {
			p.log("%v: the %s ends", p, kind)
			p.afflicted = p.writtenOff
			end()
			for _, path := range p.paths {
				for ; path.stalled > 0; path.stalled-- {
					p.schedule(p.upTo(path.slowest), path.deliver)
				}
			}
		})
	}
	switch p.IntN(3) {
	case 0:
		p.note(p, kind+" ends in time")
		endAfter(p.upTo(peerTimeout / 4))
		return
	case 1:
		p.note(p, kind+" ends too late")
		endAfter(peerTimeout + p.upTo(peerTimeout/2))
	default:
		p.note(p, kind+" never ends")
	}
	p.schedule(peerTimeout, func() { p.sever(far()) })
}

// sever times out the process's connections to others, each at a moment of its own.
func (p *process) sever(others []*process) {
	p.log("%v: its connections to %v begin to time out", p, others)
	p.writeOff()
	for _, other := range others {
		p.severed[other], other.severed[p] = true, true
	}
	for _, path := range p.paths {
		if (path.from == p || path.to == p) && path.from.severed[path.to] {
			path.to.After(p.upTo(peerTimeout/2), path.timedOut)
		}
	}
	p.restart(p)
}

// restart does what the launcher does, which may be before anyone has noticed the loss.
func (w *world) restart(lost *process) {
	if w.elastic && lost.role == config.Worker && w.restarts > 0 {
		w.restarts--
		w.schedule(w.upTo(pick(w, peerTimeout/40, peerTimeout/4)), func() { w.startWorker(lost.id) })
	}
}
