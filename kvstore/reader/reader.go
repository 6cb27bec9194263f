// Package reader reads a store from outside its job: published versions, keys and rows.
//
// A reader keeps nothing in the job but its connections, so it may stop at any moment. Every request only reads, so each
// is simply made again after a failover or a move.
package reader

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/gateway"
	"github.com/gradwire/gradwire/core/observe/survey"
	"github.com/gradwire/gradwire/core/scheduler/control"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/handshake"
	"github.com/gradwire/gradwire/kvstore/reads"
	"github.com/gradwire/gradwire/kvstore/relay"
)

// firstPatience is how long a host may be silent before the reader asks whether it has been replaced.
const firstPatience = 2 * gateway.LongestWait

var errClosed = status.Errorf(status.Cancelled, "the reader was closed")

// Reader is one store as an outsider sees it. It is safe for concurrent use.
type Reader struct {
	// Settings do not change.
	Settings config.Config

	dialer *gateway.Dialer
	ctx    context.Context // ends with Close
	cancel context.CancelCauseFunc
	calls  sync.WaitGroup
	idle   idleClients
	links  links

	manifest atomic.Pointer[knownManifest]
	// peers dials the readers that it follows, and host answers those that follow it.
	peers *gateway.Dialer
	host  *relay.Host
	// Tests replace these.
	patience time.Duration
	timing   relayTiming

	// finding is held while the scheduler is asked, and guards finder.
	finding chan struct{}
	finder  control.Finder

	mutex  sync.Mutex
	routes *Routes
}

// Routes are one answer of the scheduler, and do not change.
type Routes struct {
	Job handshake.JobID
	// Partitions are by number.
	Partitions []reads.Route

	layouts layouts
}

func (r *Routes) has(address string) bool {
	return slices.ContainsFunc(r.Partitions, func(route reads.Route) bool { return route.Address == address })
}

// New makes a reader that has yet to connect. It finds a job on this host, and its token, as a survey does.
func New(arguments config.Arguments, customer int64, getenv func(string) string) (*Reader, error) {
	settings, err := config.ResolveReader(arguments, getenv)
	if err == nil {
		err = survey.Find(&settings, getenv)
	}
	if err != nil {
		return nil, err
	}
	if settings.Token == "" {
		return nil, status.Errorf(status.Auth, "a reader of the job at %v needs a token; run `gradwire token` where the job runs, "+
			"and set GRADWIRE_TOKEN to what it prints", settings.Rendezvous)
	}
	r := &Reader{Settings: settings, patience: firstPatience, timing: usualTiming, finding: make(chan struct{}, 1)}
	if r.dialer, err = gateway.NewDialer(settings); err != nil {
		return nil, err
	}
	if r.peers, err = gateway.NewDialer(settings); err != nil {
		return nil, err
	}
	r.host = relay.NewHost(settings)
	r.finder = control.Finder{Settings: settings, Dialer: r.dialer, Customer: max(customer, 0)}
	r.ctx, r.cancel = context.WithCancelCause(context.Background())
	return r, nil
}

// Connect waits until the job has opened the store, for up to the timeout. It is the reader's first call.
func (r *Reader) Connect(ctx context.Context) error {
	return r.Retry(ctx, "finding the store", func(*Attempt) error { return nil })
}

// Close ends the calls in progress with status.Cancelled, and returns once none can touch its caller's memory.
func (r *Reader) Close() {
	r.mutex.Lock()
	r.cancel(errClosed)
	r.mutex.Unlock()
	r.calls.Wait()
	r.idle.close()
	r.host.Close()
}

// Enter begins a call, which must touch its caller's memory only until it calls leave. The context ends with Close too.
// Calls may be nested.
func (r *Reader) Enter(ctx context.Context) (bounded context.Context, leave func(), err error) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.ctx.Err() != nil {
		return nil, nil, errClosed
	}
	r.calls.Add(1)
	bounded, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(r.ctx, func() { cancel(errClosed) })
	return bounded, func() {
		stop()
		cancel(nil)
		r.calls.Done()
	}, nil
}

