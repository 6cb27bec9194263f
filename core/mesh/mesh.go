// Package mesh opens the data links between a job's nodes, each when it is first needed, and chooses its transport.
//
// Either end may dial, and tries again until one succeeds. After the handshake the dialer introduces itself and
// the listener gives a verdict. If both ends offer RDMA, they set it up over that connection. Otherwise, or if
// that fails, it is the first of a TCP link, which comes back here for further ones and for those that it loses.
package mesh

import (
	"context"
	"crypto/rand"
	"log/slog"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gradwire/gradwire/core/cluster"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/host"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/handshake"
	"github.com/gradwire/gradwire/core/transport/rdma"
)

// Hooks run on the mesh's goroutines.
type Hooks struct {
	// Linked hands over the link to one incarnation of a peer, or says why there will be none.
	// That incarnation may have been banned or replaced meanwhile.
	Linked func(peer, incarnation int, link transport.Link, err error)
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
	incarnation   int
	roster        cluster.Roster // as it was then, for names
	schedulerHost string

	mutex    sync.Mutex
	remotes  []*remote     // by node ID
	replaced chan struct{} // closed and renewed by Replace
	fallback sync.Once

	reconnections atomic.Uint64

	rdmaReport   rdma.Report
	rdmaFallback sync.Once
}

// Listen binds this node's data ports, at localHost unless an interface is configured.
func Listen(settings config.Config, job handshake.JobID, localHost string, log *slog.Logger, hooks Hooks) (*Mesh, error) {
	m := &Mesh{
		Contact: cluster.Contact{HostName: host.Name(), HostID: host.ID(), PID: os.Getpid()},
		config:  settings, log: log, hooks: hooks, replaced: make(chan struct{}),
		gate: handshake.Gate{Token: settings.Token, Job: job, Timeout: settings.PeerTimeout},
	}
	m.ctx, m.cancel = context.WithCancel(context.Background())
	if settings.Alone() {
		return m, nil
	}
	if err := m.offerRDMA(); err != nil {
		m.Close()
		return nil, err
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
	m.fallback.Do(func() {
		m.log.Warn("shared memory is unavailable, so this host's peers use the network", "cause", cause)
	})
}

// Start begins to accept links. Until then, a peer's dial waits in the kernel.
func (m *Mesh) Start(self int, roster *cluster.Roster, schedulerHost string) {
	m.self, m.incarnation, m.roster, m.schedulerHost = self, roster.Contacts[self].Incarnation, *roster, schedulerHost
	m.roster.Contacts = slices.Clone(roster.Contacts)
	for peer, contact := range roster.Contacts {
		m.remotes = append(m.remotes, m.newRemote(peer, contact))
	}
	for _, listener := range m.listeners {
		listener.Serve(m.hooks.Failed, m.accept)
	}
}

// LocalNodes counts the job's nodes on this host.
func (m *Mesh) LocalNodes() (count int) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	for _, r := range m.remotes {
		if r.contact.HostID == m.Contact.HostID {
			count++
		}
	}
	return count
}

// Close stops listening and dialing. Links that were handed over stay open.
func (m *Mesh) Close() {
	m.cancel()
	for _, listener := range m.listeners {
		listener.Close()
	}
	m.gate.Close()
}
