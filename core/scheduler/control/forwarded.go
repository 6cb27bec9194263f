package control

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/gradwire/gradwire/core/base/host"
	"github.com/gradwire/gradwire/core/config"
)

// A rendezvous may be an address that is only forwarded to the scheduler's host, by a Kubernetes Service or by NAT.
// The scheduler then listens on all of its own. Often only some ports are forwarded, so:
//   - A node that got through asks at which address it arrived, and moves there if it can. Its links then go there too.
//   - Under torchrun, torch's port may be the only one. So the scheduler leaves a notice in torch's store.

const (
	// torchInterval is how often either side uses torch's store. A job that forms sooner never does read it.
	torchInterval = time.Second
	// After unreachedAfter with no caller, the address may well be a mistake.
	unreachedAfter = 10 * time.Second
)

// advertise runs until the job has formed.
func (s *Service) advertise(ctx context.Context) {
	store := torchStore{address: s.config.TorchStore}
	defer store.close()
	for began, warned := time.Now(), false; ; {
		formed, reached := true, true
		s.step(func() { formed, reached = s.voter.Scheduler().Formed(), s.reached })
		if formed {
			return
		}
		if !reached && !warned && time.Since(began) > unreachedAfter {
			warned = true
			s.log.Warn("nobody has reached the scheduler, whose rendezvous is not an address of this host; " +
				"forward it here, or set GRADWIRE_RENDEZVOUS to an address of this host")
		}
		if store.address != "" {
			if err := store.put(ctx, s.notice(s.ownAddresses())); err != nil {
				s.log.Debug("cannot leave a notice in torch's store", "at", store.address, "cause", err)
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(torchInterval):
		}
	}
}

// keepNotice has the leader list the voters in torch's store, if the first scheduler left a notice there.
// Another job's is that of a scheduler which has started again, and which nothing else leads back here.
func (s *Service) keepNotice(ctx context.Context) {
	store := torchStore{address: s.config.TorchStore}
	defer store.close()
	unused := false
	every(ctx, torchInterval, func() {
		if _, leads := s.running(); !leads || unused {
			return
		}
		found, err := store.get(ctx)
		if err != nil {
			if unused = store.socket != nil; unused { // It answered, and has no notice.
				store.close()
			}
			return
		}
		for i := 0; found.Job != s.gate.Job && i < len(found.Hosts); i++ {
			s.invite(ctx, net.JoinHostPort(found.Hosts[i], found.Port))
		}
		var own notice
		if !s.step(func() { own.Voters = append(s.own.voters.addresses(), s.address()) }) {
			return
		}
		if found.Job == s.gate.Job && slices.Equal(found.Voters, own.Voters) {
			return
		}
		own.Job, own.Hosts, own.HostID = s.gate.Job, s.ownAddresses(), host.ID()
		if err := store.put(ctx, own); err != nil {
			s.log.Debug("cannot update the notice in torch's store", "at", store.address, "cause", err)
		}
	})
}

// ownAddresses puts first the one from which this host reaches the rendezvous.
func (s *Service) ownAddresses() []string {
	outward := host.OutwardAddresses()
	route, err := net.Dial("udp", s.Rendezvous.Address) // which sends nothing
	if err != nil {
		return outward
	}
	defer route.Close()
	first := route.LocalAddr().(*net.UDPAddr).IP.String()
	return slices.Insert(slices.DeleteFunc(outward, func(address string) bool { return address == first }), 0, first)
}

// Seeker finds the scheduler for a node that wants to join.
type Seeker struct {
	settings  config.Config
	store     torchStore
	lastAsked time.Time
	invited   *Invitation
}

// NewSeeker opens nothing yet.
func NewSeeker(settings config.Config) *Seeker {
	return &Seeker{settings: settings, store: torchStore{address: settings.TorchStore}, lastAsked: time.Now()}
}

// Accept makes Dial go to the job that sent an invitation, for as long as that answers.
func (s *Seeker) Accept(invited *Invitation) { s.invited = invited }

// Invited reports whether it does.
func (s *Seeker) Invited() bool { return s.invited != nil }

// Dial is the package's Dial, by the most direct way.
func (s *Seeker) Dial(ctx context.Context) (*Connection, error) {
	if s.invited != nil {
		connection, err := s.invited.follow(ctx, s.settings)
		if errors.Is(err, errVotersGone) {
			s.invited = nil
		}
		return connection, err
	}
	connection, err := Dial(ctx, s.settings)
	if err == nil {
		return s.shorten(ctx, connection), nil
	}
	if isFinal(err) || s.store.address == "" || time.Since(s.lastAsked) < torchInterval {
		return nil, err
	}
	s.lastAsked = time.Now()
	content, absent := s.store.get(ctx)
	if absent != nil {
		return nil, err
	}
	if len(content.Voters) > 0 {
		return (&Invitation{job: content.Job, addresses: content.voters()}).follow(ctx, s.settings)
	}
	return dialNotice(ctx, s.settings, content)
}

// shorten trades a forwarded connection for one to the scheduler's own address, if that can be reached.
func (s *Seeker) shorten(ctx context.Context, forwarded *Connection) *Connection {
	own, err := netip.ParseAddrPort(forwarded.greeter.ArrivedAt)
	if err != nil || forwarded.followed || own.Addr().IsLoopback() || own.Addr().String() == forwarded.SchedulerHost {
		return forwarded
	}
	direct, err := dial(ctx, s.settings, own.String(), forwarded.Job)
	if err != nil {
		return forwarded
	}
	forwarded.Close()
	if direct.LocalHost == direct.SchedulerHost {
		// Nodes that cannot reach this host's own address have another for it.
		direct.LocalHost = ""
	}
	return direct
}

// Close lets go of torch's store.
func (s *Seeker) Close() { s.store.close() }
