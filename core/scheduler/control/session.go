package control

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"sync/atomic"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/scheduler/quorum"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/handshake"
)

// A visitor is a session that has the token but no place in the job: it has not applied, or was turned away.
const (
	// MaxVisitors is how many a scheduler keeps, beyond one for each node. The longest idle makes way for a new one.
	MaxVisitors = 256
	// MaxVisitorBytes bounds what a visitor has sent that has yet to be read.
	MaxVisitorBytes = 1 << 20
	// VisitorTimeout ends a visitor that sends no message.
	VisitorTimeout = time.Minute

	// officeWait is how long a voter that does not lead keeps a node that wants to resume, in case it soon does.
	officeWait = 200 * time.Millisecond
)

// session is the leader's end of one process's channel.
type session struct {
	*Channel
	id       quorum.ID
	caller   string       // the process's host, or empty for the first scheduler's own
	dataPort atomic.Value // a string, once the process has applied
}

type visit struct {
	idleSince time.Time
	timeout   *time.Timer
}

func (s *Service) admit(socket *transport.Socket) { s.greet(socket, false) }

// greet authenticates a connection, and gives it to whatever it asks for. A signpost is a listener at which
// no session begins.
func (s *Service) greet(socket *transport.Socket, signpost bool) {
	var hello frame
	err := s.gate.AdmitWith(socket, func() (err error) {
		hello, err = readGreeting(socket)
		return err
	})
	switch {
	case errors.Is(err, handshake.ErrReader):
	case err != nil:
		s.log.Info("refused a connection to the scheduler", "from", socket.RemoteAddr(), "cause", err)
	case hello.kind == call:
		s.takeCall(socket, hello)
	case hello.kind == invitation:
		s.takeInvitation(hello, socket.RemoteAddr())
		_ = socket.Close()
	case signpost:
		s.redirect(socket)
	case hello.number != 0:
		s.resume(socket, hello)
	default:
		s.begin(socket)
	}
}

func (s *Service) card(socket net.Conn) card {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	own := card{ID: s.self, Address: s.address(), ArrivedAt: socket.LocalAddr().String(),
		Size: s.config.Size(), Dedicated: s.config.Role == config.Scheduler}
	if s.replicated {
		own.Membership = s.own.voters.latest()
		if c := s.own; c.LocalHost != "" && c.LocalHost != c.SchedulerHost {
			own.Home = c.SchedulerHost
		}
	}
	return own
}

// redirect only hangs up if there is no other voter.
func (s *Service) redirect(socket net.Conn) {
	if own := s.card(socket); own.Membership.Version > 0 {
		_ = own.in(redirect).writeTo(socket)
	}
	_ = socket.Close()
}

// answer ignores a failed write, which the line's first read meets again. A greeting fits any socket's buffer.
func (s *Service) answer(to *session, socket net.Conn, received uint64) {
	hello := to.greeting(uint64(to.id))
	hello.body = s.card(socket).in(greeting).body
	_ = hello.writeTo(socket)
	to.attach(socket, received)
}

func (s *Service) begin(socket net.Conn) {
	committed := make(chan *session, 1)
	if !s.step(func() { s.open(hostOf(socket.RemoteAddr()), func(opened *session) { committed <- opened }) }) {
		committed <- nil
	}
	if opened := <-committed; opened != nil {
		s.answer(opened, socket, 0)
	} else {
		s.redirect(socket)
	}
}

func (s *Service) resume(socket net.Conn, hello frame) {
	id := quorum.ID(hello.number)
	s.mutex.Lock()
	tookOffice, follows := s.tookOffice, !s.voter.Serving()
	s.mutex.Unlock()
	if follows {
		select {
		case <-tookOffice:
		case <-time.After(officeWait):
		case <-s.watching.Done():
		}
	}
	s.mutex.Lock()
	resumed := s.sessions[id]
	cause, ended := s.voter.Cause(id)
	s.ownIsHere = s.ownIsHere || resumed != nil && id == s.self
	s.mutex.Unlock()
	switch {
	case resumed != nil:
		s.log.Info("a node dialed the scheduler again", "from", socket.RemoteAddr())
		s.answer(resumed, socket, hello.received)
	case ended:
		_ = newFarewell(cause).writeTo(socket)
		_ = socket.Close()
	default:
		s.redirect(socket)
	}
}

// Everything from here on runs under the mutex, except reconnect and serve.

// open calls committed once, with the new session, or with nil if there will be none.
func (s *Service) open(caller string, committed func(*session)) {
	id := s.voter.Open()
	if id == 0 {
		committed(nil)
		return
	}
	s.reached = s.reached || caller != ""
	s.opening[id] = func(opened *session) {
		if opened != nil {
			opened.caller = caller
		}
		committed(opened)
	}
}

func (s *Service) opened(id quorum.ID) {
	opened := s.newSession(id, 0)
	s.beginVisit(opened)
	s.opening[id](opened)
	delete(s.opening, id)
}

