package mesh

import (
	"context"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/inproc"
	"github.com/gradwire/gradwire/core/transport/shm"
	"github.com/gradwire/gradwire/core/transport/tcp"
)

// Connect leads to Hooks.Linked for the route, whose ends must be two loops. It does not block.
func (m *Mesh) Connect(route Route) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	connect := m.pursue
	if route.Peer == m.self {
		connect = m.pair
		route.From, route.To = min(route.From, route.To), max(route.From, route.To)
	}
	if r := m.peer(route.Peer).remote(route); !r.dialing && r.stage != settled {
		r.dialing = true
		status.Go(m.hooks.Failed, func() { connect(r) })
	}
}

// pair links two loops of this node.
func (m *Mesh) pair(r *remote) {
	near, far, err := inproc.Pair()
	m.hooks.Linked(r.route, m.incarnation, near, err)
	m.hooks.Linked(Route{From: r.route.To, Peer: m.self, To: r.route.From}, m.incarnation, far, err)
}

// pursue dials until either end has made the link, or it is clear that neither will.
func (m *Mesh) pursue(r *remote) {
	ctx, cancel := context.WithTimeout(r.ctx, m.config.PeerTimeout)
	defer cancel()
	err := errBusy
	for delay := time.Millisecond; ; delay = transport.NextDelay(delay) {
		switch stage, _ := m.progress(r); {
		case stage == settled:
			return
		case stage == settling: // by the peer's dial, which may yet fail
		case ctx.Err() == nil && !errors.Is(err, transport.ErrClosed):
			err = m.dial(ctx, r)
		case m.begin(r):
			m.settle(r, nil, m.explain(r, err))
			return
		}
		select {
		case <-time.After(delay):
		case <-m.ctx.Done():
			return
		}
	}
}

func (m *Mesh) explain(r *remote, last error) error {
	switch {
	case r.ctx.Err() != nil:
		return context.Cause(r.ctx)
	case errors.Is(last, transport.ErrClosed):
		return last
	default:
		return fmt.Errorf("it could not be reached for %v (GRADWIRE_PEER_TIMEOUT): %w", m.config.PeerTimeout, last)
	}
}

// dial is one attempt to settle the link.
func (m *Mesh) dial(ctx context.Context, r *remote) error {
	network, address := "tcp", m.address(r)
	subflows := max(1, m.config.Connections)
	segment := m.reserve(r)
	if segment != nil {
		network, address = "unix", r.contact.Unix
	}
	socket, reply, err := m.introduce(ctx, r, network, address, introduction{Subflows: uint16(subflows)})
	if segment != nil && errors.Is(err, syscall.ECONNREFUSED) {
		// The peer is dead, or it is on a clone of this machine. Its TCP port tells which.
		segment.Close()
		segment = nil
		socket, reply, err = m.introduce(ctx, r, "tcp", m.address(r), introduction{Subflows: uint16(subflows)})
	}
	if err == nil && !m.begin(r) {
		_ = socket.Close()
		err = errBusy
	}
	if segment != nil && (err != nil || reply.Verdict != accepted) {
		segment.Close()
	}
	if err != nil {
		return err
	}
	var link transport.Link
	switch {
	case reply.Verdict == linked:
		_ = socket.Close()
		link, err = m.join(r, nil, terms{int(reply.Subflows), reply.WithinHost})
	case segment != nil:
		link, err = asLink(shm.Offer(socket, segment, m.region))
	default:
		if link, err = m.overNetwork(r, socket, terms{subflows, reply.WithinHost}); err != nil && status.CodeOf(err) != status.Config {
			m.abandon(r)
			return err
		}
	}
	m.settle(r, link, err)
	return err
}

func (m *Mesh) reserve(r *remote) *shm.Segment {
	if m.Contact.Unix == "" || r.contact.Unix == "" || r.contact.HostID != m.Contact.HostID {
		return nil
	}
	segment, err := shm.Reserve()
	if err != nil {
		m.fallBack(err)
	}
	return segment
}

// acceptLink answers a dial for a new link.
func (m *Mesh) acceptLink(r *remote, socket *transport.Socket, agreed terms) {
	if reply := m.judge(r); reply.Verdict != accepted {
		turnAway(socket, reply)
		return
	}
	answer{Verdict: accepted, WithinHost: agreed.withinHost}.send(socket)
	var link transport.Link
	var err error
	if _, shared := socket.Conn.(*net.UnixConn); shared {
		link, err = asLink(shm.Accept(socket, m.region))
	} else {
		link, err = m.overNetwork(r, socket, agreed)
	}
	if err != nil && status.CodeOf(err) != status.Config {
		m.abandon(r) // the dialer tries again, or reports it
		return
	}
	m.settle(r, link, err)
}

func (m *Mesh) overNetwork(r *remote, socket *transport.Socket, agreed terms) (transport.Link, error) {
	if link, err := m.upgrade(r, socket); link != nil || err != nil {
		return link, err
	}
	return m.join(r, socket, agreed)
}

func (m *Mesh) seals(withinHost bool) bool {
	return m.config.Encryption == config.EncryptEverything || m.config.Encryption == config.EncryptBetweenHosts && !withinHost
}

func (m *Mesh) join(r *remote, first *transport.Socket, agreed terms) (transport.Link, error) {
	if agreed.subflows == 0 { // the other end has settled on something else than a TCP link, or on none
		return nil, errRefused
	}
	var striper tcp.Striper
	if !agreed.withinHost && m.config.Connections == 0 {
		striper = &m.tuner
	}
	bundle, err := tcp.Join(first, tcp.Options{
		Subflows: agreed.subflows, Striper: striper, Sealed: m.seals(agreed.withinHost), WithinHost: agreed.withinHost,
		Leads: m.self < r.id, PeerTimeout: m.config.PeerTimeout, Failed: m.hooks.Failed,
		Redial: func(ctx context.Context, subflow int, number uint32) (*transport.Socket, error) {
			socket, _, err := m.introduce(ctx, r, "tcp", m.address(r), introduction{Subflow: uint16(subflow), Number: number})
			return socket, err
		},
		Reconnected: func() {
			m.reconnections.Add(1)
			status.Go(m.hooks.Failed, func() { m.log.Info("re-made a dropped connection", "peer", m.roster.Name(r.id)) })
		},
	})
	m.mutex.Lock()
	defer m.mutex.Unlock()
	if err == nil {
		r.bundle, r.terms = bundle, agreed
	}
	return asLink(bundle, err)
}

// acceptSubflow answers a dial for a subflow of a TCP link.
func (m *Mesh) acceptSubflow(r *remote, socket *transport.Socket, caller introduction) {
	switch stage, bundle := m.progress(r); {
	case bundle != nil && !bundle.Encrypted() && m.seals(m.staysInHost(r, socket, caller.Ports)):
		turnAway(socket, answer{Verdict: refused}) // It would carry plain frames out of the host.
	case bundle != nil && bundle.Resumable(int(caller.Subflow)):
		answer{Verdict: accepted}.send(socket)
		bundle.Resume(socket, int(caller.Subflow), caller.Number)
	case stage != settled:
		turnAway(socket, answer{Verdict: busy})
	default:
		turnAway(socket, answer{Verdict: refused})
	}
}

// Reconnections counts the TCP connections that have replaced a dropped one.
func (m *Mesh) Reconnections() uint64 { return m.reconnections.Load() }

// asLink keeps a nil pointer from becoming an interface that is not nil.
func asLink[L transport.Link](link L, err error) (transport.Link, error) {
	if err != nil {
		return nil, err
	}
	return link, nil
}
