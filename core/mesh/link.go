package mesh

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"time"

	"github.com/gradwire/gradwire/core/cluster"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/handshake"
	"github.com/gradwire/gradwire/core/transport/shm"
	"github.com/gradwire/gradwire/core/transport/tcp"
)

// With more nodes than this on a host, rings take their smaller size: their number grows as the square.
const crowdedHostNodes = 16

// introduction is what a dialer says after the handshake.
type introduction struct {
	Node uint32
	// The dialer's incarnation, and the one that it means to reach.
	Incarnation, Callee uint32
	// This is connection Lane of Lanes.
	Lane, Lanes uint16
}

var errLaneMissing = errors.New("one of the link's connections was not made")

// Connect leads to Hooks.Linked for the peer. It does not block.
func (m *Mesh) Connect(peer int) {
	if r, _ := m.present(peer); m.claim(r) {
		status.Go(m.hooks.Failed, func() {
			if link, err := m.dial(r); link != nil || err != nil {
				m.hooks.Linked(peer, r.contact.Incarnation, link, err)
			}
		})
	}
}

// dial returns neither a link nor an error if the peer's own dial prevails.
func (m *Mesh) dial(r *remote) (transport.Link, error) {
	contact := r.contact
	if segment := m.reserve(contact); segment != nil {
		socket, err := m.introduce(r, "unix", contact.Unix, 0, 1)
		if socket == nil {
			segment.Close()
			return nil, err
		}
		return asLink(shm.Offer(socket, segment))
	}
	name, port, _ := net.SplitHostPort(contact.TCP)
	if name == "" {
		name = m.schedulerHost
	}
	var sockets []*transport.Socket
	for lane := range m.config.Connections {
		socket, err := m.introduce(r, "tcp", net.JoinHostPort(name, port), lane, m.config.Connections)
		if socket == nil {
			if closeAll(sockets); err == nil && lane > 0 {
				err = errLaneMissing
			}
			return nil, err
		}
		if lane == 0 {
			if link, err := m.upgrade(r, socket); link != nil || err != nil {
				return link, err
			}
		}
		sockets = append(sockets, socket)
	}
	return tcp.Join(sockets, m.config.PeerTimeout)
}

func closeAll(sockets []*transport.Socket) {
	for _, socket := range sockets {
		_ = socket.Close()
	}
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

func (m *Mesh) introduce(r *remote, network, address string, lane, lanes int) (*transport.Socket, error) {
	ctx, cancel := context.WithTimeout(r.ctx, m.config.PeerTimeout)
	defer cancel()
	socket, err := transport.Dial(ctx, network, address)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(m.ctx, func() { _ = socket.Close() })()
	_ = socket.SetDeadline(time.Now().Add(m.config.PeerTimeout))
	var verdict [1]byte
	if _, err = handshake.Dial(socket, m.config.Token, m.gate.Job); err == nil {
		if err = binary.Write(socket, binary.LittleEndian, introduction{uint32(m.self), uint32(m.incarnation), uint32(r.contact.Incarnation), uint16(lane), uint16(lanes)}); err == nil {
			_, err = io.ReadFull(socket, verdict[:])
		}
	}
	if verdict[0] != 1 {
		_ = socket.Close()
		return nil, err
	}
	return socket, nil
}

func (m *Mesh) accept(socket *transport.Socket) {
	if err := m.gate.Admit(socket); err != nil {
		m.log.Info("refused a data connection", "from", socket.RemoteAddr(), "cause", err)
		return
	}
	defer context.AfterFunc(m.ctx, func() { _ = socket.Close() })()
	_ = socket.SetDeadline(time.Now().Add(m.config.PeerTimeout))
	var caller introduction
	err := binary.Read(socket, binary.LittleEndian, &caller)
	var r *remote
	if err == nil && caller.Lane < caller.Lanes && caller.Lanes <= config.MaxConnections {
		r = m.identify(caller)
	}
	valid := r != nil
	switch {
	case valid && caller.Lane > 0 && m.passOn(r, socket):
	case valid && caller.Lane == 0 && (m.claim(r) || r.id < m.self):
		link, err := m.complete(r, socket, caller)
		m.hooks.Linked(r.id, r.contact.Incarnation, link, err)
	default:
		_, _ = socket.Write([]byte{0})
		_ = socket.Close()
	}
}

// passOn gives a further connection to the call of complete that waits for it.
func (m *Mesh) passOn(r *remote, socket *transport.Socket) bool {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	select {
	case r.joining <- socket:
		return true
	default:
		return false
	}
}

func (m *Mesh) complete(r *remote, first *transport.Socket, caller introduction) (transport.Link, error) {
	further := make(chan *transport.Socket, 1)
	m.mutex.Lock()
	r.joining = further
	m.mutex.Unlock()
	defer func() {
		m.mutex.Lock()
		r.joining = nil
		m.mutex.Unlock()
	}()
	_, _ = first.Write([]byte{1}) // a failure shows in the link
	if _, shared := first.Conn.(*net.UnixConn); shared {
		return asLink(shm.Accept(first))
	}
	if link, err := m.upgrade(r, first); link != nil || err != nil {
		return link, err
	}
	ctx, cancel := context.WithTimeout(m.ctx, m.config.PeerTimeout)
	defer cancel()
	sockets := []*transport.Socket{first}
	for len(sockets) < int(caller.Lanes) {
		select {
		case socket := <-further:
			_, _ = socket.Write([]byte{1})
			sockets = append(sockets, socket)
		case <-ctx.Done():
			closeAll(sockets)
			return nil, errLaneMissing
		}
	}
	return tcp.Join(sockets, m.config.PeerTimeout)
}

// asLink keeps a nil pointer from becoming an interface that is not nil.
func asLink[L transport.Link](link L, err error) (transport.Link, error) {
	if err != nil {
		return nil, err
	}
	return link, nil
}
