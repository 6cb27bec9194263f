package config

// ResolveReader gives the settings of a process that reads from a job without joining it. It creates no file.
// The rendezvous and the token are empty if the caller gave none.
func ResolveReader(arguments Arguments, getenv func(string) string) (Config, error) {
	c, err := ResolveSurvey(arguments, getenv)
	if err == nil {
		err = c.resolveTuning(arguments, getenv)
	}
	return c, err
}

// admitReaders lets a job of one listen if it was given a rendezvous.
func (c *Config) admitReaders(arguments Arguments, env environment) {
	if !c.Alone() || arguments.Private || c.Rendezvous == (Rendezvous{}) {
		return
	}
	c.AloneWithReaders = true
	c.JobsFolder = jobsFolder(env)
}
