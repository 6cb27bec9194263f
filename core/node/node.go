// Package node is one worker or server of a running job: it joins, runs its loops, keeps its customers' requests to
// their deadlines, and learns from the scheduler who has left.
//
// A node runs one or more loops, each with a Site. Loop 0 has the customers, their requests and the collectives, and
// its lock guards the Node. Every loop has a Server for its share of the keys, and may move a share of a large collective.
//
// Invariants:
//   - Loop 0 may take another loop's lock while it holds its own, though never within a frame's handler.
//     No other loop takes a second lock.
//   - Once a site says that a member has departed, its loop handles no more of that member's frames. A member that
//     leaves has fenced every loop that it contacted, and one that is lost is banned first.
//   - A replacement's frames reach a loop only after that loop's services have heard of the departure before it.
//   - A request completes only once no link can read or write its caller's memory.
package node

import (
	"context"
	"log/slog"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/gradwire/gradwire/core/arena"
	"github.com/gradwire/gradwire/core/base/host"
	"github.com/gradwire/gradwire/core/base/signals"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/gateway"
	"github.com/gradwire/gradwire/core/node/mesh"
	"github.com/gradwire/gradwire/core/observe/trace"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/scheduler/control"
	"github.com/gradwire/gradwire/core/transport"
)

const (
	tickInterval = 250 * time.Millisecond
	// Pool memory that no step has used for this long goes back to the system.
	trimInterval = 10 * time.Second
)

// Channel carries messages to the scheduler, as control.Channel does.
type Channel interface {
	Send(scheduler.Message)
	Close()
}

