package core

import (
	"context"
	"log/slog"
	"os"
	"time"

	"github.com/gradwire/gradwire/core/cluster"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/control"
	"github.com/gradwire/gradwire/core/engine"
	"github.com/gradwire/gradwire/core/host"
	"github.com/gradwire/gradwire/core/mesh"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/trace"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/loopback"
)

const (
	tickInterval = 250 * time.Millisecond
	// Pool memory that no step has used for this long goes back to the system.
	trimInterval = 10 * time.Second
)

// AllGroups stands for every group in Service.Departed.
const AllGroups = 0

// Service is a protocol that a node runs for all groups. Its methods run under the engine's lock.
type Service interface {
	// Departed says that Node.Departure has a new answer for the group, or for AllGroups.
	Departed(group uint64)
	// Dissolved says that no member is left in the group, and no frame of it will come.
	Dissolved(group uint64)
}

// Closer is a Service with memory to free when its node has stopped.
type Closer interface {
	Close()
}

// Node is one worker or server of one job. Its engine's lock guards it, its customers and its services.
type Node struct {
	Config config.Config
	Engine *engine.Engine
	Log    *slog.Logger
	// Trace is nil unless a timeline is wanted. It needs no lock.
	Trace *trace.Recorder
	// ID and Roster are set when the job has formed, before any frame arrives.
	ID     int
	Roster *cluster.Roster

	private  bool // it ends with its last customer
	hostID   string
	services []Service
	mesh     *mesh.Mesh
	channel  *control.Channel
	onJoined []func()

	customers      map[uint64]*Customer // by group, until they have left it
	nextCustomerID int64
	generations    map[uint64]uint64 // how often each label has been opened with the same members
	departures

	smallPending int // requests

	finishing  bool
	finishSent bool
	rendezvous config.Rendezvous
	scheduler  *hostedScheduler // if embedded; only run touches it once the node has started

	activity       activity
	metricsAddress string
	stopMetrics    func()

	ctx  context.Context
	stop context.CancelCauseFunc
	// Done completes when the node has stopped. Cancelling it stops the node at once.
	Done *Task
}

// errReleased stops a node whose job needs it no more.
var errReleased = status.Errorf(status.Cancelled, "this process has left the job")

func newLogger(settings config.Config) *slog.Logger {
	log := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: settings.LogLevel}))
	return log.With("gradwire", settings.Role, "rank", settings.Rank, "host", host.Name())
}

func newNode(settings config.Config, private bool) (*Node, error) {
	n := &Node{
		Config: settings, Log: newLogger(settings), private: private, rendezvous: settings.Rendezvous,
		customers: map[uint64]*Customer{}, generations: map[uint64]uint64{}, departures: newDepartures(),
		activity: activity{requests: map[string]uint64{}, delays: map[int]float64{}}, stopMetrics: func() {},
	}
	n.ctx, n.stop = context.WithCancelCause(context.Background())
	n.Done = NewTask(func() { n.stop(status.Errorf(status.Cancelled, "this process left the job without waiting")) })
	var err error
	if n.Trace, err = trace.Open(settings.Trace, n.Log); err != nil {
		return nil, err
	}
	if err = n.embedScheduler(); err != nil {
		return nil, err
	}
	if n.Engine, err = engine.New(engine.Hooks{Connect: n.connect, Broken: n.linkBroken, Failed: n.stop}); err != nil {
		n.closeScheduler()
		return nil, err
	}
	return n, nil
}

// Serve adds a service. It is for Process.Install.
func (n *Node) Serve(service Service) { n.services = append(n.services, service) }

// ServiceOf returns the node's service of type S, which must have been installed. It needs no lock.
func ServiceOf[S Service](n *Node) S {
	for _, service := range n.services {
		if found, ok := service.(S); ok {
			return found
		}
	}
	panic("core: the service is not installed")
}

// Stop ends the node at once, and fails its customers with cause. It needs no lock.
func (n *Node) Stop(cause error) { n.stop(cause) }