// Retry runs try until it succeeds or gives an error with a status. After any other error it asks the scheduler for new
// routes. It fails once the job has ended, or try has made no progress for the reader's timeout. what describes the call.
func (r *Reader) Retry(ctx context.Context, what string, try func(*Attempt) error) error {
	ctx, leave, err := r.Enter(ctx)
	if err != nil {
		return err
	}
	defer leave()
	r.mutex.Lock()
	routes := r.routes
	r.mutex.Unlock()
	s := search{progressed: time.Now(), patience: min(r.patience, r.Settings.Timeout)}
	s.heard = s.progressed
	for pause := time.Millisecond; ; pause = transport.NextDelay(pause) {
		var err error
		if routes != nil {
			attempt := &Attempt{Context: ctx, Routes: routes, reader: r, patience: s.patience}
			if err = attempt.run(try); err == nil {
				return nil
			}
			if attempt.progressed.Load() {
				s.progressed, s.heard, pause = time.Now(), time.Now(), time.Millisecond
			}
			s.failed(err, r.Settings)
		}
		connected := routes != nil
		if !isFinal(err) && r.ctx.Err() == nil {
			routes, err = r.reroute(ctx, routes, &s, err)
		}
		if err == nil && !connected {
			continue
		}
		if final := r.verdict(ctx, what, &s, err, connected); final != nil {
			return final
		}
		select {
		case <-time.After(max(pause, s.restraint())):
		case <-ctx.Done():
		}
	}
}

// search is the state of one Retry.
type search struct {
	// progressed is when the call last got somewhere, and heard when the scheduler last answered.
	progressed, heard time.Time
	patience          time.Duration
}

// restraint lengthens the pauses of a long wait, to about a second. Each try costs every voter a handshake, and a fleet of
// readers that waits for a store or a failover would otherwise take whole cores from a process that trains.
func (s *search) restraint() time.Duration {
	longest := min(time.Since(s.progressed)/4, gateway.LongestWait)
	return longest/2 + rand.N(longest/2+1)
}

// failed gives a host that was silent more time, in case it is only slow.
func (s *search) failed(err error, settings config.Config) {
	if timeout, ok := errors.AsType[interface {
		error
		Timeout() bool
	}](err); ok && timeout.Timeout() {
		s.patience = max(min(s.patience*3/2, settings.PeerTimeout, settings.Timeout), s.patience)
	}
}

func isFinal(err error) bool {
	_, final := errors.AsType[*status.Error](err)
	return final
}

// reroute gives newer routes than stale, or stale with the reason why there are none. That is cause if the scheduler answers.
func (r *Reader) reroute(ctx context.Context, stale *Routes, s *search, cause error) (*Routes, error) {
	select {
	case r.finding <- struct{}{}:
		defer func() { <-r.finding }()
	case <-ctx.Done():
		return stale, ctx.Err()
	}
	if r.routes != stale { // Another call has just asked.
		s.heard = time.Now()
		return r.routes, cause
	}
	located, err := r.finder.Find(ctx, s.patience)
	if _, answered := errors.AsType[*gateway.NotHere](err); answered || err == nil {
		s.heard = time.Now()
	}
	if err != nil {
		s.failed(err, r.Settings)
		return stale, err
	}
	fresh := &Routes{Job: r.finder.Job}
	if fresh.Partitions, err = reads.RoutesOf(&located.Location); err != nil {
		return stale, err
	}
	r.mutex.Lock()
	r.routes = fresh
	r.mutex.Unlock()
	r.idle.keepOnly(fresh)
	r.links.forget(func(link Link) bool { return link.Peer == toServer && !fresh.has(link.Address) })
	return fresh, cause
}

// verdict is nil if the call should try again.
func (r *Reader) verdict(ctx context.Context, what string, s *search, err error, connected bool) error {
	where := fmt.Sprintf("%s at %v", what, r.Settings.Rendezvous)
	switch {
	case r.ctx.Err() != nil:
		return errClosed
	case ctx.Err() != nil && isFinal(context.Cause(ctx)):
		return context.Cause(ctx)
	case ctx.Err() != nil:
		return status.Errorf(status.Cancelled, "%s was cancelled", where)
	case isFinal(err):
		return fmt.Errorf("%s failed: %w", where, err)
	case connected && errors.Is(err, control.ErrNoJob):
		return status.Errorf(status.PeerLost, "%s failed, since the job has ended", where)
	case connected && time.Since(s.heard) > r.Settings.PeerTimeout:
		return status.Errorf(status.PeerLost, "%s failed, since the job has not answered for %v: %v", where, r.Settings.PeerTimeout, err)
	case time.Since(s.progressed) > r.Settings.Timeout:
		return status.Errorf(status.Timeout, "%s took over %v: %v", where, r.Settings.Timeout, err)
	}
	return nil
}
