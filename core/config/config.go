// Package config resolves a node's settings from arguments and the environment, for C and Python alike.
package config

import (
	"log/slog"
	"strings"
	"time"

	"github.com/gradwire/gradwire/core/scheduler"
)

// Role is what a node does in its job.
type Role string

// The roles.
const (
	Worker    Role = "worker"
	Server    Role = "server"
	Scheduler Role = "scheduler"
)

// Unset marks a number that the caller did not give.
const Unset = -1

// Arguments are the caller's explicit settings. Numbers are Unset, and strings empty, where it gave none.
type Arguments struct {
	Role                         Role
	Rank, NumWorkers, NumServers int
	Rendezvous, Token            string
	TimeoutSeconds               float64
	// Replicas and MaxWorkers are 0 where the caller gave none.
	Replicas, MaxWorkers int
	// Private takes no rank, size or rendezvous from the environment, and allows port 0 on rank 0.
	Private bool
}

func (a Arguments) isWorker() bool { return a.Role == "" || a.Role == Worker }

// Transport is the user's choice of how nodes exchange data.
type Transport string

// The choices of GRADWIRE_TRANSPORT.
const (
	Auto Transport = "auto"
	TCP  Transport = "tcp"
	RDMA Transport = "rdma"
)

// Encryption is the user's choice of which data links are encrypted. A job has only one.
type Encryption string

// The choices of GRADWIRE_ENCRYPTION. The zero value is auto.
const (
	EncryptBetweenHosts Encryption = ""
	EncryptEverything   Encryption = "always"
	EncryptNothing      Encryption = "off"
)

// Rendezvous is where a job's scheduler is found: at an address or at a file. A job of one needs neither.
type Rendezvous struct {
	Address string // HOST:PORT
	File    string // an absolute path
	// Spares are further addresses, each after a comma. A replicated scheduler's voters answer at those of their hosts.
	Spares string
}

// Addresses lists Address and the spares.
func (r Rendezvous) Addresses() []string { return strings.Split(r.Address+r.Spares, ",") }

// Config is everything that a node needs to join its job.
type Config struct {
	Role Role
	// Rank is Unset when the scheduler must assign it, which needs a dedicated scheduler.
	Rank int
	// NumWorkers and NumServers are those that the job forms with.
	NumWorkers, NumServers int
	// MaxWorkers is how many ranks an elastic job may grow to, or 0 for NumWorkers.
	MaxWorkers int
	// Replicas is how many copies of stored state the job keeps, or 0 to let each store have its default.
	Replicas int
	// Elastic is GRADWIRE_ELASTIC. A store may also ask to be elastic by itself.
	Elastic bool
	// Joins is true for a server that adds itself to a running job, and Program for one with a custom handler.
	Joins, Program bool
	// StepTimeout is how long an elastic store waits for a worker that alone holds it up, or 0 for the default.
	StepTimeout time.Duration
	// ServerRunsScheduler is true for every node of a job that GRADWIRE_SERVER_RANKS divides.
	ServerRunsScheduler bool
	// EmbedsScheduler is true for the Scheduler role, and for the node that SchedulerNode names.
	EmbedsScheduler bool
	Rendezvous      Rendezvous
	// TorchStore is HOST:PORT of torch's store, if the rendezvous was derived from that. Nothing need listen there.
	TorchStore string
	// SpansHosts is true when the launcher says that the job has more than one host.
	SpansHosts bool
	// Doubt, if not empty, is a reason to think that the rest of the job was never started, with the remedy.
	Doubt      string
	Transport  Transport
	Encryption Encryption
	Interface  string
	// RDMADevice overrides the choice of an RDMA port. Package rdma interprets it.
	RDMADevice string
	// Connections is how many TCP connections this node opens to a peer, or 0 for as many as prove useful.
	Connections int
	// Threads is how many loops this node runs, or 0 to take that from its share of the cores.
	Threads int
	// AloneWithReaders is true for a job of one that listens at its rendezvous. Any other job of one opens no socket.
	AloneWithReaders bool
	// Private is as in Arguments. Reads is true for a reader, which is outside the job.
	Private, Reads bool
	// Token may be empty only for a job of one.
	Token                string
	Timeout, PeerTimeout time.Duration
	LogLevel             slog.Level
	Metrics              Metrics
	// JobsFolder is where a scheduler records its job for surveyors. It is empty if there is no such place.
	JobsFolder string
	// Trace is the folder for timelines, or empty for none.
	Trace string
	// Storage is the folder for the rows that do not fit a table's max_memory, or empty for none.
	Storage string
}

// Ranks counts the job's ranks, vacant ones included. The node IDs of its servers follow them.
func (c Config) Ranks() int { return max(c.NumWorkers, c.MaxWorkers) }

// Size is what every process of the job must agree on.
func (c Config) Size() scheduler.Size {
	return scheduler.Size{Workers: c.Ranks(), Vacant: c.Ranks() - c.NumWorkers, Servers: c.NumServers, Replicas: c.Replicas}
}

// ExpectsReplicas reports whether the settings alone show that the job's stores are replicated.
func (c Config) ExpectsReplicas() bool {
	return c.Size().Copies(&scheduler.GroupSpec{Keyed: true, Elastic: c.Elastic}) > 1
}

// Alone reports whether this node is the whole job.
func (c Config) Alone() bool { return c.Role == Worker && c.Ranks() == 1 && c.NumServers == 0 }

// SchedulerNode is the ID of the node that embeds the job's scheduler, or Unset if that is a process of its own.
func (c Config) SchedulerNode() int {
	switch {
	case c.ServerRunsScheduler:
		return c.Ranks()
	case c.NumServers == 0:
		return 0
	}
	return Unset
}

func (r Rendezvous) String() string {
	switch {
	case r.Address != "":
		return "tcp://" + r.Address + r.Spares
	case r.File != "":
		return "file://" + r.File
	}
	return ""
}
