package control

import (
	"context"
	"fmt"
	"net"
	"sync/atomic"
	"time"

	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/transport"
)

// A visitor is a session that has the token but no place in the job: it has not applied, or was turned away.
const (
	// MaxVisitors is how many a scheduler keeps, beyond one for each node. The longest idle makes way for a new one.
	MaxVisitors = 256
	// MaxVisitorBytes bounds what a visitor has sent that has yet to be read.
	MaxVisitorBytes = 1 << 20
	// VisitorTimeout ends a visitor that sends no message.
	VisitorTimeout = time.Minute

	// maxEndedSessions bounds the ended sessions whose cause is remembered.
	maxEndedSessions = 4096
)

// session is the scheduler's end of one node's channel.
type session struct {
	*Channel
	id       scheduler.Session
	caller   string       // the node's host, or empty for the embedding node
	dataPort atomic.Value // a string, once the node has applied
}

type visit struct {
	idleSince time.Time
	timeout   *time.Timer
}

// endedSessions remembers why the latest sessions ended, for a node that comes back.
type endedSessions struct {
	causes map[scheduler.Session]string
	order  []scheduler.Session
}

func (e *endedSessions) add(id scheduler.Session, cause string) {
	if len(e.order) == maxEndedSessions {
		delete(e.causes, e.order[0])
		e.order = e.order[1:]
	}
	e.causes[id] = cause[:min(len(cause), maxFarewellBytes)]
	e.order = append(e.order, id)
}

func (s *Service) admit(socket *transport.Socket) {
	if opened := s.greet(socket); opened != nil {
		s.serve(opened)
	}
}

// greet authenticates a connection and gives it to its session, which it returns if that is new.
func (s *Service) greet(socket *transport.Socket) *session {
	var hello frame
	err := s.gate.AdmitWith(socket, func() (err error) {
		hello, err = readGreeting(socket)
		return err
	})
	if err != nil {
		s.log.Info("refused a connection to the scheduler", "from", socket.RemoteAddr(), "cause", err)
		return nil
	}
	if hello.number != 0 {
		s.resume(socket, hello)
		return nil
	}
	opened := s.open(hostOf(socket.RemoteAddr()))
	if opened == nil {
		_ = socket.Close()
		return nil
	}
	opened.answer(socket, 0)
	return opened
}

// answer ignores a failed write, which the line's first read meets again. A greeting fits any socket's buffer.
func (e *session) answer(socket net.Conn, received uint64) {
	hello := e.greeting(uint64(e.id))
	hello.body = []byte(socket.LocalAddr().String())
	_ = hello.writeTo(socket)
	e.attach(socket, received)
}

func (s *Service) resume(socket net.Conn, hello frame) {
	id := scheduler.Session(hello.number)
	s.mutex.Lock()
	resumed := s.sessions[id]
	cause, remembered := s.endedSessions.causes[id]
	s.mutex.Unlock()
	if resumed != nil {
		s.log.Info("a node dialed the scheduler again", "from", socket.RemoteAddr())
		resumed.answer(socket, hello.received)
		return
	}
	if !remembered {
		cause = "the scheduler no longer knows its session"
	}
	_ = newFarewell(cause).writeTo(socket)
	_ = socket.Close()
}

// open starts a session, or returns nil once the service is closed.
func (s *Service) open(caller string) (opened *session) {
	s.step(func() {
		s.lastSession++
		opened = &session{id: s.lastSession, caller: caller}
		var reconnect reconnector
		if caller != "" {
			reconnect = opened.reconnect
			s.reached = true
		}
		opened.Channel = newChannel(s.config, reconnect)
		s.sessions[opened.id] = opened
		s.beginVisit(opened)
	})
	return opened
}

func (e *session) reconnect(ctx context.Context, _ *Channel, hungUp bool) error {
	if !hungUp {
		return nil
	}
	dataPort, _ := e.dataPort.Load().(string)
	return awaitRedial(ctx, dataPort, redialWait+e.slack)
}

func (s *Service) serve(served *session) {
	for {
		message, err := served.Receive()
		if err != nil {
			s.endSession(served, err.Error())
			return
		}
		if !s.step(func() { s.receive(served, message) }) {
			return // Close has the session
		}
	}
}

func (s *Service) receive(from *session, message scheduler.Message) {
	if s.visits[from] != nil {
		if message.Kind == scheduler.Join && message.Application != nil {
			s.endVisit(from)
			from.maxIncomingBytes.Store(MaxQueuedBytes)
			from.dataPort.Store(dataPortAt(from.caller, message.Application.Contact.TCP))
		} else {
			s.beginVisit(from)
		}
	}
	s.scheduler.Receive(from.id, message)
}

func (s *Service) deliver(delivery scheduler.Delivery) {
	encoded := encode(delivery.Message)
	for _, id := range delivery.To {
		to := s.sessions[id]
		if to == nil {
			continue
		}
		to.sendEncoded(encoded)
		if kind := delivery.Message.Kind; kind == scheduler.Refused || kind == scheduler.Stale {
			s.beginVisit(to)
		}
	}
}

// endSession ends a session for good.
func (s *Service) endSession(ended *session, cause string) {
	// Two steps, so that a node that was only frozen can read on waking why it was dropped.
	s.step(func() { s.scheduler.Disconnected(ended.id, cause) })
	forgotten := s.step(func() {
		s.endVisit(ended)
		delete(s.sessions, ended.id)
		s.endedSessions.add(ended.id, cause)
	})
	if forgotten {
		ended.dismiss(cause)
	}
}

// beginVisit also renews one. It runs under the mutex, as do the two below.
func (s *Service) beginVisit(visitor *session) {
	s.endVisit(visitor)
	if limit := MaxVisitors + s.config.NumWorkers + s.config.NumServers; len(s.visits) >= limit {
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
