package control_test

import (
	"log/slog"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/scheduler/control"
	"github.com/gradwire/gradwire/kvstore/worker"
)

func noEnvironment(string) string { return "" }

func await(t *testing.T, what string, work node.Waitable) bool {
	if !work.Wait(control.Patience) {
		t.Errorf("%s did not end", what)
		work.Cancel()
	} else if err := work.Result(); err != nil {
		t.Errorf("%s: %v", what, err)
	}
	return !t.Failed()
}

func TestAJobSurvivesDropsFromJoiningToLeaving(t *testing.T) {
	const workers, barriers = 3, 100
	arguments := func(role config.Role, rank int, address string) config.Arguments {
		return config.Arguments{Role: role, Rank: rank, NumWorkers: workers, NumServers: 1, Rendezvous: "tcp://" + address,
			Token: "the tests' own token", TimeoutSeconds: control.Patience.Seconds()}
	}
	settings, err := config.Resolve(arguments(config.Scheduler, 0, "127.0.0.1:1"), noEnvironment)
	control.Check(t, err)
	settings.Rendezvous.Address = "127.0.0.1:0" // any free port, which users cannot ask for
	scheduler, err := control.Serve(settings, config.Unset, slog.New(slog.DiscardHandler))
	control.Check(t, err)
	proxy := control.NewProxy(t, scheduler.Rendezvous.Address, 1, 2500)
	settings, err = config.Resolve(arguments(config.Server, 0, proxy.Address().String()), noEnvironment)
	control.Check(t, err)
	server, err := worker.NewProcess().RunServer(settings, nil)
	control.Check(t, err)

	var arrivals atomic.Int64
	var running sync.WaitGroup
	for rank := range workers {
		process := worker.NewProcess()
		store, err := worker.Open(process, worker.Options{
			Arguments: arguments(config.Worker, rank, proxy.Address().String()),
			Type:      worker.DistSync, Getenv: noEnvironment, CustomerID: config.Unset, Staleness: config.Unset,
		})
		control.Check(t, err)
		running.Go(func() {
			for passed := 0; passed < barriers && await(t, "opening", &store.Opened); passed++ {
				arrivals.Add(1)
				request, err := store.Barrier()
				if err != nil || await(t, "a barrier", request) && arrivals.Load() < int64(workers*(passed+1)) {
					t.Errorf("barrier %d did not wait for everyone: %v", passed, err)
				}
			}
			await(t, "a shutdown", process.Shutdown())
		})
	}
	running.Wait()
	await(t, "the server", server.Done)
	if err := scheduler.Close(); err != nil || proxy.Cuts.Load() < 10 {
		t.Errorf("the job ended with %v, after %d cuts", err, proxy.Cuts.Load())
	}
}
