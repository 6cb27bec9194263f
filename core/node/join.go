package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/gradwire/gradwire/core/base/host"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/node/mesh"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/scheduler/control"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/shm"
)

const (
	firstRetry, slowestRetry = 2 * time.Millisecond, 200 * time.Millisecond
	// probeTimeout bounds asking whoever holds our rendezvous what it is.
	probeTimeout = 2 * time.Second
	// doubtAfter is how long a node waits before it says why its peers may not exist.
	doubtAfter = 2 * time.Second
)

var errHeld = errors.New("the address is already in use, by another program or job")

// embedScheduler leaves a rendezvous that is taken to join, which finds out by whom.
func (n *Node) embedScheduler() (err error) {
	if !n.Config.EmbedsScheduler || n.simulator != nil {
		return nil
	}
	n.scheduler, err = hostScheduler(n.Config, n.Config.SchedulerNode(), n.Log)
	if errors.Is(err, control.ErrTaken) {
		return nil
	}
	if err == nil {
		n.rendezvous = n.scheduler.Rendezvous
	}
	return err
}

// joining is one node's attempt to join, which lasts until the job has formed.
type joining struct {
	*Node
	deadline context.Context
	seeker   *control.Seeker
	// heldSince is when joining began, or the last time that the holder of our rendezvous answered.
	heldSince time.Time

	mutex   sync.Mutex
	awaited string
}

func (j *joining) await(what string) {
	j.mutex.Lock()
	defer j.mutex.Unlock()
	if what != j.awaited {
		j.Log.Debug("joining", "awaiting", what)
	}
	j.awaited = what
}

func (j *joining) awaiting() string {
	j.mutex.Lock()
	defer j.mutex.Unlock()
	return j.awaited
}

func (n *Node) join() error {
	// The mesh would find this mistake only once the scheduler has answered.
	if n.Config.Interface != "" && !n.Config.Alone() {
		if _, err := host.InterfaceAddress(n.Config.Interface); err != nil {
			return err
		}
	}
	deadline, cancel := context.WithTimeout(n.ctx, n.Config.Timeout)
	defer cancel()
	j := &joining{Node: n, heldSince: time.Now(), deadline: deadline, awaited: "the scheduler", seeker: control.NewSeeker(n.Config)}
	defer j.seeker.Close()
	warn := func(text string) { n.Log.Warn(text, "rendezvous", n.rendezvous.String(), "awaiting", j.awaiting()) }
	defer time.AfterFunc(slowAfter, func() { warn("the job has yet to form") }).Stop()
	if doubt := n.Config.Doubt; doubt != "" {
		defer time.AfterFunc(doubtAfter, func() { warn("the job may never form: " + doubt) }).Stop()
	}
	for pause := firstRetry; ; pause = min(2*pause, slowestRetry) {
		err := j.attempt()
		if _, final := errors.AsType[*status.Error](err); err == nil || final {
			return err
		}
		if deadline.Err() == nil {
			j.await(fmt.Sprintf("%s (%v)", n.schedulerName(), transport.ExplainLimit(err)))
		}
		select {
		case <-time.After(pause):
		case <-deadline.Done():
			return control.JoinTimeout(n.Config, j.awaiting())
		}
	}
}

func (n *Node) schedulerName() string {
	if node := n.Config.SchedulerNode(); node != config.Unset {
		return n.Config.Size().Name(node) + ", which runs the scheduler"
	}
	return "the scheduler"
}

// attempt returns an error with a status if trying again cannot help.
func (j *joining) attempt() error {
	if j.scheduler != nil && j.scheduler.Invitation() != nil {
		j.seeker.Accept(j.scheduler.Invitation())
		j.closeScheduler()
		j.scheduler = nil
	}
	if j.Config.EmbedsScheduler && j.scheduler == nil && !j.seeker.Invited() {
		var err error
		j.scheduler, err = hostScheduler(j.Config, j.Config.SchedulerNode(), j.Log)
		if errors.Is(err, control.ErrTaken) {
			return j.probe(err)
		}
		if err != nil {
			return err
		}
	}
	if j.scheduler != nil {
		return j.apply(j.deadline, j.scheduler.Connect())
	}
	connection, err := j.seeker.Dial(j.deadline)
	if err != nil {
		return err
	}
	return j.apply(j.deadline, connection)
}

// probe applies to whatever holds the rendezvous. A replicated job takes this node as a replacement. Any other
// scheduler's refusal names the other rank 0.
func (j *joining) probe(taken error) error {
	ctx, cancel := context.WithTimeout(j.deadline, probeTimeout)
	defer cancel()
	connection, err := control.Dial(ctx, j.Config)
	if errors.Is(err, control.ErrNoMajority) {
		j.heldSince = time.Now()
		return err
	}
	if err != nil {
		// A holder that hangs up or no longer listens may be the last job, about to let go.
		if _, answered := errors.AsType[*status.Error](err); !answered && ctx.Err() == nil && time.Since(j.heldSince) < probeTimeout {
			return errHeld
		}
		return taken
	}
	j.heldSince = time.Now()
	if connection.Replicated() {
		return j.apply(j.deadline, connection)
	}
	err = j.apply(ctx, connection)
	if status.CodeOf(err) == status.Config {
		return fmt.Errorf("%w: %w", taken, err)
	}
	return err
}

