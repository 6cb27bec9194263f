package serve

import (
	"context"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/observe/survey"
	"github.com/gradwire/gradwire/core/scheduler/control"
	"github.com/gradwire/gradwire/core/transport/handshake"
)

// Run serves the checkpoint in directory until ctx ends. It takes the rendezvous first, since verifying may take long.
func Run(ctx context.Context, directory string, settings config.Config) error {
	if err := handshake.CheckJobToken(settings.Token); err != nil {
		return err
	}
	log := node.NewLogger(settings).With("checkpoint", directory)
	service, start, err := control.ServeReaders(settings, log)
	if err != nil {
		return err
	}
	defer func() { _ = service.Close() }()
	served, err := openFolder(ctx, directory, settings.Storage, log)
	if err == nil {
		settings.Rendezvous = service.Rendezvous
		served.answerAt(service.Readers)
		start()
		if withdraw, err := survey.Record(settings); err == nil {
			defer withdraw()
		}
		log.Info("serving", "rendezvous", settings.Rendezvous.String(), "keys", len(served.current.keys))
		served.follow(ctx)
		_ = service.Close()
		served.close()
	}
	if ctx.Err() != nil {
		return status.Errorf(status.Cancelled, "serving was stopped")
	}
	return err
}
