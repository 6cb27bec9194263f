package sim

import (
	"time"

	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/transport"
)

// singleScheduler is the control plane of a job whose scheduler runs in one process. Most replicated jobs have one too,
// since it is several times cheaper to simulate than voters.
type singleScheduler struct {
	*process
	machine     *scheduler.Scheduler
	connections []*connection // by session
	newsPause   time.Duration
	flushDue    bool
	opened      bool // by any worker
}

// connection is a session's node.Channel.
type connection struct {
	*session
	to     *singleScheduler
	number scheduler.Session
	up     *path
}

func (s *singleScheduler) connect(from *session) bool {
	if s.exited || s.writtenOff {
		return false
	}
	c := &connection{session: from, to: s, number: scheduler.Session(len(s.connections)), up: newPath(from.process, s.process)}
	c.up.timedOut = func() { s.disconnect(c, "it was silent") }
	from.newNews(s.process).timedOut = func() { from.lose(errUnreachable) }
	from.channel = c
	s.connections = append(s.connections, c)
	return true
}

func (c *connection) Send(message scheduler.Message) {
	c.up.send(packet{kind: messageKind{control: message.Kind}, arrive: func() {
		if c.transcript != nil {
			c.log("the scheduler gets from %v: %s", c.process, describeMessage(message))
		}
		c.to.opened = c.to.opened || message.Kind == scheduler.Open
		if message.Kind == scheduler.Join {
			c.early = c.formed() && !c.to.opened
		}
		c.to.machine.Receive(c.number, message)
		c.to.answer()
	}})
}

func (c *connection) Close() {
	c.up.hangUp(c.crashed, func() { c.to.disconnect(c, "its process ended") })
}

func (s *singleScheduler) disconnect(from *connection, cause string) {
	s.machine.Disconnected(from.number, cause)
	s.answer()
}

func (s *singleScheduler) answer() {
	for _, delivery := range s.machine.Drain() {
		s.copies.observe(delivery.Message, s.connections[delivery.To[0]].process)
		for _, number := range delivery.To {
			to := s.connections[number]
			to.news.send(packet{kind: messageKind{control: delivery.Message.Kind}, arrive: func() { to.hear(delivery.Message) }})
		}
	}
	if s.machine.HasNews() && !s.flushDue {
		s.flushDue = true
		s.After(s.upTo(s.newsPause), func() {
			s.flushDue = false
			s.machine.Flush()
			s.answer()
		})
	}
	if ended, _ := s.machine.Outcome(); ended && s.role == config.Scheduler {
		s.exit()
	}
}

func (s *singleScheduler) processEnded(p *process) {
	if p != s.process {
		return
	}
	for _, to := range s.connections {
		to.news.hangUp(s.crashed, func() { to.lose(transport.ErrClosed) })
	}
}

func (s *singleScheduler) logic() *scheduler.Scheduler              { return s.machine }
func (s *singleScheduler) leader() *process                         { return s.process }
func (s *singleScheduler) needsAnyOf(gone func(*process) bool) bool { return gone(s.process) }
func (s *singleScheduler) letsGo(*process) bool                     { return true }
func (s *singleScheduler) restart()                                 {}
func (s *singleScheduler) wake()                                    {}
