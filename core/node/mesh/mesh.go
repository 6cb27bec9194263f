// Package mesh opens the data links between a job's loops, each when it is first needed, and chooses its transport.
// A pair of loops gets at most one link for each incarnation of their nodes, and a banned incarnation gets none.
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
	"sync"
	"sync/atomic"

	"github.com/gradwire/gradwire/core/arena"
	"github.com/gradwire/gradwire/core/base/host"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/handshake"
	"github.com/gradwire/gradwire/core/transport/rdma"
	"github.com/gradwire/gradwire/core/transport/tcp"
)

// Route names a link from this node's side.
type Route struct {
	// From is the index of this node's loop, and To that of the peer's.
	From, Peer, To int
}

// Hooks run on the mesh's goroutines.
type Hooks struct {
	// Linked hands over a route's link to one incarnation of its peer, or says why there will be none.
	// That incarnation may have been banned or replaced meanwhile.
	Linked func(route Route, incarnation int, link transport.Link, err error)
	// Failed reports a panic.
	Failed func(error)
	// Reader takes a reader's connection.
	Reader func(*transport.Socket)
}

// Mesh is safe for concurrent use.
type Mesh struct {
	// Contact is how peers reach this mesh.
	Contact scheduler.Contact

	config    config.Config
	region    *arena.Region
	log       *slog.Logger
	hooks     Hooks
	gate      handshake.Gate
	listeners []*transport.Listener
	ctx       context.Context
	cancel    func()

	// Set by Start.
	self          int
	incarnation   int
	roster        scheduler.Roster // as it was then, for names
	schedulerHost string

	mutex    sync.Mutex
	peers    map[int]*process // by node ID, once it is needed
	replaced chan struct{}    // closed and renewed by Replace
	fallback sync.Once

	reconnections atomic.Uint64
	tuner         tcp.Tuner

	rdmaReport    rdma.Report
	rdmaFallback  sync.Once
	rdmaAvoidance sync.Once
}

// Listen binds this node's data ports, at localHost unless an interface is configured.
// Without a region, it reaches this host's peers as it does any other.
func Listen(settings config.Config, job handshake.JobID, localHost string, region *arena.Region, log *slog.Logger, hooks Hooks) (*Mesh, error) {
	m := &Mesh{
		Contact: scheduler.Contact{HostName: host.Name(), HostID: host.ID(), PID: os.Getpid()},
		config:  settings, region: region, log: log, hooks: hooks, replaced: make(chan struct{}),
		gate: handshake.Gate{
			Token: settings.Token, Job: job, Timeout: settings.PeerTimeout, Nodes: settings.Ranks() + settings.NumServers, Readers: hooks.Reader,
		},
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
	if m.region == nil {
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
		WarnUnshared(m.log, cause)
	})
}

// WarnUnshared says why a node cannot use shared memory.
func WarnUnshared(log *slog.Logger, cause error) {
	log.Warn("shared memory is unavailable, so this host's peers use the network", "cause", cause)
}

// Start begins to accept links. Until then, a peer's dial waits in the kernel. The roster's contacts must not change.
func (m *Mesh) Start(self int, roster *scheduler.Roster, schedulerHost string) {
	m.self, m.incarnation, m.roster, m.schedulerHost = self, roster.Contacts[self].Incarnation, *roster, schedulerHost
	m.peers = map[int]*process{}
	for _, listener := range m.listeners {
		listener.Serve(m.hooks.Failed, m.accept)
	}
}

// Close stops listening and dialing. Links that were handed over stay open.
func (m *Mesh) Close() {
	m.cancel()
	for _, listener := range m.listeners {
		listener.Close()
	}
	m.gate.Close()
}