func (s *Service) failOpenings() {
	for _, committed := range s.opening {
		committed(nil)
	}
	clear(s.opening)
}

func (s *Service) newSession(id quorum.ID, received uint64) *session {
	made := &session{id: id}
	made.Channel = newChannel(s.config, end{reconnect: made.reconnect, leads: true})
	s.sessions[id] = made
	status.Go(s.crashed, func() { s.serve(made, received) })
	return made
}

// takeOffice gives every session the peer timeout to resume, and meanwhile asks each one's port whether it is dead.
func (s *Service) takeOffice(sessions []quorum.Inherited) {
	s.log.Info("leads the scheduler")
	for _, from := range sessions {
		inherited := s.newSession(from.ID, from.Received)
		port := s.own.voters.resolve(from.Port)
		inherited.caller, _, _ = net.SplitHostPort(port)
		switch {
		case from.Port == "":
			s.beginVisit(inherited)
		case s.config.Role == config.Scheduler && s.config.Interface != "" && !onOwnNetwork(inherited.caller):
			inherited.dataPort.Store("")
		default:
			inherited.dataPort.Store(port)
		}
		inherited.inherit(from, time.Duration(from.Silent)*s.electionTimeout()/quorum.ElectionTicks)
	}
	close(s.tookOffice)
	s.tookOffice = make(chan struct{})
}

func (s *Service) abandonSessions() {
	s.failOpenings()
	for _, each := range s.sessions {
		s.endVisit(each)
		each.abandon()
	}
	clear(s.sessions)
	s.ownIsHere = false
}

func (e *session) reconnect(ctx context.Context, _ *Channel, hungUp bool) error {
	switch dataPort, applied := e.dataPort.Load().(string); {
	case !hungUp || applied && dataPort == "":
		return nil
	case applied:
		return watchPort(ctx, dataPort)
	}
	select {
	case <-ctx.Done():
	case <-time.After(redialWait + e.slack):
	}
	return fmt.Errorf("its connection closed, and it did not dial again within %v", (redialWait + e.slack).Round(time.Second))
}

// serve proposes a session's messages, from the one with that number, and then its end.
func (s *Service) serve(served *session, number uint64) {
	for current := true; current; number++ {
		body, err := served.next()
		current = false
		s.step(func() {
			switch {
			case s.sessions[served.id] != served:
			case err != nil:
				s.voter.End(served.id, err.Error())
			default:
				current = true
				s.noteVisit(served, body)
				s.voter.Receive(served.id, number, body)
			}
		})
	}
}

// noteVisit ends the visit of a session that applies, and renews any other.
func (s *Service) noteVisit(from *session, body []byte) {
	if s.visits[from] == nil {
		return
	}
	var message scheduler.Message
	var port string
	if note, _ := quorum.ParseNote(body); note.Kind == quorum.Standby {
		port = note.Address
	} else if json.Unmarshal(body, &message) == nil && message.Kind == scheduler.Join && message.Application != nil {
		port = message.Application.Contact.TCP
	} else {
		s.beginVisit(from)
		return
	}
	s.endVisit(from)
	from.maxIncomingBytes.Store(MaxQueuedBytes)
	from.dataPort.Store(dataPortAt(from.caller, port))
}

func (s *Service) deliver(output quorum.Output) {
	for _, id := range output.To {
		to := s.sessions[id]
		if to == nil {
			continue
		}
		to.sendEncoded(output.Body)
		if output.Kind == scheduler.Refused || output.Kind == scheduler.Stale {
			s.beginVisit(to)
		}
	}
}

// forget ends a session for good.
func (s *Service) forget(id quorum.ID, cause string) {
	if ended := s.sessions[id]; ended != nil {
		s.endVisit(ended)
		delete(s.sessions, id)
		status.Go(s.crashed, func() { ended.dismiss(cause) })
	}
}

// beginVisit also renews one.
func (s *Service) beginVisit(visitor *session) {
	s.endVisit(visitor)
	if limit := MaxVisitors + s.gate.Nodes; len(s.visits) >= limit {
		evicted := s.longestIdle()
		s.endVisit(evicted)
		evicted.fail(fmt.Errorf("it had not joined, and the scheduler keeps only %d such connections", limit))
	}
	visitor.maxIncomingBytes.Store(MaxVisitorBytes)
	s.visits[visitor] = &visit{time.Now(), time.AfterFunc(VisitorTimeout, func() {
		visitor.fail(fmt.Errorf("it neither joined nor asked anything for %v", VisitorTimeout))
	})}
}

func (s *Service) endVisit(visitor *session) {
	if visit := s.visits[visitor]; visit != nil {
		visit.timeout.Stop()
		delete(s.visits, visitor)
	}
}

func (s *Service) longestIdle() (found *session) {
	for visitor, visit := range s.visits {
		if found == nil || visit.idleSince.Before(s.visits[found].idleSince) {
			found = visitor
		}
	}
	return found
}
