package core

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"time"

	"github.com/gradwire/gradwire/core/cluster"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/control"
	"github.com/gradwire/gradwire/core/host"
	"github.com/gradwire/gradwire/core/mesh"
	"github.com/gradwire/gradwire/core/status"
)

const (
	firstRetry, slowestRetry = 2 * time.Millisecond, 200 * time.Millisecond
	// probeTimeout bounds asking whoever holds our rendezvous what it is.
	probeTimeout = 2 * time.Second
)

var errHeld = errors.New("the address is already in use, by another program or job")

// embedScheduler leaves a rendezvous that is taken to join, which finds out by whom.
func (n *Node) embedScheduler() (err error) {
	if !n.Config.EmbedsScheduler {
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
	j := &joining{Node: n, heldSince: time.Now(), deadline: deadline, awaited: "the scheduler"}
	warning := time.AfterFunc(slowAfter, func() {
		n.Log.Warn("the job has yet to form", "rendezvous", n.rendezvous.String(), "awaiting", j.awaiting())
	})
	defer warning.Stop()
	for pause := firstRetry; ; pause = min(2*pause, slowestRetry) {
		err := j.attempt()
		if _, final := errors.AsType[*status.Error](err); err == nil || final {
			return err
		}
		if deadline.Err() == nil {
			j.await(fmt.Sprintf("%s (%v)", n.schedulerName(), err))
		}
		select {
		case <-time.After(pause):
		case <-deadline.Done():
			return control.JoinTimeout(n.Config, j.awaiting())
		}
	}
}

func (n *Node) size() cluster.Size {
	return cluster.Size{Workers: n.Config.NumWorkers, Servers: n.Config.NumServers}
}

func (n *Node) schedulerName() string {
	if node := n.Config.SchedulerNode(); node != config.Unset {
		return n.size().Name(node) + ", which runs the scheduler"
	}
	return "the scheduler"
}

// attempt returns an error with a status if trying again cannot help.
func (j *joining) attempt() error {
	if j.Config.EmbedsScheduler && j.scheduler == nil {
		var err error
		if j.scheduler, err = hostScheduler(j.Config, j.Config.SchedulerNode(), j.Log); errors.Is(err, control.ErrTaken) {
			return j.probe(err)
		} else if err != nil {
			return err
		}
	}
	if j.scheduler != nil {
		return j.apply(j.deadline, j.scheduler.Connect())
	}
	connection, err := control.Dial(j.deadline, j.Config)
	if err != nil {
		return err
	}
	return j.apply(j.deadline, connection)
}

// probe applies to whatever holds the rendezvous. If that is a scheduler, its refusal names the other rank 0.
func (j *joining) probe(taken error) error {
	ctx, cancel := context.WithTimeout(j.deadline, probeTimeout)
	defer cancel()
	connection, err := control.Dial(ctx, j.Config)
	if err != nil {
		// A holder that hangs up or no longer listens may be the last job, about to let go.
		if _, answered := errors.AsType[*status.Error](err); !answered && ctx.Err() == nil && time.Since(j.heldSince) < probeTimeout {
			return errHeld
		}
		return taken
	}
	j.heldSince = time.Now()
	if err = j.apply(ctx, connection); status.CodeOf(err) == status.Config {
		return fmt.Errorf("%w: %w", taken, err)
	}
	return err
}

func (j *joining) apply(ctx context.Context, connection *control.Connection) error {
	links, err := mesh.Listen(j.Config, connection.Job, connection.LocalHost, j.Log, mesh.Hooks{Linked: j.linked, Failed: j.stop})
	if err != nil {
		connection.Close()
		return err
	}
	links.Contact.HostID = cmp.Or(j.hostID, links.Contact.HostID)
	connection.Send(cluster.Message{Kind: cluster.Join, Application: &cluster.Application{
		Server: j.Config.Role == config.Server, Rank: j.Config.Rank, Contact: links.Contact, Size: j.size(),
	}})
	keep := context.AfterFunc(ctx, func() {
		if j.scheduler != nil && j.ctx.Err() == nil {
			j.scheduler.Expire() // so that the others hear of a deadline, not of a loss
		}
		connection.Close()
	})
	welcome, err := j.awaitWelcome(connection)
	if !keep() {
		err = ctx.Err()
	}
	if err != nil {
		connection.Close()
		links.Close()
		return err
	}
	j.metricsAddress, j.stopMetrics = serveMetrics(j.Config, welcome.Node, j.Log, j.collectMetrics)
	j.Engine.Do(func() { j.welcomed(welcome, connection, links) })
	status.Go(j.stop, j.listen)
	return nil
}

func (j *joining) awaitWelcome(connection *control.Connection) (cluster.Message, error) {
	for accepted := false; ; {
		message, err := connection.Receive()
		switch {
		case err != nil && !accepted: // a job that was just ending
			return message, err
		case err != nil:
			return message, status.Errorf(status.PeerLost, "%s was lost while the job waited for %s to join: %v",
				j.schedulerName(), j.awaiting(), err)
		case message.Kind == cluster.Missing:
			accepted = true
			j.await(message.Text)
		case message.Kind == cluster.Stale:
			return message, errors.New(cmp.Or(message.Text, "an earlier job there has yet to end"))
		case message.Kind == cluster.Refused && message.Failure != nil:
			return message, message.Failure
		case message.Kind == cluster.Welcome && message.Roster != nil:
			return message, nil
		}
	}
}

func (n *Node) welcomed(welcome cluster.Message, connection *control.Connection, links *mesh.Mesh) {
	n.ID, n.Roster, n.channel, n.mesh = welcome.Node, welcome.Roster, connection.Channel, links
	links.Start(n.ID, n.Roster, connection.SchedulerHost)
	n.Engine.Spin = links.LocalNodes() <= runtime.NumCPU()
	n.Engine.MaxWorkers = runtime.NumCPU()/links.LocalNodes() - 1
	n.startTrace(connection.Job[:])
	n.Log.Info("joined", "as", n.Roster.Name(n.ID), "size", n.Roster.Size, "rendezvous", n.rendezvous.String())
	for _, waiting := range n.onJoined {
		waiting()
	}
	n.onJoined = nil
}

// whenJoined runs work now, or when the job has formed.
func (n *Node) whenJoined(work func()) {
	if n.Roster != nil {
		work()
		return
	}
	n.onJoined = append(n.onJoined, work)
}