// run is the node's life: joining, keeping time, and leaving.
func (n *Node) run() {
	ticker := time.NewTicker(tickInterval)
	defer ticker.Stop()
	if err := n.join(); err != nil {
		n.stop(err)
	}
	for trimmed := time.Now(); n.ctx.Err() == nil; {
		select {
		case <-n.ctx.Done():
		case now := <-ticker.C:
			n.Engine.Do(func() {
				for _, customer := range n.customers {
					customer.tick(now)
				}
				n.sample(now)
				if now.Sub(trimmed) > trimInterval {
					n.Engine.Pool.Trim()
					trimmed = now
				}
			})
		}
	}
}

// teardown runs once the node has stopped, and returns the outcome of its job.
func (n *Node) teardown() error {
	cause := context.Cause(n.ctx)
	n.stopMetrics()
	n.Engine.Do(func() {
		for _, customer := range n.customers {
			customer.Fail(cause)
		}
	})
	// The scheduler goes first, so that it does not report this node as lost to peers who are about to lose it too.
	n.closeScheduler()
	if n.channel != nil {
		n.channel.Close()
	}
	if n.mesh != nil {
		n.mesh.Close()
	}
	n.Engine.Close()
	n.Engine.Do(func() {
		for _, service := range n.services {
			if closer, ok := service.(Closer); ok {
				closer.Close()
			}
		}
	})
	n.Trace.Close()
	if cause == errReleased { //nolint:errorlint // it is never wrapped
		return nil
	}
	return cause
}

func (n *Node) closeScheduler() {
	if n.scheduler != nil {
		_ = n.scheduler.Close() // the node has been told the same outcome
	}
}

func (n *Node) connect(peer *engine.Peer) {
	if peer.ID == n.ID {
		n.Engine.Defer(func() { peer.Attach(new(loopback.Link)) })
		return
	}
	n.mesh.Connect(peer.ID)
}

func (n *Node) linked(peer, incarnation int, link transport.Link, err error) {
	n.Engine.Do(func() {
		if incarnation != n.Roster.Contacts[peer].Incarnation {
			if link != nil {
				link.Close()
			}
			return
		}
		if err != nil {
			n.Engine.Peer(peer).Break(err)
			return
		}
		n.Log.Debug("linked", "peer", n.Roster.Name(peer), "transport", link.Name())
		n.Engine.Peer(peer).Attach(link)
	})
}

// after runs work under the lock when delay has passed, unless the node has stopped.
func (n *Node) after(delay time.Duration, work func()) {
	time.AfterFunc(delay, func() {
		status.Go(n.stop, func() {
			n.Engine.Do(func() {
				if n.ctx.Err() == nil {
					work()
				}
			})
		})
	})
}

// finish closes every customer. The node then serves its peers until the scheduler releases it.
func (n *Node) finish() {
	n.finishing = true
	for _, customer := range n.customers {
		customer.beginClose()
	}
	n.finishIfEmpty()
}

func (n *Node) finishIfEmpty() {
	for _, customer := range n.customers {
		if n.Roster != nil || customer.closing == nil {
			return
		}
	}
	switch {
	case n.Roster == nil:
		n.stop(errReleased) // nobody is waiting to join any more
	case (n.finishing || n.private) && !n.finishSent:
		n.finishing, n.finishSent = true, true
		n.channel.Send(cluster.Message{Kind: cluster.Finish})
	}
}

// Stats are a node's counters.
type Stats struct {
	BytesSent     uint64            `json:"bytes_sent"`
	BytesReceived uint64            `json:"bytes_received"`
	Reconnections uint64            `json:"reconnections"`
	MappedBytes   int               `json:"mapped_bytes"`
	Links         map[string]string `json:"links"`
}

// Stats reads the counters.
func (n *Node) Stats() Stats {
	stats := Stats{n.Engine.BytesSent, n.Engine.BytesReceived, 0, n.Engine.Pool.MappedBytes(), map[string]string{}}
	if n.mesh != nil {
		stats.Reconnections = n.mesh.Reconnections()
	}
	for peer, name := range n.Engine.Links() {
		stats.Links[n.Roster.Name(peer)] = name
	}
	return stats
}

// Rendezvous is the job's address, with the port that was bound. It needs no lock.
func (n *Node) Rendezvous() config.Rendezvous { return n.rendezvous }
