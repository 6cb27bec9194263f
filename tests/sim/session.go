package sim

import (
	"strconv"

	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/scheduler"
)

// mostApplications lets a replacement outwait the verdict on its predecessor.
const mostApplications = 20

// controlPlane stands in for package control: it carries messages between the nodes and the scheduler.
type controlPlane interface {
	// connect gives the session its channel, or returns false if there is no scheduler to try.
	connect(*session) bool
	// logic is the scheduler, as far as any process has run it.
	logic() *scheduler.Scheduler
	// leader is the process that answers the nodes, or nil.
	leader() *process
	// needsAnyOf reports whether the scheduler may stop without the processes that are gone.
	needsAnyOf(gone func(*process) bool) bool
	// letsGo reports whether a process whose node has stopped may end.
	letsGo(*process) bool
	processEnded(*process)
	// restart follows the loss of a dedicated scheduler.
	restart()
	// wake follows a time in which nothing happened.
	wake()
}

// session is one application of a process, and then its place at the scheduler.
type session struct {
	*process
	channel node.Channel
	// news is the path that now brings the scheduler's messages, or nil.
	news     *path
	roster   scheduler.Roster
	attempts int // that remain
	// early says that it applied before any store had opened, when the scheduler could not know the job to be elastic.
	early bool
}

// apply asks for a place in the job. A replacement tries again until its predecessor is known to be gone.
func (p *process) apply(attempts int) {
	s := &session{process: p, attempts: attempts - 1}
	if attempts == 0 || !p.control.connect(s) {
		p.writeOff()
		p.exit()
		return
	}
	p.session = s
	contact := scheduler.Contact{PID: p.pid, Loops: p.loops, HostID: strconv.Itoa(p.host)}
	s.channel.Send(scheduler.Message{Kind: scheduler.Join, Application: p.node.Application(contact, scheduler.Cores{})})
}

// newNews makes the path from the scheduler. A slow one has its node hear of each map long after the others.
func (s *session) newNews(from *process) *path {
	s.news = newPath(from, s.process)
	if s.replicated() && s.oneIn(6) {
		s.news.slowest = peerTimeout / 5
	}
	return s.news
}

func (s *session) hear(message scheduler.Message) {
	p := s.process
	if p.session != s || p.node.Stopped() {
		return
	}
	if p.transcript != nil {
		p.log("%v hears: %s", p, describeMessage(message))
	}
	if p.welcomed() {
		p.node.Hear(message)
		return
	}
	switch message.Kind {
	case scheduler.Stale, scheduler.Refused:
		late := p.doomed || !p.elastic && p.anyDeparted() || p.copies.dissolved
		p.require(p.formed() && (message.Kind == scheduler.Stale || late || s.early), "%v is refused: %v", p, message.Failure)
		p.note(p, "replacement is told to try again")
		p.session = nil
		s.channel.Close()
		p.After(peerTimeout/8, func() { p.apply(s.attempts) })
	case scheduler.Listed:
		s.roster.Size = p.size
		p.require(s.roster.Add(message.Page), "%v gets a malformed roster", p)
	case scheduler.Welcome:
		for id, contact := range s.roster.Contacts {
			p.linker.Replace(id, contact)
		}
		p.node.Welcome(message.Node, &s.roster, s.channel, &p.linker)
		for _, site := range p.node.Sites() {
			site.Loop.Pool.Source = takeSlab
		}
	default:
	}
}

// lose is for a session that has no scheduler any more.
func (s *session) lose(cause error) {
	p := s.process
	if p.session != s {
		return
	}
	p.session = nil
	if p.welcomed() {
		p.node.LoseScheduler(cause)
	} else {
		p.apply(0)
	}
}

func (w *world) formed() bool { return w.control != nil && w.control.logic().Formed() }
