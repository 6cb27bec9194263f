package worker_test

import (
	"context"
	"fmt"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/transport/handshake"
	"github.com/gradwire/gradwire/kvstore/reader"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// newReader has only the readers' token, and has yet to connect.
func (j *job) newReader(customer int64, adjust ...func(*config.Arguments)) *reader.Reader {
	arguments := j.arguments(config.Worker, 0)
	var err error
	arguments.Token, err = handshake.ReaderToken(j.settings(config.Worker, 0).Token)
	check(j.t, err)
	for _, change := range adjust {
		change(&arguments)
	}
	made, err := reader.New(arguments, customer, j.getenv)
	check(j.t, err)
	j.t.Cleanup(made.Close)
	return made
}

// connect gives a reader of store 0.
func (j *job) connect() *reader.Reader {
	made := j.newReader(0)
	check(j.t, made.Connect(context.Background()))
	return made
}

func TestAJobOfOneTrainsWhoeverElseUsesItsRendezvous(t *testing.T) {
	j := startJob(t, layout{1, 0, "auto"})
	store := j.open()[0]
	check(t, publishesAs(store, randomBlob(1, 9), 1))

	twin := startJob(t, layout{1, 0, "auto"})
	twin.rendezvous = j.rendezvous
	check(t, publishesAs(twin.open()[0], randomBlob(2, 9), 1))
	twin.stop()

	options := worker.Options{Type: worker.DistSync, Getenv: j.getenv, CustomerID: config.Unset, Staleness: config.Unset}
	options.Arguments = j.arguments(config.Worker, 1)
	options.NumWorkers, options.TimeoutSeconds = 2, 0.5
	process := worker.NewProcess()
	stray, err := worker.Open(process, options)
	if err == nil && began(&stray.Opened, nil).wait() == nil {
		t.Error("a worker of a larger job joined a job of one")
	}
	process.Shutdown().Wait(patience)

	check(t, publishesAs(store, randomBlob(3, 9), 2))
	newestIs(t, j.connect(), 2, randomBlob(3, 9), nil)
}

func TestAReaderFindsEveryServerUntilTheJobEnds(t *testing.T) {
	onLayouts(t, append(slices.Clone(everyLayout), layout{2, 3, "auto*2"}), func(t *testing.T, j *job) {
		early, connected := j.newReader(0), make(chan error)
		go func() { connected <- early.Connect(context.Background()) }()
		stores := j.open()
		check(t, <-connected)
		addresses := map[string]bool{}
		reachAll := func(attempt *reader.Attempt) error {
			for _, route := range attempt.Routes.Partitions {
				if !addresses[route.Address] {
					if _, err := attempt.Client(route.Address); err != nil {
						return err
					}
				}
				addresses[route.Address] = true
			}
			return nil
		}
		check(t, early.Retry(context.Background(), "a test", reachAll))
		if servers := max(j.servers, j.workers*(1-min(j.servers, 1))); len(addresses) != servers {
			t.Errorf("the reader reached %v, of %d servers", addresses, servers)
		}

		absent := j.newReader(7, func(a *config.Arguments) { a.TimeoutSeconds = 0.3 })
		if err := absent.Connect(context.Background()); status.CodeOf(err) != status.Timeout {
			t.Errorf("a reader of a store that is not open got %v", err)
		}
		stranger := j.newReader(0, func(a *config.Arguments) { a.Token = "another" })
		check(t, failsWith(stranger.Connect(context.Background()), status.Auth, "gradwire token"))

		for _, store := range stores {
			check(t, closeStore(store))
		}
		never := func(*reader.Attempt) error { return fmt.Errorf("not here") }
		check(t, failsWith(early.Retry(context.Background(), "a test", never), status.PeerLost))
	})
}
