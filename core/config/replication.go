package config

import (
	"cmp"

	"github.com/gradwire/gradwire/core/scheduler"
)

// resolveReplication needs the job's first size.
func (c *Config) resolveReplication(arguments Arguments, env environment) (err error) {
	if c.Elastic, err = Elastic(env); err != nil {
		return err
	}
	most := numberArgument("max_workers", cmp.Or(arguments.MaxWorkers, Unset)).or(env.first("GRADWIRE_MAX_WORKERS"))
	if c.MaxWorkers, err = most.integer(0, c.NumWorkers, MaxNodes-c.NumServers); err != nil {
		return err
	}
	if c.MaxWorkers > c.NumWorkers && c.NumServers == 0 && c.NumWorkers < scheduler.MinServingMembers {
		return most.refuse("needs an elastic job, and one of %d workers needs a dedicated server; start it with one, or with at least %d workers",
			c.NumWorkers, scheduler.MinServingMembers)
	}
	replicas := numberArgument("replicas", cmp.Or(arguments.Replicas, Unset)).or(env.first("GRADWIRE_REPLICAS"))
	if c.Replicas, err = replicas.integer(0, 1, scheduler.MaxReplicas); err != nil {
		return err
	}
	switch {
	case c.NumServers > 0 && c.Replicas > c.NumServers:
		return replicas.refuse("needs a server for each copy, and the job has %d; lower it, or start more servers", c.NumServers)
	case c.NumServers == 0 && c.Replicas > c.NumWorkers:
		return replicas.refuse("needs a worker for each copy, since the job has no dedicated servers, and it has %d; "+
			"lower it, or start %d servers", c.NumWorkers, c.Replicas)
	}
	return nil
}