func (j *joining) apply(ctx context.Context, connection *control.Connection) error {
	hooks := mesh.Hooks{Linked: j.linked, Failed: j.stop, Reader: j.Readers.Serve}
	links, err := mesh.Listen(j.Config, connection.Job, connection.LocalHost, j.Arena, j.Log, hooks)
	if err != nil {
		connection.Close()
		return err
	}
	links.Contact.HostID = cmp.Or(j.hostID, links.Contact.HostID)
	links.Contact.Loops = j.Config.Threads
	links.Contact.Storage = j.Config.Storage != ""
	connection.Volunteer(j.Log, jobRecorder(j.Config, j.Log))
	connection.Send(scheduler.Message{Kind: scheduler.Join, Application: j.application(links.Contact, ownCores())})
	keep := context.AfterFunc(ctx, func() {
		if j.scheduler != nil && j.ctx.Err() == nil {
			j.scheduler.Expire() // so that the others hear of a deadline, not of a loss
		}
		connection.Close()
	})
	roster := &scheduler.Roster{Size: j.Config.Size()}
	id, err := j.awaitWelcome(connection, roster)
	if !keep() {
		err = ctx.Err()
	}
	if err != nil {
		connection.Close()
		links.Close()
		return err
	}
	j.metricsAddress, j.stopMetrics = serveMetrics(j.Config, id, j.Log, j.collectMetrics)
	j.Loop.Do(func() {
		links.Start(id, roster, connection.SchedulerHost)
		j.rank0Address = links.HostOf(roster.Contacts[0])
		j.startTrace(connection.Job[:], id, roster)
		j.welcomed(id, roster, connection, links)
	})
	if j.Config.EmbedsScheduler && j.scheduler == nil {
		connection.Offer() // the rendezvous may lead to this host alone
	}
	status.Go(j.stop, func() { j.listen(connection.Channel) })
	return nil
}

func (n *Node) application(contact scheduler.Contact, cores scheduler.Cores) *scheduler.Application {
	return &scheduler.Application{
		Server: n.Config.Role == config.Server, Rank: n.Config.Rank, Contact: contact, Size: n.Config.Size(), Cores: cores,
		Encryption: string(n.Config.Encryption), Joins: n.Config.Joins, Program: n.Config.Program,
	}
}

func ownCores() scheduler.Cores {
	quota, cgroup := host.Quota(os.DirFS("/"))
	return scheduler.Cores{Machine: host.Machine(), Affinity: host.Affinity(), Quota: quota, Cgroup: cgroup}
}

// awaitWelcome fills in the roster, and returns this node's ID.
func (j *joining) awaitWelcome(connection *control.Connection, roster *scheduler.Roster) (int, error) {
	for accepted := false; ; {
		message, err := connection.Receive()
		switch {
		case err != nil && !accepted: // a job that was just ending
			return 0, err
		case err != nil:
			return 0, status.Errorf(status.PeerLost, "%s was lost while the job waited for %s to join: %v",
				j.schedulerName(), j.awaiting(), err)
		case message.Kind == scheduler.Missing:
			accepted = true
			j.await(message.Text)
		case message.Kind == scheduler.Stale:
			return 0, errors.New(cmp.Or(message.Text, "an earlier job there has yet to end"))
		case message.Kind == scheduler.Refused && message.Failure != nil:
			return 0, message.Failure
		case message.Kind == scheduler.Listed && roster.Add(message.Page):
		case message.Kind == scheduler.Welcome && roster.Whole() && message.Node >= 0 && message.Node < len(roster.Contacts):
			return message.Node, nil
		case message.Kind == scheduler.Listed || message.Kind == scheduler.Welcome:
			return 0, status.Errorf(status.Internal, "%s sent a malformed roster", j.schedulerName())
		}
	}
}

// welcomed makes the node's other loops, now that the scheduler has fixed their number.
func (n *Node) welcomed(id int, roster *scheduler.Roster, channel Channel, linker Linker) {
	n.ID = id
	n.Roster = &n.roster
	n.channel = channel
	n.linker = linker
	own := roster.Contacts[n.ID]
	n.sites = []*Site{n.Site}
	for index := 1; index < own.Loops; index++ {
		n.sites = append(n.sites, n.newSite(index))
	}
	n.eachSite(func(s *Site) {
		s.roster = *roster
		s.Loop.Node = n.ID
		s.staging = shm.NewStaging(n.Arena, &s.Loop.Pool)
		if n.hasNeighbors(roster) {
			s.staging.ShareBuffers()
		}
		s.Loop.Spin = own.Share >= own.Loops
		s.Loop.MaxWorkers = own.Share/own.Loops - 1
		if n.installServer != nil {
			s.server = n.installServer(s)
		}
		s.services = []Service{s.server}
		for _, service := range n.installed {
			if spreader, ok := service.(Spreader); ok && s != n.Site {
				s.services = append(s.services, spreader.Spread(s))
			}
		}
	})
	n.formedSites.Store(new(n.sites))
	n.noteUnfilled()
	n.services = append(n.services, n.installed...)
	n.Loop.MaxWorkers = own.Share - 1 // a worker's codecs all run from loop 0
	n.Log.Info("joined", "as", n.Name(n.ID), "size", n.Roster.Size, "loops", own.Loops, "rendezvous", n.rendezvous.String())
	for _, waiting := range n.onJoined {
		waiting()
	}
	n.onJoined = nil
}

func (n *Node) hasNeighbors(roster *scheduler.Roster) bool {
	own := roster.Contacts[n.ID]
	return own.Unix != "" && slices.ContainsFunc(roster.Contacts, func(other scheduler.Contact) bool {
		return other.HostID == own.HostID && other.Unix != "" && other.Unix != own.Unix
	})
}

// whenJoined runs work now, or when the job has formed.
func (n *Node) whenJoined(work func()) {
	if n.Roster != nil {
		work()
		return
	}
	n.onJoined = append(n.onJoined, work)
}
