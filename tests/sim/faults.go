package sim

import (
	"slices"
	"time"

	"github.com/gradwire/gradwire/core/config"
)

// The kinds of fault, by their names in Options.Faults.
const (
	workerFault = "worker" // any of the next three on a worker, or its early close
	crashFault  = "crash"
	freezeFault = "freeze"
	cutFault    = "cut"
	hostFault   = "host"
	lagFault    = "lag" // a node hears nothing from the scheduler for a while
	joinFault   = "join"
	drainFault  = "drain"
	growFault   = "grow"
	// schedulerFault is a crash, a freeze or a cut of the process that leads the scheduler.
	schedulerFault = "scheduler"
)

// FaultKinds lists what Options.Faults may name.
var FaultKinds = []string{workerFault, crashFault, freezeFault, cutFault, hostFault, lagFault, joinFault, drainFault, growFault, schedulerFault}

// faults chooses what goes wrong in a job, and when.
type faults struct {
	*world
	allowed  []string
	triggers []*trigger
	// series is how many faults are yet to strike a replicated job, each timed from the one before.
	series int
	// reckless lets a fault of the series end the job. Otherwise each is one that the job must survive.
	reckless bool
	// leaderLost says that the process which led the scheduler has crashed, or will be dropped.
	leaderLost bool
	harmless   int // outages so far that end in time
	// New processes that may yet start.
	newWorkers, newServers int
}

func (f *faults) allows(kind string) bool {
	return f.allowed == nil || slices.Contains(f.allowed, kind)
}

func (f *faults) plan() {
	f.newWorkers = f.IntN(mostRestarts + 1)
	if !f.replicated() {
		return
	}
	f.newWorkers = max(f.newWorkers, f.size.Vacant)
	f.newServers = f.between(1, 3)
	f.series = pick(f.world, 1, 1, 2, 2, 3)
	f.reckless = f.oneIn(8)
	f.layAmbush(rareKinds, 3)
	f.layAmbush(rarestKinds, len(rarestKinds))
}

// picksOn chooses whether one of the worker's calls arms a fault.
func (f *faults) picksOn(t *trainer) bool {
	if f.replicated() {
		return t.pid == 1 || f.elastic && f.oneIn(4)
	}
	return f.oneIn(f.size.Workers) || f.elastic && f.oneIn(6)
}

// strikeNear is for a job of one copy, or a worker's own fault.
func (f *faults) strikeNear(near *trainer) bool {
	victim := near.process
	if !f.replicated() && f.oneIn(7) {
		victim = pick(f.world, slices.DeleteFunc(slices.Clone(f.processes), func(p *process) bool {
			return p.role == config.Worker && f.size.Servers > 0
		})...)
	}
	if !f.allows(workerFault) || !victim.isSound() {
		return false
	}
	choices := 8
	if f.replicated() {
		choices = 12 // a worker that closes in the middle of a round has pushes to deposit
	}
	switch choice := f.IntN(choices); {
	case choice < 3:
		return f.afflict(crashFault, victim)
	case choice < 5:
		return f.afflict(freezeFault, victim)
	case choice < 7 || victim != near.process:
		return f.afflict(cutFault, victim)
	case near.leaving || !f.elastic && f.replicated() && !f.reckless:
		return false
	}
	f.note(victim, "worker closes early")
	near.closedEarly = true
	victim.run(near.leave)
	f.replace(victim)
	return true
}

// strikeNext tries for a fault of any kind in a replicated job. It prefers the processes that are involved.
func (f *faults) strikeNext(involved ...*process) bool {
	const attempts = 12
	for range attempts {
		victim := pick(f.world, f.processes...)
		if len(involved) > 0 && f.oneIn(2) {
			victim = pick(f.world, involved...)
		}
		kind := pick(f.world, crashFault, crashFault, crashFault, crashFault, freezeFault, freezeFault, cutFault, cutFault,
			hostFault, lagFault, joinFault, drainFault, drainFault, growFault, workerFault, schedulerFault)
		if f.reckless && f.oneIn(2) {
			kind = crashFault
		} else if f.voted && f.oneIn(3) {
			kind = pick(f.world, schedulerFault, schedulerFault, hostFault)
		}
		if f.allows(kind) && f.strike(kind, victim) {
			return true
		}
	}
	return false
}

func (f *faults) strike(kind string, victim *process) bool {
	switch kind {
	case workerFault:
		return f.strikeNear(pick(f.world, f.workers...))
	case schedulerFault:
		return f.afflict(pick(f.world, crashFault, freezeFault, cutFault), f.control.leader())
	case hostFault:
		return f.killHost(victim.host)
	case lagFault:
		return victim.lag()
	case joinFault:
		return f.addServer(config.Unset, 0)
	case drainFault:
		return f.drain(victim)
	case growFault:
		return f.grow()
	default:
		return victim.serves() && f.afflict(kind, victim)
	}
}

