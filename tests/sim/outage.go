package sim

import (
	"slices"
	"time"
)

// ending says how an outage ends, beside the peer timeout.
type ending string

const (
	inTime  ending = "ends in time"
	tooLate ending = "ends too late"
	never   ending = "never ends"
)

func (p *process) others() []*process {
	return slices.DeleteFunc(slices.Clone(p.processes), func(other *process) bool { return other == p })
}

func (p *process) freeze(how ending) {
	p.frozen = true
	p.outage(freezeFault, how, p.others, func() {
		p.frozen = false
		for _, work := range p.postponed {
			p.After(0, work)
		}
		p.postponed = nil
	})
}

// cut parts the process from all others, from some, or from one.
func (p *process) cut(how ending) {
	whole := p.oneIn(2)
	far := slices.DeleteFunc(p.others(), func(other *process) bool { return other.afflicted || !whole && p.oneIn(2) })
	if !whole && len(far) > 1 && p.oneIn(2) {
		far = []*process{pick(p.world, far...)}
	}
	// While the scheduler hears both ends of a broken link, it chooses which of them to drop. A leader hears itself.
	heard := !slices.Contains(far, p.control.leader())
	if p.voted {
		heard = slices.ContainsFunc(p.others(), func(other *process) bool { return !other.exited && !slices.Contains(far, other) })
	}
	for _, other := range far {
		other.suspect = other.suspect || p.replicated() && how != inTime && heard
	}
	p.setCut(far, true)
	p.outage(cutFault, how, func() []*process { return far }, func() { p.setCut(far, false) })
}

func (p *process) setCut(far []*process, cut bool) {
	for _, other := range far {
		p.cutFrom[other], other.cutFrom[p] = cut, cut
	}
}

// lag has a node miss the scheduler's news for most of the peer timeout, while its links work.
func (p *process) lag() bool {
	if !p.isSound() || p.session == nil || p.session.news == nil {
		return false
	}
	p.note(p, "node hears of maps late")
	news := p.session.news
	news.heldUntil = p.now + p.upTo(peerTimeout*3/4)
	p.schedule(news.heldUntil-p.now, news.resume)
	return true
}

// outage ends well before the time-out, after it, or never. What was sent meanwhile arrives when it ends, even if the
// peers have given up by then, so that nothing may rest on a closed socket alone.
func (p *process) outage(kind string, how ending, far func() []*process, end func()) {
	p.note(p, kind+" "+string(how))
	p.afflicted = true
	endAfter := func(delay time.Duration) {
		p.schedule(delay, func() {
			p.log("%v: the %s ends", p, kind)
			if p.dropped && p.serves() && p.copies.epoch() > 1 {
				p.tally["server wakes after its verdict"]++
			}
			p.afflicted = p.writtenOff
			end()
			for _, path := range p.paths {
				path.resume()
			}
		})
	}
	switch how {
	case inTime:
		endAfter(p.faults.harmlessDelay())
		return
	case tooLate:
		endAfter(peerTimeout + p.upTo(peerTimeout*3/4))
	case never:
	}
	p.faults.leaderLost = p.faults.leaderLost || p == p.control.leader()
	p.condemned = true
	p.assess()
	p.schedule(peerTimeout, func() { p.sever(far()) })
}

// harmlessDelay is how long an outage lasts that ends in time. With voters the first may be long enough for an election.
// The later ones are then short, since their silences can add up.
func (f *faults) harmlessDelay() time.Duration {
	f.harmless++
	switch {
	case !f.voted:
		return f.upTo(peerTimeout / 4)
	case f.harmless == 1:
		return f.upTo(peerTimeout * 5 / 8)
	}
	return f.upTo(peerTimeout / 16)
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
	p.faults.replace(p)
}