// Node is one worker or server of one job. Loop 0's lock guards it, its customers and that loop's services.
type Node struct {
	// Site is loop 0's.
	*Site
	Config config.Config
	Log    *slog.Logger
	// Trace is nil unless a timeline is wanted. It needs no lock.
	Trace *trace.Recorder
	// Arena is what the node shares with its neighbors on the host, or nil. It needs no lock.
	Arena *arena.Region
	// Readers answers processes outside the job. It needs no lock.
	Readers *gateway.Gateway
	// ID and Roster are set when the job has formed, before any frame arrives.
	ID     int
	Roster *scheduler.Roster

	private       bool // it ends with its last customer
	hostID        string
	rank0Address  string
	simulator     Simulator // nil outside a simulation
	installed     []Service // by Process.Install, and unchanged afterwards
	installServer func(*Site) Server
	dropped       func()                  // Process.Dropped
	sites         []*Site                 // by loop; nil until the job has formed
	formedSites   atomic.Pointer[[]*Site] // the same, for goroutines that hold no lock
	linker        Linker
	channel       Channel
	onJoined      []func()

	customers      map[uint64]*Customer // by group, until they have left it
	nextCustomerID int64
	generations    map[uint64]uint64 // how often each label has been opened with the same members

	absent   map[int]error // nodes that have left every group and do not serve either, with what happened
	lost     map[int]bool  // the absent nodes that failed
	orphaned bool          // the scheduler is lost, so no more will be heard

	mapped bool // it has heard the map of some group

	smallPending int // requests

	finishing  bool
	finishSent bool
	rendezvous config.Rendezvous
	scheduler  *control.Service // if embedded; only run touches it once the node has started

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

// NewLogger writes to standard error, and names the process.
func NewLogger(settings config.Config) *slog.Logger {
	log := slog.New(slog.NewTextHandler(signals.Stderr{}, &slog.HandlerOptions{Level: settings.LogLevel}))
	return log.With("gradwire", settings.Role, "rank", settings.Rank, "host", host.Name())
}

func newNode(settings config.Config, private bool, simulator Simulator) (*Node, error) {
	n := &Node{
		Config: settings, Log: NewLogger(settings), private: private, rendezvous: settings.Rendezvous, simulator: simulator,
		customers: map[uint64]*Customer{}, generations: map[uint64]uint64{}, absent: map[int]error{}, lost: map[int]bool{},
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
	n.openGateway()
	n.Site = n.newSite(0)
	n.Loop.Do(func() { err = n.Loop.Start() })
	if err != nil {
		n.closeScheduler()
		return nil, err
	}
	return n, nil
}

func (n *Node) openArena(options arena.Options) {
	if n.Config.Alone() || n.Config.Transport != config.Auto || n.simulator != nil {
		return
	}
	var err error
	if n.Arena, err = arena.New(options); err != nil {
		mesh.WarnUnshared(n.Log, err)
	}
}

// Serve adds a service to loop 0. It is for Process.Install.
func (n *Node) Serve(service Service) { n.installed = append(n.installed, service) }

// ServiceOf returns loop 0's service of type S, which Process.Install must have added. It needs no lock.
func ServiceOf[S Service](n *Node) S {
	for _, service := range n.installed {
		if found, ok := service.(S); ok {
			return found
		}
	}
	panic("node: the service is not installed")
}

func (n *Node) eachMemoryHolder(work func(MemoryHolder)) {
	for _, service := range n.installed {
		if holder, ok := service.(MemoryHolder); ok {
			work(holder)
		}
	}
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
			n.Loop.Do(func() {
				n.tick(now)
				n.sample(now)
				if now.Sub(trimmed) > trimInterval {
					n.eachSite((*Site).trim)
					n.eachMemoryHolder(MemoryHolder.Trim)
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
	n.Loop.Do(func() {
		for _, customer := range n.customers {
			customer.Fail(cause)
		}
	})
	// The scheduler goes first, so that it does not report this node as lost to peers who are about to lose it too.
	n.closeScheduler()
	if n.channel != nil {
		n.channel.Close()
	}
	if n.linker != nil {
		n.linker.Close()
	}
	n.Readers.Close()
	n.Loop.Close()
	n.Loop.Do(func() { n.eachMemoryHolder(MemoryHolder.Close) })
	for _, s := range n.sites {
		if s != n.Site {
			s.Loop.Close()
		}
		s.Loop.Do(s.server.Close)
		s.Loop.Do(s.staging.Close)
	}
	n.Arena.Close()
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

// after runs work under loop 0's lock when delay has passed, unless the node has stopped. It needs no lock.
func (n *Node) after(delay time.Duration, work func()) {
	run := func() {
		n.Loop.Do(func() {
			if n.ctx.Err() == nil {
				work()
			}
		})
	}
	if n.simulator != nil {
		n.simulator.After(delay, run)
		return
	}
	time.AfterFunc(delay, func() { status.Go(n.stop, run) })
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
		n.finishing = true
		n.finishSent = true
		n.channel.Send(scheduler.Message{Kind: scheduler.Finish})
		if n.Config.NumServers == 0 && n.inReplicatedJob() {
			n.after(handoverDelay, func() { n.channel.Send(scheduler.Message{Kind: scheduler.Drain}) })
		}
	}
}

// Stats are a node's counters, summed over its loops. Traffic within the node does not count.
type Stats struct {
	BytesSent     uint64 `json:"bytes_sent"`
	BytesReceived uint64 `json:"bytes_received"`
	Reconnections uint64 `json:"reconnections"`
	MappedBytes   int    `json:"mapped_bytes"`
	// SharedBytes is all that the node's region holds, callers' blocks included.
	SharedBytes int `json:"shared_bytes"`
	// DirectReads says, for each node that is linked through shared memory, whether this one may read its ordinary memory.
	DirectReads map[string]bool `json:"direct_reads"`
	// Links has the transport of each open link to another node, under that node's name. Further links to the same
	// node, between other loops, add " #2" and so on. Encrypted has the same keys.
	Links       map[string]string `json:"links"`
	Encrypted   map[string]bool   `json:"encrypted"`
	StoredBytes int               `json:"stored_bytes"`
	// Copies is the fewest that any partition has in sync, and Failovers counts the times that lost primaries were replaced.
	Copies    int `json:"copies"`
	Failovers int `json:"failovers"`
	// Readers counts the open connections of processes outside the job. Their bytes are not among the others.
	Readers             int    `json:"readers"`
	ReaderBytesSent     uint64 `json:"reader_bytes_sent"`
	ReaderBytesReceived uint64 `json:"reader_bytes_received"`
	// Rank0Address is where this node reaches the host on which worker 0 began, so that a program can meet there too.
	// It may be empty on that host itself.
	Rank0Address string `json:"rank0_address"`

	closedRounds uint64
}

// Stats reads the counters. It takes the other loops' locks, so a frame's handler must not call it.
func (n *Node) Stats() Stats {
	stats := Stats{Links: map[string]string{}, Encrypted: map[string]bool{}, DirectReads: map[string]bool{}, SharedBytes: n.Arena.Bytes()}
	stats.Rank0Address = n.rank0Address
	if n.linker != nil {
		stats.Reconnections = n.linker.Reconnections()
	}
	stats.BytesSent, stats.BytesReceived = n.traffic()
	stats.Copies, stats.Failovers = n.leastCopies(), n.activity.failovers
	if g := n.Readers; g != nil {
		stats.Readers, stats.ReaderBytesSent, stats.ReaderBytesReceived = g.Sessions(), g.Traffic.Sent.Load(), g.Traffic.Received.Load()
	}
	linksTo := map[int]int{}
	n.eachSite(func(s *Site) {
		stats.MappedBytes += s.Loop.Pool.MappedBytes()
		stats.StoredBytes += s.server.StoredBytes()
		stats.closedRounds += s.server.ClosedRounds()
		for peer, link := range s.Loop.Links {
			name := s.Name(peer)
			linksTo[peer]++
			if linksTo[peer] > 1 {
				name += " #" + strconv.Itoa(linksTo[peer])
			}
			stats.Links[name] = link.Name()
			stats.Encrypted[name] = transport.Encrypted(link)
		}
		for _, peer := range s.Loop.Contacted() {
			if view := peer.View(); view != nil {
				stats.DirectReads[s.Name(peer.ID)] = view.Direct()
			}
		}
	})
	return stats
}

func (n *Node) traffic() (sent, received uint64) {
	n.eachSite(func(s *Site) {
		sent += s.Loop.BytesSent
		received += s.Loop.BytesReceived
	})
	return sent, received
}

// Rendezvous is the job's address, with the port that was bound. It needs no lock.
func (n *Node) Rendezvous() config.Rendezvous { return n.rendezvous }
