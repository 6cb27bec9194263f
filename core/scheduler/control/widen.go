package control

import (
	"context"
	"time"

	"github.com/gradwire/gradwire/core/base/host"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/scheduler"
)

// A job that meets at a file, with no sign of other hosts, listens on loopback only. A member on another host
// then knocks, by adding a line to the file, and the scheduler starts to listen on the host's other addresses.

const knockInterval = 100 * time.Millisecond

// watchForKnocks polls until the job has formed, since no notification crosses hosts.
func (s *Service) watchForKnocks(ctx context.Context) {
	for forming := true; forming; {
		select {
		case <-ctx.Done():
			return
		case <-time.After(knockInterval):
		}
		content, err := readNotice(s.Rendezvous.File)
		knocked := err == nil && content.Job == s.gate.Job && content.knocked
		s.step(func() {
			forming = !s.voter.Scheduler().Formed()
			if forming && knocked {
				forming = false
				if err := s.widen(); err != nil {
					s.voter.Direct(func(logic *scheduler.Scheduler) { logic.Abort(err) })
				}
			}
		})
	}
}

// widen runs under the mutex.
func (s *Service) widen() error {
	outward := host.OutwardAddresses()
	if len(outward) == 0 {
		return status.Errorf(status.Config, "a process on another host wants to join at %v, but host %q has no network "+
			"interface besides loopback; connect the hosts, or give each job its own GRADWIRE_RENDEZVOUS", s.Rendezvous, host.Name())
	}
	if err := s.bind("", "0"); err != nil {
		return err
	}
	s.listener().Serve(s.crashed, s.admit)
	s.voter.Seat(s.self, s.address())
	s.voter.Direct((*scheduler.Scheduler).SpanHosts)
	return s.file.write(s.notice(outward))
}
