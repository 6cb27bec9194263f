package mesh

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/gradwire/gradwire/core/cluster"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/shm"
	"github.com/gradwire/gradwire/core/transport/tcp"
)

// With more nodes than this on a host, rings take their smaller size: their number grows as the square.
const crowdedHostNodes = 16

// Connect leads to Hooks.Linked for the peer. It does not block.
func (m *Mesh) Connect(peer int) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	if r := m.remotes[peer]; !r.dialing && r.stage != settled {
		r.dialing = true
		status.Go(m.hooks.Failed, func() { m.pursue(r) })
	}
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
	segment := m.reserve(r.contact)
	if segment != nil {
		network, address = "unix", r.contact.Unix
	}
	socket, reply, err := m.introduce(ctx, r, network, address, introduction{Lanes: uint16(m.config.Connections)})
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
		link, err = m.join(r, nil, int(reply.Lanes))
	case segment != nil:
		link, err = asLink(shm.Offer(socket, segment))
	default:
		if link, err = m.overNetwork(r, socket, m.config.Connections); err != nil && status.CodeOf(err) != status.Config {
			m.abandon(r)
			return err
		}
	}
	m.settle(r, link, err)
	return err
}

func (m *Mesh) reserve(peer cluster.Contact) *shm.Segment {
	if m.Contact.Unix == "" || peer.Unix == "" || peer.HostID != m.Contact.HostID {
		return nil
	}
	ringBytes := shm.MaxRingBytes
	if m.LocalNodes() > crowdedHostNodes {
		ringBytes = shm.MinRingBytes
	}
	segment, err := shm.Reserve(ringBytes)
	if err != nil {
		m.fallBack(err)
	}
	return segment
}

// acceptLink answers a dial for a new link.
func (m *Mesh) acceptLink(r *remote, socket *transport.Socket, lanes int) {
	if reply := m.judge(r); reply.Verdict != accepted {
		turnAway(socket, reply)
		return
	}
	answer{Verdict: accepted}.send(socket)
	var link transport.Link
	var err error
	if _, shared := socket.Conn.(*net.UnixConn); shared {
		link, err = asLink(shm.Accept(socket))
	} else {
		link, err = m.overNetwork(r, socket, lanes)
	}
	if err != nil && status.CodeOf(err) != status.Config {
		m.abandon(r) // the dialer tries again, or reports it
		return
	}
	m.settle(r, link, err)
}

func (m *Mesh) overNetwork(r *remote, socket *transport.Socket, lanes int) (transport.Link, error) {
	if link, err := m.upgrade(r, socket); link != nil || err != nil {
		return link, err
	}
	return m.join(r, socket, lanes)
}

func (m *Mesh) join(r *remote, first *transport.Socket, lanes int) (transport.Link, error) {
	if lanes == 0 { // the other end has settled on something else than a TCP link, or on none
		return nil, errRefused
	}
	bundle, err := tcp.Join(first, tcp.Options{
		Lanes: lanes, Leads: m.self < r.id, PeerTimeout: m.config.PeerTimeout, Failed: m.hooks.Failed,
		Redial: func(ctx context.Context, lane int, number uint32) (*transport.Socket, error) {
			socket, _, err := m.introduce(ctx, r, "tcp", m.address(r), introduction{Lane: uint16(lane), Number: number})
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
		r.bundle, r.lanes = bundle, lanes
	}
	return asLink(bundle, err)
}

// acceptLane answers a dial for a lane of a TCP link.
func (m *Mesh) acceptLane(r *remote, socket *transport.Socket, caller introduction) {
	switch stage, bundle := m.progress(r); {
	case bundle != nil && bundle.Resumable(int(caller.Lane)):
		answer{Verdict: accepted}.send(socket)
		bundle.Resume(socket, int(caller.Lane), caller.Number)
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
