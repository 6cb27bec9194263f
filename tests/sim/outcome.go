package sim

import (
	"slices"
	"strings"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
)

func (w *world) anyDeparted() bool {
	return slices.ContainsFunc(w.workers, func(t *trainer) bool { return t.writtenOff || t.closedEarly })
}

// checkFailure requires a reason for a worker's first error.
func (t *trainer) checkFailure(c call, err error) {
	lost := status.CodeOf(err) == status.PeerLost
	switch {
	case lost && t.writtenOff:
		t.tally["dropped worker learns of it"]++
	case lost && t.doomed:
		t.copies.checkError(t, err)
		t.tally["call fails for a lost server or scheduler"]++
	case lost && !t.elastic && t.anyDeparted():
		t.tally["call fails for a departed worker"]++
	case t.replacement && strings.Contains(err.Error(), "came too late"):
		t.tally["replacement comes too late"]++
	default:
		t.fail("%s %v fails on %v for no reason: %v", c.verb, c.key, t, err)
	}
}

// checkBarrier requires each member that is still there to have reached the barrier that this one has passed.
func (t *trainer) checkBarrier() {
	t.tally["barrier passes"]++
	inThisStep := func(of *trainer) int {
		return len(slices.DeleteFunc(slices.Clone(of.barriers), func(step int) bool { return step != t.step }))
	}
	for _, other := range t.workers {
		member := other.joined && other.from <= t.step && (!t.async || !other.replacement)
		departed := t.elastic && (other.mayBeDropped() || other.leaving)
		t.require(!member || departed || inThisStep(other) >= inThisStep(t), "%v passes a barrier in step %d without %v", t, t.step, other)
	}
}

// checkOutcome runs when nothing more can happen.
func (w *world) checkOutcome() {
	survivors := 0
	for _, t := range w.workers {
		w.require(t.exited || t.frozen || t.pending == 0, "%v waits for ever, in step %d", t, t.step)
		if t.closed && !t.writtenOff {
			survivors++
		}
	}
	for _, p := range w.processes {
		w.require(p.exited || p.frozen, "%v is never released", p)
	}
	w.copies.checkLossWasReported()
	if w.doomed || !w.elastic && w.anyDeparted() {
		return
	}
	_, failure := w.control.logic().Outcome()
	w.require(failure == nil || survivors == 0, "the job fails: %v", failure)
	for _, t := range w.workers[:w.firstWorkers()] {
		w.require(t.writtenOff || t.leaving, "%v is stopped in step %d, with %v", t, t.step, t.node.Done.Result())
	}
	for _, p := range w.processes {
		if p.role == config.Server && !p.writtenOff && p.exited && survivors > 0 {
			w.require(p.node.Done.Result() == nil, "%v ends with %v", p, p.node.Done.Result())
		}
	}
	if survivors > 0 {
		w.copies.tallySurvival()
	}
	if w.anyDeparted() && survivors > 0 {
		w.tally["elastic job outlives a worker"]++
	}
}
