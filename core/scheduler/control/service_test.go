package control

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/scheduler"
)

func TestAClosingSchedulerSendsTheNewsThatItHeld(t *testing.T) {
	d := formDuo(t, Patience, false)
	d.passBarrier(t)
	s := d.service
	eventually(t, "a pause that does not end", func() (began bool) {
		s.step(func() { began, s.gathering = !s.gathering, true })
		return began
	})
	d.victim.Send(scheduler.Message{Kind: scheduler.Leave, Group: 1, Failure: status.From(errors.New("out of memory"))})
	eventually(t, "the news", func() (held bool) {
		s.step(func() { held = s.scheduler.HasNews() })
		return held
	})
	Check(t, s.Close())
	if left := expect(t, d.witness, scheduler.Left); left.Failure.Message != "out of memory" {
		t.Errorf("got %v", left.Failure)
	}
}

func TestALocalNameThatDoesNotResolveIsNotTakenToBeForwarded(t *testing.T) {
	defer func(real *net.Resolver) { net.DefaultResolver = real }(net.DefaultResolver)
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		return nil, errors.New("this host has no name server")
	}}
	service, err := Serve(settingsAt("job.localhost:0", Patience), config.Unset, slog.New(slog.DiscardHandler))
	if err == nil {
		t.Errorf("it listens at %v", service.listener().Address())
		_ = service.Close()
	} else if status.CodeOf(err) != status.Config {
		t.Error(err)
	}
}
