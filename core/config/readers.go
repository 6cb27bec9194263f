package config

import "cmp"

// ResolveReader gives the settings of a process that reads from a job without joining it. It creates no file.
// The rendezvous and the token are empty if the caller gave none.
func ResolveReader(arguments Arguments, getenv func(string) string) (Config, error) {
	c, err := ResolveSurvey(arguments, getenv)
	c.Reads = true
	if err == nil {
		err = c.resolveTuning(arguments, getenv)
	}
	return c, err
}

// admitReaders lets a job of one listen if it was given a rendezvous.
func (c *Config) admitReaders(arguments Arguments, env environment) {
	c.Private = arguments.Private
	if !c.Alone() || c.Private || c.Rendezvous == (Rendezvous{}) {
		return
	}
	c.AloneWithReaders = true
	c.JobsFolder = jobsFolder(env)
}

// ResolveServing gives the settings of a process that serves readers with no job. By default it listens on a free port of loopback.
func ResolveServing(arguments Arguments, getenv func(string) string) (Config, error) {
	c, err := ResolveReader(arguments, getenv)
	if err != nil {
		return c, err
	}
	env := environment(getenv)
	c.Role, c.NumWorkers, c.AloneWithReaders = Worker, 1, true
	c.Rendezvous = cmp.Or(c.Rendezvous, Rendezvous{Address: "127.0.0.1:0"})
	c.Interface = env("GRADWIRE_INTERFACE")
	c.Storage = cmp.Or(c.Storage, env("TMPDIR"), "/var/tmp")
	return c, c.resolveToken(arguments, env)
}
