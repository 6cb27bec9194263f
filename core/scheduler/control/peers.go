package control

import (
	"bufio"
	"context"
	"errors"
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/scheduler/quorum"
	"github.com/gradwire/gradwire/core/transport"
)

// Each voter keeps a connection to each other, on which only it speaks. Raft sends again whatever is lost.

const (
	// maxPacketBytes holds a snapshot.
	maxPacketBytes = 1 << 30
	// Once maxPeerQueueBytes wait for a voter, further packets are dropped.
	maxPeerQueueBytes = 8 << 20
	// After unsettledTicks without the voters that it wants, a leader warns.
	unsettledTicks = 40 * quorum.ElectionTicks
	// trimInterval is how often the voters forget the messages that sessions have acknowledged.
	trimInterval = 500 * time.Millisecond
)

// peers is guarded by its service's mutex.
type peers struct {
	outbound map[quorum.ID]*peer
	// callers has the addresses of those that are connected. A recruit must answer the leader before it knows any member.
	callers map[*transport.Socket]quorum.Member
}

func newPeers() peers {
	return peers{outbound: map[quorum.ID]*peer{}, callers: map[*transport.Socket]quorum.Member{}}
}

// close runs once the service takes no more steps.
func (p peers) close() {
	for socket := range p.callers {
		_ = socket.Close()
	}
}

// peer is the way to one voter.
type peer struct {
	stop  func()
	woken chan struct{}

	mutex  sync.Mutex
	queued []byte
}

func (p *peer) push(body []byte) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if len(p.queued) < maxPeerQueueBytes {
		p.queued = frame{kind: packet, body: body}.appendTo(p.queued)
	}
	select {
	case p.woken <- struct{}{}:
	default:
	}
}

func (p *peer) take() (queued []byte) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	queued, p.queued = p.queued, nil
	return queued
}

func (s *Service) electionTimeout() time.Duration {
	return electionTimeout(s.config.PeerTimeout, Slack(s.config))
}

// every counts no time for which the process was suspended.
func every(ctx context.Context, interval time.Duration, work func()) {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
			work()
		}
	}
}

func (s *Service) keepTime(ctx context.Context) {
	every(ctx, trimInterval, func() {
		s.step(func() {
			for id, each := range s.sessions {
				acknowledged, _ := each.progress()
				s.voter.Acknowledge(id, acknowledged)
			}
		})
	})
}

// The next five run under the mutex.

func (s *Service) beginReplication() {
	s.replicated = true
	if !s.founder {
		s.watch(s.keepTime)
	}
	s.watch(func(ctx context.Context) {
		every(ctx, s.electionTimeout()/quorum.ElectionTicks, func() { s.step(s.tick) })
	})
	s.keepRendezvous()
}

// tick lets a process that is no member rest. It keeps its log, in case it is chosen again.
func (s *Service) tick() {
	members := s.own.voters.latest()
	_, member := members.Find(s.self)
	if member || s.voter.Serving() {
		s.voter.Tick()
	}
	if s.voter.Unsettled() == unsettledTicks {
		s.log.Warn("the scheduler cannot reach the processes that should keep its copies, so the job may not survive the loss "+
			"of this one; let its hosts reach each other on all ports, over GRADWIRE_INTERFACE if that is set", "members", members.Members)
	}
	for id, to := range s.peers.outbound {
		if _, other := members.Find(id); (!member || !other) && s.callerAddress(id) == "" {
			to.stop()
			delete(s.peers.outbound, id)
		}
	}
}

func (s *Service) reconfigured(membership quorum.Membership) {
	s.own.voters.learn(membership)
	if !s.replicated {
		s.beginReplication()
	}
	if s.voter.Serving() {
		s.log.Debug("the scheduler's voters have changed", "members", membership.Members)
	}
	// The connections are made ahead of need, since one that breaks is the first sign of a death.
	for _, member := range membership.Members {
		if member.ID != s.self {
			s.peerAt(member.ID, member.Address)
		}
	}
}

func (s *Service) callerAddress(id quorum.ID) string {
	for _, caller := range s.peers.callers {
		if caller.ID == id {
			return caller.Address
		}
	}
	return ""
}

func (s *Service) sendPacket(sent quorum.Packet) {
	member, is := s.voter.Membership().Find(sent.To)
	if !is {
		member.Address = s.callerAddress(sent.To)
	}
	if member.Address != "" {
		s.peerAt(sent.To, member.Address).push(sent.Body)
	}
}

func (s *Service) peerAt(id quorum.ID, address string) *peer {
	if s.peers.outbound[id] == nil {
		ctx, stop := context.WithCancel(s.watching)
		to := &peer{stop: stop, woken: make(chan struct{}, 1)}
		s.peers.outbound[id] = to
		way := route{address: s.own.voters.resolve(address), token: s.config.Token, job: s.gate.Job}
		hello := frame{kind: call, number: uint64(id), received: uint64(s.self), body: []byte(s.address())}
		s.watch(func(context.Context) { s.keepCalling(ctx, to, way, hello) })
	}
	return s.peers.outbound[id]
}

func (s *Service) keepCalling(ctx context.Context, to *peer, way route, hello frame) {
	for ctx.Err() == nil {
		_ = retry(ctx, func() (bool, error) {
			socket, err := connect(ctx, way.address, redialConnectTimeout)
			if err == nil {
				_, _, err = way.open(ctx, socket, hello, redialHandshakeTimeout)
			}
			if err == nil {
				to.speak(ctx, socket, 2*s.electionTimeout())
				return true, nil
			}
			to.take()
			if absent(err) || errors.Is(err, errHungUp) {
				s.step(func() { s.voter.Refused(quorum.ID(hello.number)) })
			}
			return false, nil
		})
	}
}

// speak writes until the connection breaks, or what it wrote has gone unacknowledged for patience. TCP's own retries
// could sleep through the end of an outage.
func (p *peer) speak(ctx context.Context, socket *transport.Socket, patience time.Duration) {
	if raw, err := socket.Conn.(*net.TCPConn).SyscallConn(); err == nil {
		_ = raw.Control(func(descriptor uintptr) {
			_ = unix.SetsockoptInt(int(descriptor), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(patience.Milliseconds()))
		})
	}
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	context.AfterFunc(ctx, func() { _ = socket.Close() })
	go func() {
		_, _ = socket.Read(make([]byte, 1))
		hangUp()
	}()
	for {
		select {
		case <-ctx.Done():
			return
		case <-p.woken:
			if _, err := socket.Write(p.take()); err != nil {
				return
			}
		}
	}
}

// takeCall hears another voter for as long as its connection lasts.
func (s *Service) takeCall(socket *transport.Socket, hello frame) {
	defer socket.Close()
	var here bool
	running := s.step(func() {
		if here = s.replicated && quorum.ID(hello.number) == s.self; here {
			s.peers.callers[socket] = quorum.Member{ID: quorum.ID(hello.received), Address: string(hello.body)}
		}
	})
	if !here {
		if running {
			_ = newFarewell("").writeTo(socket)
		}
		return
	}
	defer s.step(func() { delete(s.peers.callers, socket) })
	err := frame{kind: greeting}.writeTo(socket)
	for reader := bufio.NewReader(socket); err == nil && running; {
		var next frame
		if next, err = readFrame(reader, func() int { return maxPacketBytes }); err == nil {
			running = s.step(func() { err = s.voter.Step(next.body) })
		}
	}
	s.log.Debug("a voter's connection has ended", "from", socket.RemoteAddr(), "cause", err)
}
