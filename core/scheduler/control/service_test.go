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
		s.step(func() { held = s.voter.Scheduler().HasNews() })
		return held
	})
	Check(t, s.Close())
	if left := expect(t, d.witness, scheduler.Left); left.Failure.Message != "out of memory" {
		t.Errorf("got %v", left.Failure)
	}
}

func TestANameThatDoesNotResolveIsTakenToBeForwardedOnlyInAPod(t *testing.T) {
	defer func(real *net.Resolver) { net.DefaultResolver = real }(net.DefaultResolver)
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		return nil, errors.New("this host has no name server")
	}}
	for address, kubernetes := range map[string]string{"job.localhost:0": "set", "mistyped.invalid:0": ""} {
		t.Setenv("KUBERNETES_SERVICE_HOST", kubernetes)
		service, err := Serve(settingsAt(address, Patience), config.Unset, slog.New(slog.DiscardHandler))
		if err == nil {
			t.Errorf("for %s it listens at %v", address, service.listener().Address())
			_ = service.Close()
		} else if status.CodeOf(err) != status.Config {
			t.Error(err)
		}
	}
}
