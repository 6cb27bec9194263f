package control

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/gateway"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/scheduler/quorum"
	"github.com/gradwire/gradwire/core/transport/handshake"
)

// A reader has no session. Any voter tells it where a store is, from its own copy of the state, so readers put nothing in the log.

// Locate asks where a store is. The reply is Located.
type Locate struct {
	Customer int64
	// Group is the one that the reader has been reading, or zero.
	Group uint64
}

// Located has addresses as the job's processes know them. A node with none is at the address that answered.
type Located struct {
	scheduler.Location
	Voters []string
	// Home is as in a card.
	Home string
}

func (s *Service) locate(session *gateway.Session, request *Locate, _ []byte) (gateway.Reply, error) {
	own := s.card(session.Socket())
	s.mutex.Lock()
	defer s.mutex.Unlock()
	logic := s.voter.Scheduler()
	if ended, failure := logic.Outcome(); ended || s.closed {
		return gateway.Reply{}, status.Errorf(status.PeerLost, "%v", cmp.Or(failure, errors.New("the job has ended")))
	}
	found, absence, err := logic.Locate(request.Customer, request.Group)
	switch {
	case err != nil:
		return gateway.Reply{}, err
	case found == nil && request.Group != 0 && s.voter.Serving():
		return gateway.Reply{}, status.Errorf(status.PeerLost, "the job's workers have closed store %d", request.Customer)
	case found == nil:
		return gateway.Reply{}, &gateway.NotHere{Reason: absence}
	}
	located := Located{Location: *found, Home: own.Home}
	for _, member := range own.Membership.Members {
		located.Voters = append(located.Voters, member.Address)
	}
	return gateway.Reply{Fields: located}, nil
}

// ServeReaders listens at the rendezvous for readers alone. The caller gives the service's Readers their handlers, that of
// Locate included, and then calls start.
func ServeReaders(settings config.Config, log *slog.Logger) (service *Service, start func(), err error) {
	s := newService(settings, handshake.NewJobID(), quorum.NewFounder(scheduler.NewScheduler(settings.Size(), 0), quorum.SegmentBytes), log)
	if err := s.listen(); err != nil {
		return nil, nil, err
	}
	return s, func() { s.listener().Serve(s.crashed, s.admit) }, nil
}

// listenAlone lets readers reach a job of one. That needs no socket to train, so it goes on if it cannot listen.
func (s *Service) listenAlone() {
	if !s.config.AloneWithReaders {
		return
	}
	err := handshake.CheckJobToken(s.config.Token)
	if err == nil {
		err = s.listen()
	}
	if err != nil {
		s.listeners = nil
		s.log.Warn("readers cannot reach this job", "cause", err)
		return
	}
	s.listener().Serve(s.crashed, s.admit)
}

// Listening reports whether other processes can reach the service.
func (s *Service) Listening() bool {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return len(s.listeners) > 0
}

// Finder asks a job's voters where one store is. It is not safe for concurrent use.
type Finder struct {
	Settings config.Config
	Dialer   *gateway.Dialer
	Customer int64
	// Job is set by the first answer. From then on only that job, and that opening of the store, will do.
	Job handshake.JobID

	group  uint64
	voters []string
}

// ErrNoJob is wrapped by Find's error if nothing of the job listens at any address that is known.
var ErrNoJob = errors.New("no job is running there")

type finding struct {
	located *Located
	job     handshake.JobID
	err     error
}

// Find asks every voter at once, so that one which is frozen hides no other. The addresses in its answer can be dialed.
// An error with a status is final.
func (f *Finder) Find(ctx context.Context, patience time.Duration) (*Located, error) {
	addresses, job, err := f.addresses()
	if len(addresses) == 0 {
		return nil, fmt.Errorf("%w: %w", ErrNoJob, err)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	findings := make(chan finding, len(addresses))
	for _, address := range addresses {
		request := Locate{f.Customer, f.group}
		status.Go(func(err error) { findings <- finding{err: err} }, func() {
			findings <- f.ask(ctx, gateway.Target{Address: address, Job: job}, request, patience)
		})
	}
	best, failure := gather(findings, len(addresses))
	if best.located == nil {
		return nil, failure
	}
	f.Job, f.group, f.voters = best.job, best.located.Group, best.located.Voters
	return best.located, nil
}

// lagAllowed is how long the other voters have to give a newer map than the first to answer, which may be cut off from them.
const lagAllowed = 20 * time.Millisecond

// gather gives the newest location, or else the most telling failure.
func gather(findings <-chan finding, count int) (best finding, failure error) {
	var enough <-chan time.Time
	for range count {
		select {
		case <-enough:
			return best, failure
		case next := <-findings:
			if next.err == nil && (best.located == nil || next.located.Map != nil && next.located.Map.Version > best.located.Map.Version) {
				best = next
			}
			if next.err != nil && (failure == nil || weight(next.err) > weight(failure)) {
				failure = next.err
			}
			if enough == nil && next.err == nil {
				enough = time.After(lagAllowed)
			}
		}
	}
	return best, failure
}

func weight(failure error) int {
	_, answered := errors.AsType[*gateway.NotHere](failure)
	switch {
	case isFinal(failure):
		return 3
	case answered:
		return 2
	case !errors.Is(failure, ErrNoJob):
		return 1
	}
	return 0
}

func (f *Finder) addresses() (addresses []string, job handshake.JobID, err error) {
	job, rendezvous := f.Job, f.Settings.Rendezvous
	if rendezvous.File == "" {
		addresses = rendezvous.Addresses()
	} else {
		refreshFolder(rendezvous.File)
		var content notice
		if content, err = readNotice(rendezvous.File); err == nil {
			job = cmp.Or(job, content.Job)
			addresses = content.voters()
			for _, name := range content.Hosts {
				addresses = append(addresses, net.JoinHostPort(name, content.Port))
			}
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(addresses, f.voters)))), job, err
}

func (f *Finder) ask(ctx context.Context, to gateway.Target, request Locate, patience time.Duration) finding {
	client, err := f.Dialer.Dial(ctx, to, patience)
	if err != nil && absent(err) && !isFinal(err) {
		err = fmt.Errorf("%w: %w", ErrNoJob, err)
	}
	if err != nil {
		return finding{err: err}
	}
	defer client.Close()
	defer context.AfterFunc(ctx, client.Close)()
	located := new(Located)
	if _, err := client.Call(request, nil, located, nil); err != nil {
		return finding{err: err}
	}
	remote := client.Socket().RemoteAddr()
	known := newDirectory(card{Home: located.Home}, remote)
	for i, address := range located.Voters {
		located.Voters[i] = known.resolve(address)
	}
	for node, contact := range located.Contacts {
		contact.TCP = cmp.Or(known.resolve(contact.TCP), remote.String())
		located.Contacts[node] = contact
	}
	return finding{located: located, job: client.Job}
}