// isSound leaves out a node that has yet to hear of its welcome, since a job's forming is not simulated.
func (p *process) isSound() bool {
	return p != nil && !p.exited && !p.afflicted && (p.role == config.Scheduler || p.welcomed())
}

// mayLose reports whether a fault may take these processes.
func (f *faults) mayLose(victims ...*process) bool {
	if !f.replicated() || f.reckless {
		return true
	}
	gone := func(p *process) bool { return p.condemned || p.writtenOff || slices.Contains(victims, p) }
	for _, victim := range victims {
		if victim.role == config.Worker && !f.elastic {
			return false
		}
	}
	return !f.isFatal(gone)
}

// isFatal reports whether the job may fail if it loses the processes that are gone.
func (w *world) isFatal(gone func(*process) bool) bool {
	return w.control.needsAnyOf(gone) || w.copies.needsAnyOf(gone)
}

// writeOff lets the job go on without the process.
func (p *process) writeOff() {
	p.writtenOff = true
	p.assess()
}

func (w *world) assess() {
	w.copies.update()
	if !w.doomed && w.isFatal(func(p *process) bool { return p.writtenOff }) {
		w.doomed = true
		w.log("the job may now fail")
	}
}

// mayBeDropped is false while all that the process sends must count.
func (p *process) mayBeDropped() bool { return p.writtenOff || p.doomed }

func (f *faults) afflict(kind string, victim *process) bool {
	if !victim.isSound() {
		return false
	}
	if kind == crashFault {
		if !f.mayLose(victim) {
			return false
		}
		victim.crash()
		return true
	}
	ending := pick(f.world, inTime, tooLate, never)
	if f.replicated() && f.oneIn(3) {
		ending = tooLate
	}
	if !f.mayLose(victim) {
		ending = inTime
	}
	if kind == freezeFault {
		victim.freeze(ending)
	} else {
		victim.cut(ending)
	}
	return true
}

func (p *process) crash() {
	p.note(p, string(p.role)+" crashes")
	p.faults.leaderLost = p.faults.leaderLost || p == p.control.leader()
	p.crashed = true
	p.writeOff()
	p.exit()
	p.faults.replace(p)
}

func (f *faults) killHost(host int) bool {
	victims := slices.DeleteFunc(slices.Clone(f.processes), func(p *process) bool { return p.host != host || p.exited })
	if f.hosts == 1 || len(victims) < 2 || slices.ContainsFunc(victims, func(p *process) bool { return !p.isSound() }) || !f.mayLose(victims...) {
		return false
	}
	f.note(victims[0], "whole host is lost")
	for _, victim := range victims {
		victim.crash()
	}
	return true
}

// replace does what the launcher does, which may be before anyone has noticed the loss.
func (f *faults) replace(lost *process) {
	delay := f.upTo(pick(f.world, peerTimeout/40, peerTimeout/4))
	switch {
	case lost.role == config.Worker && f.elastic && f.newWorkers > 0:
		f.newWorkers--
		f.schedule(delay, func() { f.startWorker(lost.id) })
	case lost.role == config.Scheduler && f.oneIn(2):
		f.schedule(delay, f.control.restart)
	case lost.role == config.Server && f.replicated() && f.allows(joinFault) && f.oneIn(2):
		rank := lost.id - f.size.Workers
		if rank >= f.size.Servers || f.oneIn(2) {
			rank = config.Unset
		}
		f.addServer(rank, delay)
	}
}

func (f *faults) addServer(rank int, delay time.Duration) bool {
	if f.newServers == 0 {
		return false
	}
	f.newServers--
	f.schedule(delay, func() { f.startServer(rank, rank == config.Unset || f.oneIn(2)) })
	return true
}

func (f *faults) drain(victim *process) bool {
	stays := func(p *process) bool {
		return p != victim && p.role == config.Server && p.isSound() && !p.draining && !p.writtenOff
	}
	if victim.role != config.Server || !victim.isSound() || victim.draining || !slices.ContainsFunc(f.processes, stays) && !f.reckless {
		return false
	}
	f.note(victim, "server is told to drain")
	victim.draining = true
	victim.run(victim.node.Drain)
	return true
}

func (f *faults) grow() bool {
	rank := f.firstWorkers()
	for _, t := range f.workers {
		rank = max(rank, t.id+1)
	}
	if rank == f.size.Workers || f.newWorkers == 0 {
		return false
	}
	f.newWorkers--
	f.startWorker(rank)
	return true
}
