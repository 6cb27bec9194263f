package node

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/observe/metrics"
	"github.com/gradwire/gradwire/core/observe/survey"
	"github.com/gradwire/gradwire/core/scheduler/control"
)

// jobRecorder gives the call that lets the user's other processes on this host find the job, while this one has a voter.
func jobRecorder(settings config.Config, log *slog.Logger) func() (withdraw func()) {
	return func() func() {
		withdraw, err := survey.Record(settings)
		if err != nil {
			log.Info("gradwire top will need this job's rendezvous and token, since it cannot be recorded", "cause", err)
			return func() {}
		}
		return withdraw
	}
}

// hostScheduler starts a job's first scheduler.
func hostScheduler(settings config.Config, host int, log *slog.Logger) (*control.Service, error) {
	service, err := control.Serve(settings, host, log)
	if err == nil && service.Listening() {
		settings.Rendezvous = service.Rendezvous
		service.OnClose(jobRecorder(settings, log)())
	}
	return service, err
}

// hostOrStandBy starts a dedicated scheduler: the first of a new job, or one more for the replicated job that holds the
// rendezvous or has sent an invitation.
func hostOrStandBy(ctx context.Context, settings config.Config, invited *control.Invitation, log *slog.Logger) (*control.Service, error) {
	for began := time.Now(); ; time.Sleep(slowestRetry / 4) {
		var taken error
		if invited == nil {
			var service *control.Service
			if service, taken = hostScheduler(settings, config.Unset, log); !errors.Is(taken, control.ErrTaken) {
				return service, taken
			}
		}
		probing, cancel := context.WithTimeout(ctx, probeTimeout)
		service, err := control.StandBy(probing, settings, invited, log, jobRecorder(settings, log))
		cancel()
		// The holder may be a job that is ending, or one in the middle of an election.
		patience := probeTimeout
		if errors.Is(err, control.ErrNoMajority) {
			patience += settings.PeerTimeout
		}
		_, answered := errors.AsType[*status.Error](err)
		switch {
		case err == nil:
			return service, nil
		case !answered && !errors.Is(err, control.ErrTaken) && time.Since(began) < patience && ctx.Err() == nil:
		case invited != nil:
			return nil, status.Errorf(status.PeerLost, "cannot join the job that is running at %v: %v", settings.Rendezvous, err)
		default:
			return nil, taken
		}
	}
}

// RunScheduler starts a dedicated scheduler.
func RunScheduler(settings config.Config) (*Task, error) {
	log := NewLogger(settings)
	ctx, cancel := context.WithCancel(context.Background())
	task := NewTask(cancel)
	service, err := hostScheduler(settings, config.Unset, log)
	if err != nil && !errors.Is(err, control.ErrTaken) {
		cancel()
		return nil, err
	}
	_, stopMetrics := serveMetrics(settings, settings.Ranks()+settings.NumServers, log, func(*metrics.Page) {})
	task.Watch(stopMetrics)
	status.Go(task.Complete, func() {
		outcome := schedule(ctx, settings, service, log)
		if ctx.Err() != nil {
			outcome = status.Errorf(status.Cancelled, "the scheduler was stopped")
		}
		task.Complete(outcome)
	})
	return task, nil
}

// schedule runs a dedicated scheduler until its job or ctx ends. service is nil if the rendezvous was taken.
func schedule(ctx context.Context, settings config.Config, service *control.Service, log *slog.Logger) (err error) {
	for invited := (*control.Invitation)(nil); ; service = nil {
		if service == nil {
			if service, err = hostOrStandBy(ctx, settings, invited, log); err != nil {
				return err
			}
		}
		deadline := time.AfterFunc(settings.Timeout, service.Expire)
		select {
		case <-service.Ended():
		case <-ctx.Done():
		}
		deadline.Stop()
		err = service.Close()
		if invited = service.Invitation(); invited == nil || ctx.Err() != nil {
			return err
		}
	}
}
