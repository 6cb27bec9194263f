package control

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/handshake"
)

// The rendezvous must lead to a replicated job after its first scheduler has died, and a scheduler that starts there
// again must join that job and not begin another.
//   - At a file, the voters share the lock, and the leader lists their addresses.
//   - At an address, a voter on that host takes the port over, as a signpost to the others. If there is none, a new
//     scheduler can bind it. So the leader keeps calling there, and invites whichever has yet to form a job.

const (
	rendezvousInterval = 100 * time.Millisecond
	// A name is looked up again after lookupIntervals of those, and a signpost is called again after signpostIntervals.
	lookupIntervals, signpostIntervals = 100, 5
	// runningTimeout bounds asking the voters of a file that may be stale.
	runningTimeout = time.Second
)

// keepRendezvous runs under the mutex. The file is locked before the leader hears of this voter.
func (s *Service) keepRendezvous() {
	if path := s.Rendezvous.File; path != "" {
		if s.founder {
			s.file.share()
		} else {
			s.file = shareFile(path, s.gate.Job)
		}
		if s.file != nil {
			s.watch(s.keepFile)
		}
		return
	}
	if s.config.TorchStore != "" {
		s.watch(s.keepNotice)
	}
	for i, address := range s.Rendezvous.Addresses() {
		if i > 0 || !s.founder {
			s.watch(func(ctx context.Context) { s.keepAddress(ctx, address, i == 0) })
		}
	}
}

// running reports whether the job is, and whether this voter leads it.
func (s *Service) running() (running, leads bool) {
	s.step(func() { running, leads = !s.jobEnded(), s.voter.Serving() })
	return running, running && leads
}

func (s *Service) keepFile(ctx context.Context) {
	var written []string
	every(ctx, rendezvousInterval, func() {
		var voters []string
		for _, member := range s.own.voters.latest().Members {
			voters = append(voters, member.Address)
		}
		if _, leads := s.running(); !leads {
			written = nil
			return
		}
		if slices.Equal(voters, written) {
			return
		}
		content, err := readNotice(s.Rendezvous.File)
		if err == nil && content.Job == s.gate.Job {
			content.Voters = voters
			err = s.file.write(content)
		}
		if err != nil {
			s.log.Warn("cannot update the rendezvous file, so later processes may not find this job", "cause", err)
		}
		written = voters
	})
}

// stillRunning reports whether a voter that a rendezvous file lists answers for its job.
func stillRunning(settings config.Config) bool {
	refreshFolder(settings.Rendezvous.File)
	content, err := readNotice(settings.Rendezvous.File)
	if err != nil || len(content.Voters) == 0 {
		return false
	}
	ctx, cancel := context.WithTimeout(context.Background(), runningTimeout)
	defer cancel()
	var answered atomic.Bool
	_ = canvass{
		addresses: content.voters,
		try: func(ctx context.Context, address string) (bool, error) {
			socket, err := connect(ctx, address, runningTimeout)
			if err == nil {
				// No voter has the ID 0, so any of the job's answers with a farewell.
				_, _, err = route{token: settings.Token, job: content.Job}.open(ctx, socket, frame{kind: call}, runningTimeout)
			}
			if errors.Is(err, errHungUp) {
				answered.Store(true)
			}
			return answered.Load(), err
		},
		hopeless: allAbsent,
	}.run(ctx)
	return answered.Load()
}

// keepAddress makes this voter a signpost at one address of the rendezvous, if that is or becomes free on this host.
func (s *Service) keepAddress(ctx context.Context, address string, first bool) {
	var signpost *transport.Listener
	var bound string
	var intervals, nextCall int
	every(ctx, rendezvousInterval, func() {
		running, leads := s.running()
		if signpost != nil || !running {
			return
		}
		if intervals%lookupIntervals == 0 {
			bound = s.lookUp(ctx, address, first)
		}
		intervals++
		if signpost = s.listenAt(bound, first); signpost != nil {
			s.log.Info("took over the rendezvous", "at", address)
			signpost.Serve(s.crashed, func(socket *transport.Socket) { s.greet(socket, true) })
		} else if leads && first && intervals >= nextCall && s.invite(ctx, address) {
			nextCall = intervals + signpostIntervals
		}
	})
	if signpost != nil {
		signpost.Close()
	}
}

// lookUp returns what to bind for an address, or nothing. It listens as widely as the first scheduler would.
func (s *Service) lookUp(ctx context.Context, address string, first bool) string {
	name, port, _ := net.SplitHostPort(address)
	found, err := net.DefaultResolver.LookupNetIP(ctx, "ip", name)
	if err != nil {
		if first && s.config.EmbedsScheduler && inPod() {
			return ":" + port
		}
		return ""
	}
	// Listen prefers IPv4 too.
	chosen := found[max(slices.IndexFunc(found, func(ip netip.Addr) bool { return ip.Unmap().Is4() }), 0)].Unmap()
	if chosen.IsLoopback() && !meansLoopback(name) {
		return ":" + port
	}
	return net.JoinHostPort(chosen.String(), port)
}

// listenAt listens on all addresses for a forwarded one only if the user started this process to be at the rendezvous.
func (s *Service) listenAt(bound string, first bool) *transport.Listener {
	if bound == "" {
		return nil
	}
	listener, err := transport.Listen("tcp", bound)
	if name, port, _ := net.SplitHostPort(bound); errors.Is(err, syscall.EADDRNOTAVAIL) && first && s.config.EmbedsScheduler && !isLoopback(name) {
		listener, _ = transport.Listen("tcp", ":"+port)
	}
	return listener
}

// invite reports whether anything listens at address.
func (s *Service) invite(ctx context.Context, address string) bool {
	socket, err := connect(ctx, address, redialConnectTimeout)
	if err != nil {
		return false
	}
	own := s.card(socket)
	own.Job = s.gate.Job
	if _, _, err = (route{token: s.config.Token}).open(ctx, socket, own.in(invitation), redialHandshakeTimeout); err == nil {
		_ = socket.Close()
	}
	return true
}

// takeInvitation gives up a job that has yet to form, for a running one of the same size and token.
// Its applicants go back to the rendezvous.
func (s *Service) takeInvitation(hello frame, from net.Addr) {
	inviter, err := readCard(hello)
	if err != nil || !s.founder || inviter.Job == s.gate.Job || inviter.Job == (handshake.JobID{}) || inviter.Size != s.config.Size() {
		return
	}
	var accepted bool
	s.step(func() {
		if accepted = !s.voter.Scheduler().Formed(); !accepted {
			return
		}
		s.log.Info("a running job has invited this scheduler", "from", from)
		for _, each := range s.sessions {
			each.Send(scheduler.Message{Kind: scheduler.Stale, Text: "the job is already running"})
		}
		s.invited = &Invitation{job: inviter.Job, addresses: newDirectory(inviter, from).addresses()}
		s.end()
	})
	if accepted {
		_ = s.Close()
	}
}

// Invitation is nil unless a running job has claimed the rendezvous. The service is then closed, or closing.
func (s *Service) Invitation() *Invitation {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return s.invited
}
