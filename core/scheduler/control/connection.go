package control

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gradwire/gradwire/core/base/host"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/scheduler/quorum"
	"github.com/gradwire/gradwire/core/transport/handshake"
)

// Connection is a process's channel to its scheduler. It also runs the process's voter, if the leader asks for one.
type Connection struct {
	*Channel
	Job handshake.JobID
	// LocalHost is the address at which peers can reach this node: the local end of the connection.
	// It is empty if the node must listen on all addresses.
	LocalHost string
	// SchedulerHost is the address at which this node reaches the host of the job's first scheduler.
	SchedulerHost string
	// greeter is the voter at which the session began, if that took a socket.
	greeter card
	// followed is set if the session was opened at a voter's own address, and not at the rendezvous.
	followed bool

	settings config.Config
	id       quorum.ID
	outcome  chan error // of a replicated job

	seating sync.Mutex
	log     *slog.Logger // nil unless the process has volunteered
	seated  func() (withdraw func())
	seat    *Service
	founder bool // seat is the job's first scheduler, which its host closes
}

func newConnection(settings config.Config, way route, voters *directory) *Connection {
	c := &Connection{Job: way.job, SchedulerHost: voters.home, settings: settings, id: quorum.ID(way.session), outcome: make(chan error, 1)}
	c.Channel = newChannel(settings, end{reconnect: way.redial, voters: voters, takeNote: c.note})
	return c
}

// Replicated reports whether the scheduler is.
func (c *Connection) Replicated() bool { return c.voters.replicated() }

// Volunteer lets the leader make this process a voter. It must precede the node's application.
// seated runs if that happens, and what it returns runs when the voter stops.
func (c *Connection) Volunteer(log *slog.Logger, seated func() (withdraw func())) {
	c.seating.Lock()
	defer c.seating.Unlock()
	c.log = log
	c.seated = seated
}

func (c *Connection) note(body []byte) bool {
	note, is := quorum.ParseNote(body)
	switch note.Kind {
	case quorum.Members:
		c.voters.learn(note.Membership)
	case quorum.Recruit:
		status.Go(c.fail, c.Offer)
	case quorum.Outcome:
		c.conclude(note.Failure.Err())
	}
	return is
}

func (c *Connection) conclude(outcome error) {
	select {
	case c.outcome <- outcome:
	default:
	}
}

// Offer starts this process's voter, and tells the leader where it listens. It then looks after the rendezvous too.
func (c *Connection) Offer() {
	if address, err := c.sit(); err == nil {
		c.sendEncoded(quorum.Note{Kind: quorum.Offer, Address: address}.Encode())
	}
}

var errUnwilling = errors.New("this process takes no seat")

// sit returns the address of the process's voter.
func (c *Connection) sit() (string, error) {
	c.seating.Lock()
	defer c.seating.Unlock()
	if c.log == nil {
		return "", errUnwilling
	}
	if c.seat == nil {
		bound := c.LocalHost
		if address, err := host.InterfaceAddress(c.settings.Interface); c.settings.Interface != "" && err == nil {
			bound = address
		}
		seat, err := recruit(c, bound)
		if err != nil {
			c.log.Warn("this process cannot keep a copy of the scheduler", "cause", err)
			return "", err
		}
		c.seat = seat
	}
	c.seat.mutex.Lock()
	defer c.seat.mutex.Unlock()
	return c.seat.address(), nil
}

// Close ends the session. A voter first waits until its seat has been filled.
func (c *Connection) Close() {
	c.seating.Lock()
	seat := c.seat
	c.log = nil
	c.seating.Unlock()
	if seat != nil && !c.founder {
		_ = seat.Close() // the node has been told the same outcome
	}
	c.Channel.Close()
}

// StandBy makes this process a scheduler of a job that is running, in place of one that died or froze. It goes to the
// rendezvous unless it is invited. Its error is ErrTaken itself if the job there has another size, or needs no other
// scheduler. This one is then a second job's, whose workers would otherwise take the ranks of the first as they fell vacant.
func StandBy(ctx context.Context, settings config.Config, invited *Invitation, log *slog.Logger, seated func() (withdraw func())) (*Service, error) {
	seeker := Seeker{settings: settings, invited: invited}
	c, err := seeker.Dial(ctx)
	if err != nil {
		return nil, err
	}
	if !c.Replicated() || c.greeter.Size != settings.Size() || c.hasDedicatedVoter(ctx) {
		c.Close()
		return nil, ErrTaken
	}
	c.Volunteer(log, seated)
	if _, err := c.sit(); err != nil {
		c.Close()
		return nil, err
	}
	log.Info("joined a running job as its scheduler")
	c.seat.standBy()
	return c.seat, nil
}

// hasDedicatedVoter reports whether a dedicated scheduler answers. One that runs always has a seat.
func (c *Connection) hasDedicatedVoter(ctx context.Context) bool {
	if c.greeter.Dedicated {
		return true
	}
	ctx, cancel := context.WithTimeout(ctx, runningTimeout)
	defer cancel()
	var found atomic.Bool
	var asking sync.WaitGroup
	for _, member := range c.voters.latest().Members {
		if member.ID == c.greeter.ID {
			continue
		}
		asking.Go(func() {
			session, elsewhere, _ := dialVoter(ctx, c.settings, c.voters.resolve(member.Address), c.Job)
			if session != nil {
				defer session.Close()
			}
			if session != nil && session.greeter.Dedicated || elsewhere != nil && elsewhere.from.Dedicated {
				found.Store(true)
			}
		})
	}
	asking.Wait()
	return found.Load()
}

// standBy gives a dedicated scheduler's own session its purpose. Once the scheduler is replicated, the process learns
// from there how the job has ended, or that it has been dropped, just as a node does.
func (s *Service) standBy() {
	s.step(func() {
		s.own.sendEncoded(quorum.Note{Kind: quorum.Standby, Host: host.ID(), Address: s.address()}.Encode())
	})
	// The outcome, if there is one, comes before the session's end, and so is what counts.
	status.Go(s.crashed, func() {
		_, err := s.own.next()
		failure := status.Errorf(status.PeerLost, "the scheduler was lost: %v", err)
		if errors.Is(err, ErrDropped) {
			failure = status.Errorf(status.PeerLost, "%v; the job goes on without this scheduler", err)
		}
		s.own.conclude(failure)
	})
	status.Go(s.crashed, func() {
		if failure := <-s.own.outcome; s.own.Replicated() {
			s.step(func() { s.finish(failure) })
		}
	})
}

// retire waits until the others can do without this voter. They have time for an election first.
func (s *Service) retire() {
	s.own.sendEncoded(quorum.Note{Kind: quorum.Retire}.Encode())
	const interval = 2 * time.Millisecond
	for range 3 * s.electionTimeout() / interval {
		_, needed := s.own.voters.latest().Find(s.self)
		_, failed := s.own.progress()
		s.step(func() { needed = needed && !s.jobEnded() && !s.voter.Indispensable() })
		if !needed || failed {
			return
		}
		time.Sleep(interval)
	}
}
