package sim

import "slices"

func (w *world) planFaults() {
	w.restarts = w.IntN(6)
	messages := len(w.steps) * w.size.Workers * w.size.Servers * 12
	for range w.IntN(5) {
		w.faultsAt = append(w.faultsAt, w.IntN(messages))
	}
}

// countDelivery lets a fault follow any message.
func (w *world) countDelivery() {
	if w.delivered++; !slices.Contains(w.faultsAt, w.delivered) {
		return
	}
	victim := w.workers[w.IntN(len(w.workers))]
	switch {
	case w.oneIn(10):
		w.afflict(w.processes[w.IntN(1+w.size.Servers)])
	case w.oneIn(5) && victim.running():
		w.tally["worker leaves early"]++
		w.log("FAULT: %v leaves early", victim)
		victim.writtenOff = true
		victim.leave()
		w.restart(victim.process)
	default:
		w.afflict(victim.process)
	}
}

func (w *world) afflict(victim *process) {
	if victim.exited || victim.afflicted {
		return
	}
	switch w.IntN(3) {
	case 0:
		w.crash(victim)
	case 1:
		w.freeze(victim)
	default:
		w.partition(victim)
	}
}

// crash loses any amount of what the victim had yet to get through.
func (w *world) crash(victim *process) {
	w.tally[victim.role+" crashes"]++
	w.log("FAULT: %v crashes", victim)
	for _, l := range w.links {
		if l.from == victim {
			l.queue = l.queue[:w.IntN(len(l.queue)+1)]
		}
	}
	victim.writtenOff = true
	victim.exit()
	w.restart(victim)
}

func (w *world) freeze(victim *process) {
	w.log("FAULT: %v freezes", victim)
	victim.frozen = true
	w.outage("freeze", victim, victim.peers, func() {
		victim.frozen = false
		for _, timer := range victim.timers {
			victim.after(0, timer)
		}
		victim.timers = nil
	})
}

// partition cuts a worker off from all of its peers or from some, or else a server from the scheduler.
func (w *world) partition(victim *process) {
	far, whole := victim.peers(), w.oneIn(2)
	far = slices.DeleteFunc(far, func(peer *process) bool { return peer.role == "worker" || peer.afflicted || !whole && w.oneIn(2) })
	if len(far) == 0 {
		return
	}
	w.log("FAULT: %v is cut off from %v", victim, far)
	setCut := func(cut bool) {
		for _, peer := range far {
			victim.linkTo(peer).cut, peer.linkTo(victim).cut = cut, cut
		}
	}
	setCut(true)
	w.outage("partition", victim, func() []*process { return far }, func() { setCut(false) })
}

// outage ends before the time-out, after it, or never. What was sent meanwhile arrives when it ends, even if the
// peers have given up by then, so that fencing does not rest on a closed socket.
func (w *world) outage(kind string, victim *process, far func() []*process, end func()) {
	victim.afflicted = true
	endAfter := func(delay int) {
		w.schedule(delay, func() {
			w.log("the %s of %v ends", kind, victim)
			victim.afflicted = victim.writtenOff
			end()
			w.retryStalled()
		})
	}
	switch w.IntN(3) {
	case 0:
		w.tally[kind+" ends in time"]++
		endAfter(w.IntN(peerTimeout))
		return
	case 1:
		w.tally[kind+" ends too late"]++
		endAfter(peerTimeout + w.between(1, 2*peerTimeout))
	default:
		w.tally[kind+" never ends"]++
	}
	w.schedule(peerTimeout, func() {
		w.log("the %s of %v times out", kind, victim)
		victim.writtenOff = true
		for _, peer := range far() {
			peer.after(w.IntN(lossGrace), func() { peer.linkBroken(victim) })
			victim.after(w.IntN(peerTimeout), func() { victim.linkBroken(peer) })
		}
		w.restart(victim)
	})
}

// restart does what the launcher does, which may be before anyone has noticed the loss.
func (w *world) restart(lost *process) {
	if !w.elastic || lost.role != "worker" || lost.node < 0 || w.restarts == 0 {
		return
	}
	w.restarts--
	rank := lost.node
	if w.oneIn(3) {
		rank = -1
	}
	w.schedule(w.IntN(verdictWait), func() { w.startWorker(rank) })
}
