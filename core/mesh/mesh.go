// Package mesh opens the data links between a job's nodes, each when it is first needed, and chooses its transport.
//
// Either end may dial. After the handshake the dialer sends its node ID and the listener answers one byte: 1 to
// go on, or 0 if it is dialing too and has the lower ID, in which case its own connection becomes the link.
package mesh

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"io"
	"log/slog"
	"net"
	"os"
	"sync"
	"time"

	"github.com/gradwire/gradwire/core/cluster"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/host"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/handshake"
	"github.com/gradwire/gradwire/core/transport/shm"
	"github.com/gradwire/gradwire/core/transport/tcp"
)

// With more nodes than this on a host, rings take their smaller size: their number grows as the square.
const crowdedHostNodes = 16

// Hooks run on the mesh's goroutines.
type Hooks struct {
	// Linked hands over a peer's link, or says why there will be none.
	Linked func(peer int, link transport.Link, err error)
	// Failed reports a panic.
	Failed func(error)
}

// Mesh is safe for concurrent use.
type Mesh struct {
	// Contact is how peers reach this mesh.
	Contact cluster.Contact

	config    config.Config
	log       *slog.Logger
	hooks     Hooks
	gate      handshake.Gate
	listeners []*transport.Listener
	ctx       context.Context
	cancel    func()

	// Set by Start.
	self          int
	roster        *cluster.Roster
	schedulerHost string

	mutex    sync.Mutex
	claimed  map[int]bool // peers whose link is being made, or was
	fallback sync.Once
}

// Listen binds this node's data ports, at localHost unless an interface is configured.
func Listen(settings config.Config, job handshake.JobID, localHost string, log *slog.Logger, hooks Hooks) (*Mesh, error) {
	m := &Mesh{
		Contact: cluster.Contact{HostName: host.Name(), HostID: host.ID(), PID: os.Getpid()},
		config:  settings, log: log, hooks: hooks, claimed: map[int]bool{},
		gate: handshake.Gate{Token: settings.Token, Job: job, Timeout: settings.PeerTimeout},
	}
	m.ctx, m.cancel = context.WithCancel(context.Background())
	if settings.Alone() {
		return m, nil
	}
	if err := m.bind(localHost); err != nil {
		m.Close()
		return nil, err
	}
	return m, nil
}

func (m *Mesh) bind(localHost string) (err error) {
	if m.config.Interface != "" {
		if localHost, err = host.InterfaceAddress(m.config.Interface); err != nil {
			return err
		}
	}
	listener, err := transport.Listen("tcp", net.JoinHostPort(localHost, "0"))
	if err != nil {
		return status.Errorf(status.Resource, "cannot listen for peers: %v", err)
	}
	_, port, _ := net.SplitHostPort(listener.Address().String())
	m.listeners, m.Contact.TCP = append(m.listeners, listener), net.JoinHostPort(localHost, port)
	if m.config.Transport != config.Auto {
		return nil
	}
	name := "@gradwire-" + rand.Text()
	if listener, err = transport.Listen("unix", name); err != nil {
		m.fallBack(err)
		return nil
	}
	m.listeners, m.Contact.Unix = append(m.listeners, listener), name
	return nil
}

func (m *Mesh) fallBack(cause error) {
	m.fallback.Do(func() { m.log.Warn("shared memory is unavailable, so this host's peers use TCP", "cause", cause) })
}

// Start begins to accept links. Until then, a peer's dial waits in the kernel.
func (m *Mesh) Start(self int, roster *cluster.Roster, schedulerHost string) {
	m.self, m.roster, m.schedulerHost = self, roster, schedulerHost
	for _, listener := range m.listeners {
		listener.Serve(m.hooks.Failed, m.accept)
	}
}

// LocalNodes counts the job's nodes on this host.
func (m *Mesh) LocalNodes() (count int) {
	for _, contact := range m.roster.Contacts {
		if contact.HostID == m.Contact.HostID {
			count++
		}
	}
	return count
}

// claim reports whether the caller is the first to make the peer's link.
func (m *Mesh) claim(peer int) bool {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	first := !m.claimed[peer]
	m.claimed[peer] = true
	return first
}

// Connect leads to Hooks.Linked for the peer. It does not block.
func (m *Mesh) Connect(peer int) {
	if m.claim(peer) {
		status.Go(m.hooks.Failed, func() {
			if link, err := m.dial(peer); link != nil || err != nil {
				m.hooks.Linked(peer, link, err)
			}
		})
	}
}

// dial returns neither a link nor an error if the peer's own dial prevails.
func (m *Mesh) dial(peer int) (transport.Link, error) {
	contact := m.roster.Contacts[peer]
	if segment := m.reserve(contact); segment != nil {
		socket, err := m.introduce("unix", contact.Unix)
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
	socket, err := m.introduce("tcp", net.JoinHostPort(name, port))
	if socket == nil {
		return nil, err
	}
	return asLink(tcp.New(socket, m.config.PeerTimeout))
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

func (m *Mesh) introduce(network, address string) (*transport.Socket, error) {
	ctx, cancel := context.WithTimeout(m.ctx, m.config.PeerTimeout)
	defer cancel()
	socket, err := transport.Dial(ctx, network, address)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(m.ctx, func() { _ = socket.Close() })()
	_ = socket.SetDeadline(time.Now().Add(m.config.PeerTimeout))
	var verdict [1]byte
	if _, err = handshake.Dial(socket, m.config.Token, m.gate.Job); err == nil {
		if err = binary.Write(socket, binary.LittleEndian, uint32(m.self)); err == nil {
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
	var claimant uint32
	err := binary.Read(socket, binary.LittleEndian, &claimant)
	peer := int(claimant)
	if err != nil || peer >= len(m.roster.Contacts) || peer == m.self || !m.claim(peer) && peer > m.self {
		_, _ = socket.Write([]byte{0})
		_ = socket.Close()
		return
	}
	_, _ = socket.Write([]byte{1}) // a failure shows in the link
	var link transport.Link
	if _, shared := socket.Conn.(*net.UnixConn); shared {
		link, err = asLink(shm.Accept(socket))
	} else {
		link, err = asLink(tcp.New(socket, m.config.PeerTimeout))
	}
	m.hooks.Linked(peer, link, err)
}

// asLink keeps a nil pointer from becoming an interface that is not nil.
func asLink[L transport.Link](link L, err error) (transport.Link, error) {
	if err != nil {
		return nil, err
	}
	return link, nil
}

// Close stops listening and dialing. Links that were handed over stay open.
func (m *Mesh) Close() {
	m.cancel()
	for _, listener := range m.listeners {
		listener.Close()
	}
	m.gate.Close()
}
