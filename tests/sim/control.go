package sim

import (
	"strconv"
	"time"

	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/transport"
)

// mostApplications lets a replacement outwait the verdict on its predecessor.
const mostApplications = 20

// session is a process's connection to the scheduler, and its node.Channel.
type session struct {
	id       scheduler.Session
	roster   scheduler.Roster
	up, down *path
	retry    func()
}

// apply asks for a place in the job. A replacement tries again until its predecessor is known to be gone.
func (p *process) apply(attempts int) {
	control := p.control
	if attempts == 0 || control.exited || control.writtenOff {
		p.writtenOff = true
		p.exit()
		return
	}
	s := &session{id: scheduler.Session(len(control.sessions)), up: newPath(p, control.process), down: newPath(control.process, p)}
	if p.replicated() && p.oneIn(5) {
		s.down.slowest = peerTimeout / 5 // it hears of each map long after the others
	}
	s.up.timedOut = func() { control.disconnect(s, "it was silent") }
	s.down.timedOut = func() { p.loseScheduler(s, errUnreachable) }
	s.retry = func() { p.apply(attempts - 1) }
	p.session = s
	control.sessions = append(control.sessions, s)
	contact := scheduler.Contact{PID: p.pid, Loops: p.loops, HostID: strconv.Itoa(p.host)}
	s.Send(scheduler.Message{Kind: scheduler.Join, Application: p.node.Application(contact, scheduler.Cores{})})
}

func (s *session) Send(message scheduler.Message) {
	control := s.up.from.control
	s.up.send(packet{kind: messageKind{control: message.Kind}, arrive: func() {
		if control.transcript != nil {
			control.log("the scheduler gets from %v: %s", s.up.from, describeMessage(message))
		}
		control.logic.Receive(s.id, message)
		control.answer()
	}})
}

func (s *session) Close() {
	s.up.hangUp(s.up.from.crashed, func() { s.up.from.control.disconnect(s, "its process ended") })
}

func (p *process) hear(s *session, message scheduler.Message) {
	if p.transcript != nil {
		p.log("%v hears: %s", p, describeMessage(message))
	}
	switch message.Kind {
	case scheduler.Missing:
	case scheduler.Stale, scheduler.Refused:
		p.require(p.control.formed() && (message.Kind == scheduler.Stale || p.doomed), "%v is refused: %v", p, message.Failure)
		p.note(p, "replacement is told to try again")
		p.session = nil
		p.After(peerTimeout/8, s.retry)
	case scheduler.Listed:
		s.roster.Size = p.node.Config.Size()
		p.require(s.roster.Add(message.Page), "%v gets a malformed roster", p)
	case scheduler.Welcome:
		for id, contact := range s.roster.Contacts {
			p.linker.Replace(id, contact)
		}
		p.node.Welcome(message.Node, &s.roster, s, &p.linker)
		for _, site := range p.node.Sites() {
			site.Loop.Pool.Source = takeSlab
		}
	default:
		p.node.Hear(message)
	}
}

func (p *process) loseScheduler(s *session, cause error) {
	if s != p.session {
		return
	}
	p.session = nil
	if p.welcomed() {
		p.node.LoseScheduler(cause)
	} else {
		p.apply(0)
	}
}

// controlPlane carries messages to and from the scheduler's state machine.
type controlPlane struct {
	*process
	logic    *scheduler.Scheduler
	sessions []*session
	flushDue bool
}

func (c *controlPlane) formed() bool { return c != nil && c.logic.Formed() }

func (c *controlPlane) leader() *process { return c.process }

// needsAnyOf reports whether the scheduler may stop without the processes that are gone.
func (c *controlPlane) needsAnyOf(gone func(*process) bool) bool { return gone(c.process) }

func (c *controlPlane) answer() {
	for _, delivery := range c.logic.Drain() {
		if len(delivery.To) > 0 {
			c.copies.observe(delivery.Message, c.sessions[delivery.To[0]].down.to)
		}
		for _, id := range delivery.To {
			to := c.sessions[id]
			to.down.send(packet{kind: messageKind{control: delivery.Message.Kind}, arrive: func() {
				if p := to.down.to; p.session == to {
					p.hear(to, delivery.Message)
				}
			}})
		}
	}
	if c.logic.HasNews() && !c.flushDue {
		c.flushDue = true
		c.After(c.upTo(5*time.Millisecond), func() {
			c.flushDue = false
			c.logic.Flush()
			c.answer()
		})
	}
	if ended, _ := c.logic.Outcome(); ended && c.role == config.Scheduler {
		c.exit()
	}
}

func (c *controlPlane) disconnect(from *session, cause string) {
	c.logic.Disconnected(from.id, cause)
	c.answer()
}

func (c *controlPlane) processEnded(p *process) {
	if p != c.process {
		return
	}
	for _, to := range c.sessions {
		to.down.hangUp(c.crashed, func() { to.down.to.loseScheduler(to, transport.ErrClosed) })
	}
}
