package sim

import (
	"bytes"
	"fmt"
	"log/slog"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// process is one program of the job. It is its node's node.Simulator.
type process struct {
	*world
	pid, id, incarnation int
	role                 config.Role
	node                 node.Simulated // with no Node in a dedicated scheduler
	linker               linker
	links                []*link // that others have dialed
	session              *session
	jobs                 int // in the compute pool

	frozen, crashed, exited bool
	exitedAt                int      // the event
	postponed               []func() // timers that fired while it was frozen
	// cutFrom has the processes that it cannot reach now, and severed those that it has been cut from for too long.
	cutFrom, severed map[*process]bool
	// afflicted is set during an outage, and writtenOff once the job may go on without this process.
	afflicted, writtenOff bool
}

func (w *world) newProcess(role config.Role, id int) *process {
	p := &process{world: w, pid: len(w.processes), id: id, role: role, cutFrom: map[*process]bool{}, severed: map[*process]bool{}}
	p.linker = linker{self: p, banned: map[*process]bool{}, settled: map[routeTo]bool{}}
	w.processes = append(w.processes, p)
	return p
}

func (p *process) String() string {
	if p.role == config.Scheduler {
		return "the scheduler"
	}
	return fmt.Sprintf("%s[%d]", p.size.Name(p.id), p.pid)
}

func noEnvironment(string) string { return "" }

// arguments name a rendezvous that nothing dials.
func (p *process) arguments(rank int) config.Arguments {
	return config.Arguments{Role: p.role, Rank: rank, NumWorkers: p.size.Workers, NumServers: p.size.Servers,
		Rendezvous: "tcp://127.0.0.1:1", Token: "the simulator's own token", TimeoutSeconds: config.Unset, Private: p.role == config.Worker}
}

func (p *process) nodes() *node.Process {
	nodes := worker.NewProcess()
	nodes.Simulator = p
	return nodes
}

func (w *world) startServer(rank int) {
	p := w.newProcess(config.Server, w.size.Workers+rank)
	settings, err := config.Resolve(p.arguments(rank), noEnvironment)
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

func (p *process) Start(started node.Simulated) {
	p.node = started
	untimed := func(_ []string, attribute slog.Attr) slog.Attr {
		if attribute.Key == slog.TimeKey {
			return slog.Attr{}
		}
		return attribute
	}
	started.Log = slog.New(slog.NewTextHandler(p, &slog.HandlerOptions{ReplaceAttr: untimed}))
	p.After(0, func() { p.apply(20) })
}

// Write takes a line of the node's log.
func (p *process) Write(line []byte) (int, error) {
	p.log("%v logs: %s", p, bytes.TrimSpace(line))
	p.require(!bytes.Contains(line, []byte("protocol violation")), "%v logs: %s", p, line)
	return len(line), nil
}

// run does something in the process, and then drives its loops until they have nothing to do.
func (p *process) run(work func()) {
	if p.frozen {
		p.postponed = append(p.postponed, work)
	}
	if p.frozen || p.exited {
		return
	}
	work()
	if p.node.Node == nil {
		return
	}
	for turns, busy := 0, true; busy && !p.exited && !p.node.Stopped() && p.violation == nil; turns++ {
		if turns == mostEvents {
			p.fail("%v never comes to rest", p)
		}
		busy = false
		for _, site := range p.node.Sites() {
			for range 2 { // a link's Flush may release something, which is not counted as progress
				busy = site.Loop.Step() || busy
			}
		}
	}
	if p.node.Stopped() && !p.exited {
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
	if p == p.scheduler.process {
		p.scheduler.close()
	}
	if p.node.Node == nil {
		return
	}
	p.node.Stop(status.Errorf(status.Cancelled, "its process has ended"))
	p.node.End()
	for _, dialed := range p.links {
		dialed.Close() // in case its node never got it
	}
	outcome := p.node.Done.Result()
	p.log("%v exits with %v", p, outcome)
	p.require(status.CodeOf(outcome) != status.Internal, "%v fails: %v", p, outcome)
}

// session is a process's connection to the scheduler, and its node.Channel.
type session struct {
	id       scheduler.Session
	roster   scheduler.Roster
	up, down *path
}

// apply asks for a place in the job. A replacement tries again until its predecessor is known to be gone.
func (p *process) apply(attempts int) {
	service := p.scheduler
	if attempts == 0 || service.exited || service.writtenOff {
		p.writtenOff = true
		p.exit()
		return
	}
	s := &session{id: scheduler.Session(len(service.sessions)), up: newPath(p, service.process), down: newPath(service.process, p)}
	s.up.timedOut = func() { service.disconnect(s, "it was silent") }
	s.down.timedOut = func() { p.loseScheduler(s, errUnreachable) }
	p.session = s
	service.sessions = append(service.sessions, s)
	service.retries = append(service.retries, func() { p.apply(attempts - 1) })
	s.Send(scheduler.Message{Kind: scheduler.Join, Application: &scheduler.Application{
		Server: p.role == config.Server, Rank: p.node.Config.Rank, Size: p.size, Contact: scheduler.Contact{PID: p.pid, Loops: p.between(1, 3)},
	}})
}

func (s *session) Send(message scheduler.Message) {
	service := s.up.from.scheduler
	s.up.send(func() {
		service.log("the scheduler gets from %v: %s %s step %d %v", s.up.from, message.Kind, message.Text, message.Step, message.Failure)
		service.logic.Receive(s.id, message)
		service.answer()
	})
}

func (s *session) Close() {
	s.up.hangUp(s.up.from.crashed, func() { s.up.from.scheduler.disconnect(s, "its process ended") })
}

func (p *process) hear(s *session, message scheduler.Message) {
	p.log("%v hears: %s node %d %v %s step %d %v", p, message.Kind, message.Node, message.Nodes, message.Text, message.Step, message.Failure)
	switch message.Kind {
	case scheduler.Missing:
	case scheduler.Stale, scheduler.Refused:
		p.note(p, "replacement is told to try again")
		p.session = nil
		p.After(peerTimeout/8, p.scheduler.retries[s.id])
	case scheduler.Listed:
		s.roster.Size = p.size
		s.roster.Add(message.Page)
	case scheduler.Welcome:
		p.linker.peers = make([]*process, len(s.roster.Contacts))
		for id, contact := range s.roster.Contacts {
			p.linker.Replace(id, contact)
		}
		p.node.Welcome(message.Node, &s.roster, s, &p.linker)
	default:
		p.node.Hear(message)
	}
}

func (p *process) loseScheduler(s *session, cause error) {
	if s != p.session {
		return
	}
	p.session = nil
	if p.node.Sites() == nil {
		p.apply(0)
	} else {
		p.node.LoseScheduler(cause)
	}
}

// schedulerService carries messages to and from the scheduler's state machine.
type schedulerService struct {
	*process
	logic    *scheduler.Scheduler
	sessions []*session
	retries  []func() // by session
}

func (s *schedulerService) answer() {
	for _, delivery := range s.logic.Drain() {
		for _, id := range delivery.To {
			to := s.sessions[id]
			to.down.send(func() {
				if p := to.down.to; p.session == to {
					p.hear(to, delivery.Message)
				}
			})
		}
	}
	if s.logic.HasNews() {
		s.After(s.upTo(5*time.Millisecond), func() {
			s.logic.Flush()
			s.answer()
		})
	}
	if ended, _ := s.logic.Outcome(); ended && s.role == config.Scheduler {
		s.exit()
	}
}

func (s *schedulerService) disconnect(from *session, cause string) {
	s.logic.Disconnected(from.id, cause)
	s.answer()
}

func (s *schedulerService) close() {
	for _, to := range s.sessions {
		to.down.hangUp(s.crashed, func() { to.down.to.loseScheduler(to, transport.ErrClosed) })
	}
}
