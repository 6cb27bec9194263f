package sim

import (
	"bytes"
	"fmt"
	"iter"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// process is one program of the job. It is its node's node.Simulator.
type process struct {
	*world
	// pid counts from 1. id is config.Unset until the scheduler has chosen one.
	pid, id, incarnation int
	role                 config.Role
	host, loops          int
	joins                bool // it is a server that adds itself
	// choices has what must not depend on the network or on faults.
	choices *rand.Rand

	node       node.Simulated // with no Node in a dedicated scheduler
	linker     linker
	links      []*link // that others have dialed
	session    *session
	jobs       int // in the compute pool
	procedures []*procedure
	running    *procedure

	frozen, crashed, exited bool
	exitedAt                int      // the event
	postponed               []func() // timers that fired while it was frozen
	// cutFrom has the processes that it cannot reach now, and severed those that it has been cut from for too long.
	cutFrom, severed map[*process]bool
	// afflicted is set during an outage, and condemned from the start of one that will last too long.
	afflicted, condemned bool
	// writtenOff is set once the job may go on without this process, and dropped once the scheduler has said that it does.
	writtenOff, dropped bool
	// suspect is set if the scheduler may drop it in place of a peer that it cannot reach.
	suspect  bool
	draining bool
}

func (w *world) newProcess(role config.Role, id int) *process {
	p := &process{world: w, pid: len(w.processes) + 1, id: id, role: role, cutFrom: map[*process]bool{}, severed: map[*process]bool{}}
	p.choices = rand.New(rand.NewPCG(w.seed, uint64(p.pid)))
	p.loops = 1 + p.choices.IntN(w.mostLoops)
	p.host = max(0, id) % w.hosts
	if w.formed() {
		p.host = w.IntN(w.hosts)
	}
	p.linker = linker{self: p, peers: map[int]*process{}, banned: map[*process]bool{}, settled: map[routeTo]bool{}}
	w.processes = append(w.processes, p)
	return p
}

func (p *process) String() string {
	switch {
	case p.role == config.Scheduler:
		return fmt.Sprintf("scheduler[%d]", p.pid)
	case p.id == config.Unset:
		return fmt.Sprintf("new server[%d]", p.pid)
	}
	return fmt.Sprintf("%s[%d]", p.size.Name(p.id), p.pid)
}

// serves reports whether the process may hold keys.
func (p *process) serves() bool {
	return p.role == config.Server || p.role == config.Worker && p.size.Servers == 0
}

func (p *process) welcomed() bool { return p.node.Node != nil && p.node.Sites() != nil }

func (p *process) getenv(name string) string {
	switch {
	case name == "GRADWIRE_REPLICAS" && p.size.Replicas > 0:
		return strconv.Itoa(p.size.Replicas)
	case name == "GRADWIRE_MAX_WORKERS" && p.size.Vacant > 0:
		return strconv.Itoa(p.size.Workers)
	case name == "GRADWIRE_JOIN" && p.joins, name == "GRADWIRE_ELASTIC" && p.elastic:
		return "1"
	case name == "GRADWIRE_PEER_TIMEOUT":
		return strconv.Itoa(int(peerTimeout.Seconds()))
	}
	return ""
}

// arguments name a rendezvous that nothing dials.
func (p *process) arguments(rank int) config.Arguments {
	return config.Arguments{Role: p.role, Rank: rank, NumWorkers: p.firstWorkers(), NumServers: p.size.Servers,
		Rendezvous: "tcp://127.0.0.1:1", Token: "the simulator's own token", TimeoutSeconds: config.Unset, Private: p.role == config.Worker,
		Replicas: p.size.Replicas, MaxWorkers: p.size.Workers}
}

func (p *process) nodes() *node.Process {
	nodes := worker.NewProcess()
	nodes.Simulator = p
	return nodes
}

// startServer takes a rank, or config.Unset for a server that joins wherever there is a place.
func (w *world) startServer(rank int, joins bool) {
	p := w.newProcess(config.Server, w.size.Workers+rank)
	p.joins = joins
	if rank == config.Unset {
		p.id = config.Unset
	}
	settings, err := config.Resolve(p.arguments(rank), p.getenv)
	if err == nil {
		_, err = p.nodes().RunServer(settings, nil)
	}
	w.require(err == nil, "%v cannot start: %v", p, err)
}

func (p *process) Now() time.Time { return time.Unix(1, 0).Add(p.now) }

func (p *process) After(delay time.Duration, work func()) { p.schedule(delay, func() { p.run(work) }) }

func (p *process) Compute(on *loop.Loop, job loop.Job) {
	p.jobs++
	p.After(p.upTo(5*time.Millisecond), func() {
		job.Run()
		p.After(p.upTo(5*time.Millisecond), func() {
			p.jobs--
			on.Do(job.Finish)
		})
	})
}

// procedure is a goroutine of the product, run as a coroutine: it moves only while the simulator waits for it.
type procedure struct {
	resume  func() (struct{}, bool)
	suspend func(struct{}) bool
	awaited node.Waitable
}

func (p *process) Go(work func()) {
	started := new(procedure)
	started.resume, _ = iter.Pull(func(suspend func(struct{}) bool) {
		started.suspend = suspend
		work()
	})
	p.procedures = append(p.procedures, started)
	p.resumeSoon(started)
}

func (p *process) Await(work node.Waitable) {
	waiting := p.running
	waiting.awaited = work
	work.Watch(func() { p.resumeSoon(waiting) })
	waiting.suspend(struct{}{})
}

func (p *process) resumeSoon(next *procedure) {
	p.After(p.upTo(time.Millisecond), func() { p.resume(next) })
}

func (p *process) resume(next *procedure) {
	p.running = next
	if _, unfinished := next.resume(); !unfinished {
		p.procedures = slices.DeleteFunc(p.procedures, func(other *procedure) bool { return other == next })
	}
	p.running = nil
}

// endProcedures follows the end of the node, which must have completed every request.
func (p *process) endProcedures() {
	for len(p.procedures) > 0 {
		next := p.procedures[0]
		if next.awaited != nil && !next.awaited.Wait(0) {
			p.fail("a procedure of %v outlives its node", p)
			return
		}
		p.resume(next)
	}
}

func (p *process) Start(started node.Simulated) {
	p.node = started
	untimed := func(_ []string, attribute slog.Attr) slog.Attr {
		if attribute.Key == slog.TimeKey {
			return slog.Attr{}
		}
		return attribute
	}
	started.Log = slog.New(slog.NewTextHandler(p, &slog.HandlerOptions{ReplaceAttr: untimed}))
	p.After(0, func() { p.apply(mostApplications) })
}

// Write takes a line of the node's log.
func (p *process) Write(line []byte) (int, error) {
	if p.transcript != nil {
		p.log("%v logs: %s", p, bytes.TrimSpace(line))
	}
	if bytes.Contains(line, []byte("protocol violation")) {
		p.fail("%v logs: %s", p, line)
	}
	return len(line), nil
}

// run does something in the process, and then drives all of its loops.
func (p *process) run(work func()) {
	if p.frozen {
		p.postponed = append(p.postponed, work)
	}
	if p.frozen || p.exited {
		return
	}
	work()
	if p.node.Node != nil {
		p.drive(p.node.Sites())
	}
}

// drive steps loops until they have nothing to do.
func (p *process) drive(sites []*node.Site) {
	for turns, busy := 0, true; busy && !p.exited && !p.node.Stopped() && p.violation == nil; turns++ {
		if turns == mostEvents {
			p.fail("%v never comes to rest", p)
		}
		busy = false
		for _, site := range sites {
			busy = site.Loop.Step() || busy
		}
	}
	if p.node.Stopped() && !p.exited && p.control.letsGo(p) {
		p.checkMemoryIsFree()
		p.exit()
	}
}

func (p *process) exit() {
	if p.exited {
		return
	}
	p.exited = true
	p.exitedAt = p.events
	p.control.processEnded(p)
	if p.node.Node == nil {
		return
	}
	p.node.Stop(status.Errorf(status.Cancelled, "its process has ended"))
	p.node.End()
	p.endProcedures()
	for _, dialed := range p.links {
		dialed.Close() // in case its node never got it
	}
	outcome := p.node.Done.Result()
	p.log("%v exits with %v", p, outcome)
	p.require(status.CodeOf(outcome) != status.Internal, "%v fails: %v", p, outcome)
}
