package worker

import (
	"fmt"
	"strings"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/server"
)

// The types of store.
const (
	Local     = "local"
	DistSync  = "dist_sync"
	DistAsync = "dist_async"
)

// Options describe a store. Numbers that the caller did not give are config.Unset.
type Options struct {
	Type string
	config.Arguments
	// Getenv reads the environment.
	Getenv func(string) string
	// Parent, if set, lends its node.
	Parent *Store

	CustomerID int64
	Ranks      []int
	// Name makes a group for collectives alone.
	Name          string
	Deterministic bool
	Staleness     int
	// Elastic is 1, 0 or config.Unset.
	Elastic int
}

// NewProcess makes a holder of nodes that serve keys and collectives.
func NewProcess() *node.Process {
	install := func(to *node.Node) {
		collective.Install(to)
		server.InstallReaders(to)
		service := &workers{stores: map[uint64]*Store{}}
		to.Serve(service)
		to.Loop.Handle(wire.ServiceKeyWorker, service.receive)
	}
	return &node.Process{Install: install, InstallServer: server.Install}
}

// Open makes a store, which takes requests once its Opened has succeeded.
func Open(process *node.Process, options Options) (store *Store, err error) {
	if err := options.check(); err != nil {
		return nil, err
	}
	if err := options.resolveElastic(); err != nil {
		return nil, err
	}
	settings, err := options.resolve()
	if err != nil {
		return nil, err
	}
	customer := node.Options{
		ID: options.CustomerID, Name: options.Name, Ranks: options.Ranks,
		Settings: options.describe(), Keyed: options.Name == "", Elastic: options.Elastic > 0, Timeout: settings.Timeout,
	}
	setUp := func(opened *node.Customer) { store = newStore(process, opened, options) }
	if options.Parent != nil {
		err = options.Parent.Node.Open(customer, setUp)
	} else {
		err = process.Open(settings, options.Private || options.Type == Local, customer, setUp)
	}
	return store, err
}

func (o *Options) check() error {
	switch {
	case o.Type != Local && o.Type != DistSync && o.Type != DistAsync:
		return status.Errorf(status.Argument, "unknown store type %q; use %q, %q or %q", o.Type, Local, DistSync, DistAsync)
	case o.Staleness != config.Unset && o.Type != DistAsync:
		return status.Errorf(status.Argument, "staleness is for %q stores, not %q", DistAsync, o.Type)
	case o.Staleness < config.Unset:
		return status.Errorf(status.Argument, "staleness=%d is negative; leave it unset for no bound", o.Staleness)
	case o.Deterministic && o.Type == DistAsync:
		return status.Errorf(status.Argument, "a %q store applies pushes as they arrive, so it cannot be deterministic; use %q", DistAsync, DistSync)
	case o.Elastic > 0 && o.Name != "":
		return status.Errorf(status.Argument, "a group for collectives alone cannot be elastic; use a %q store", DistSync)
	case o.Type == Local && (o.Parent != nil || o.NumWorkers > 1 || o.NumServers > 0 || o.Rank > 0):
		return status.Errorf(status.Argument, "a %q store is a job of one; use %q for a rank, size or parent", Local, DistSync)
	}
	return nil
}

// resolve gives a store that joins no job itself the settings of a job of one, of which it takes the time-out.
func (o *Options) resolve() (config.Config, error) {
	arguments := o.Arguments
	if o.Type == Local || o.Parent != nil {
		arguments = config.Arguments{Rank: 0, NumWorkers: 1, TimeoutSeconds: o.TimeoutSeconds, Private: true}
	}
	if o.Parent != nil && o.TimeoutSeconds == config.Unset {
		arguments.TimeoutSeconds = o.Parent.Node.Config.Timeout.Seconds()
	}
	return config.Resolve(arguments, o.Getenv)
}

// resolveElastic gives the environment a say only over stores of the environment's own job.
func (o *Options) resolveElastic() error {
	if o.Elastic != config.Unset || o.Type == Local || o.Name != "" || o.Private || o.Parent != nil {
		return nil
	}
	elastic, err := config.Elastic(o.Getenv)
	if elastic {
		o.Elastic = 1
	}
	return err
}

// describe puts in words the settings that members must agree on.
func (o *Options) describe() string {
	var settings []string
	if o.Deterministic {
		settings = append(settings, "deterministic=True")
	}
	if o.Staleness != config.Unset {
		settings = append(settings, fmt.Sprintf("staleness=%d", o.Staleness))
	}
	if o.Elastic > 0 {
		settings = append(settings, "elastic=True")
	}
	if settings == nil {
		return o.Type
	}
	return o.Type + " with " + strings.Join(settings, " and ")
}
