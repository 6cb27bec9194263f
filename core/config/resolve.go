package config

import (
	"cmp"
	"log/slog"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/gradwire/gradwire/core/base/ids"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/scheduler"
)

// MaxNodes bounds a job's workers and servers together.
const MaxNodes = ids.Limit

// MaxConnections bounds the TCP connections between two nodes.
const MaxConnections = 16

// MaxThreads bounds a node's loops.
const MaxThreads = 64

const (
	defaultTimeout     = 1800 * time.Second
	defaultPeerTimeout = 30 * time.Second
	// longestTimeout leaves room to add two timeouts, or one to the clock, without overflow.
	longestTimeout = 100 * 365 * 24 * time.Hour
)

// Resolve fills in what the arguments leave unset. It reads the environment through getenv alone, since Go's own
// copy misses what the host process sets later. Unless the job is a job of one, it may create the user's token
// file and the folder of a derived rendezvous file. Every error is a status.Config.
func Resolve(arguments Arguments, getenv func(string) string) (Config, error) {
	env := environment(getenv)
	// A private job is nothing to do with the launcher that started this process.
	jobEnv := env
	if arguments.Private {
		jobEnv = func(string) string { return "" }
	}
	launcher, jobEnv, err := identify(arguments, jobEnv)
	if err != nil {
		return Config{}, err
	}

	config := Config{Role: cmp.Or(arguments.Role, Worker)}
	if err := config.resolvePlace(arguments, launcher, jobEnv); err != nil {
		return Config{}, err
	}
	if !config.Alone() {
		config.SpansHosts = spansHosts(jobEnv)
		config.Doubt = slurmDoubt(workersSetting(arguments, launcher, jobEnv), jobEnv)
	}
	config.Interface = env.first("GRADWIRE_INTERFACE").or(env.first(launcher.networkInterface...)).text
	if err := config.resolveTuning(arguments, env); err != nil {
		return Config{}, err
	}
	if err := config.resolveMonitoring(arguments, env); err != nil {
		return Config{}, err
	}
	// These come last, so that a mistake in any other setting leaves no file behind.
	if err := config.resolveRendezvous(arguments, launcher, jobEnv); err != nil {
		return Config{}, err
	}
	if size, spread := spreadBy(arguments, launcher, jobEnv); spread && !config.Alone() {
		if err := config.Rendezvous.refuseIfLocal(size); err != nil {
			return Config{}, err
		}
	}
	config.admitReaders(arguments, env)
	if err := config.resolveToken(arguments, env); err != nil && !config.Alone() {
		return Config{}, err
	}
	return config, nil
}

func (c *Config) resolvePlace(arguments Arguments, launcher *launcher, env environment) error {
	divided, err := divide(launcher, env)
	if err != nil {
		return err
	}
	if divided != nil {
		if err := divided.place(c, arguments, env); err != nil {
			return err
		}
		c.EmbedsScheduler = c.Role == Server && c.Rank == 0
		return c.resolveReplication(arguments, env)
	}
	joins, err := env.first("GRADWIRE_JOIN").integer(0, 0, 1)
	if err != nil {
		return err
	}
	c.Joins = joins == 1 && c.Role == Server
	if err := c.resolveSize(arguments, launcher, env); err != nil {
		return err
	}
	if err := c.resolveReplication(arguments, env); err != nil {
		return err
	}
	err = c.resolveRank(arguments, launcher, env)
	c.EmbedsScheduler = c.Role == Scheduler || c.Role == Worker && c.Rank == 0 && c.NumServers == 0
	return err
}

func workersSetting(arguments Arguments, launcher *launcher, env environment) setting {
	return numberArgument("num_workers", arguments.NumWorkers).or(env.first(launcher.workers...))
}

// serversSetting reads GRADWIRE_NUM_SERVERS under any launcher, since most know nothing of servers.
func serversSetting(arguments Arguments, launcher *launcher, env environment) setting {
	return numberArgument("num_servers", arguments.NumServers).
		or(env.first(append([]string{"GRADWIRE_NUM_SERVERS"}, launcher.servers...)...))
}

func (c *Config) resolveSize(arguments Arguments, launcher *launcher, env environment) (err error) {
	if c.Role != Worker && c.Role != Server && c.Role != Scheduler {
		return setting{"role", string(c.Role)}.refuse("is not a role; use worker, server or scheduler")
	}
	workers := workersSetting(arguments, launcher, env)
	if c.NumWorkers, err = workers.integer(1, 1, MaxNodes); err != nil {
		return err
	}
	servers := serversSetting(arguments, launcher, env)
	if c.NumServers, err = servers.integer(0, 0, MaxNodes-1); err != nil {
		return err
	}
	if c.NumWorkers+c.NumServers > MaxNodes {
		return workers.refuse("and %v make too many nodes; use at most %d in all", servers, MaxNodes)
	}
	if c.Role != Worker && c.NumServers == 0 && !c.Joins {
		return servers.refuse("means that the workers embed the servers and the scheduler; "+
			"to run a %s, set it to 1 or more for every process of the job", c.Role)
	}
	return nil
}

func (c *Config) resolveRank(arguments Arguments, launcher *launcher, env environment) (err error) {
	rank := numberArgument("rank", arguments.Rank)
	switch c.Role {
	case Scheduler:
		if arguments.Rank != Unset && arguments.Rank != 0 {
			return rank.refuse("is not valid for a job's only scheduler; leave it unset")
		}
		return nil
	case Server:
		// A launcher's rank counts workers.
		rank = rank.or(env.first("GRADWIRE_RANK"))
		if c.Joins {
			c.Rank, err = rank.integer(Unset, 0, c.NumServers+scheduler.MaxAddedServers-1)
			return err
		}
		c.Rank, err = rankAmong(rank, c.NumServers, "num_servers or GRADWIRE_NUM_SERVERS")
		return err
	}
	rank = rank.or(env.first(launcher.rank...))
	workers := workersSetting(arguments, launcher, env)
	switch {
	case rank.given() && c.Ranks() > c.NumWorkers:
		c.Rank, err = rankAmong(rank, c.Ranks(), "GRADWIRE_MAX_WORKERS")
		return err
	case rank.given() || c.NumServers > 0:
		c.Rank, err = rankAmong(rank, c.NumWorkers, workers.name)
		return err
	case c.NumWorkers == 1:
		return nil
	case arguments.Private:
		return workers.refuse("needs a rank in a private job; pass each worker its own rank")
	}
	return workers.refuse("is set but %s is not, and with no dedicated servers rank 0 must run the scheduler; "+
		"give each worker its own rank or %s, from 0 to %d", rank.name, rank.name, c.NumWorkers-1)
}

func rankAmong(rank setting, count int, countName string) (int, error) {
	value, err := rank.integer(Unset, 0, count-1)
	if err != nil {
		return 0, status.Errorf(status.Config, "%v, or raise %s", err, countName)
	}
	return value, nil
}

func (c *Config) resolveTuning(arguments Arguments, env environment) (err error) {
	timeout := env.first("GRADWIRE_TIMEOUT")
	if arguments.TimeoutSeconds != Unset {
		timeout = setting{"timeout", strconv.FormatFloat(arguments.TimeoutSeconds, 'g', -1, 64)}
	}
	if c.Timeout, err = parseSeconds(timeout, defaultTimeout); err != nil {
		return err
	}
	if c.PeerTimeout, err = parseSeconds(env.first("GRADWIRE_PEER_TIMEOUT"), defaultPeerTimeout); err != nil {
		return err
	}
	if c.StepTimeout, err = parseSeconds(env.first("GRADWIRE_STEP_TIMEOUT"), 0); err != nil {
		return err
	}
	if c.Transport, err = parseTransport(env.first("GRADWIRE_TRANSPORT")); err != nil {
		return err
	}
	if c.Encryption, err = parseEncryption(env.first("GRADWIRE_ENCRYPTION")); err != nil {
		return err
	}
	c.RDMADevice = env("GRADWIRE_RDMA_DEVICE")
	c.Trace = env("GRADWIRE_TRACE")
	c.Storage = env("GRADWIRE_STORAGE")
	if c.Connections, err = env.first("GRADWIRE_CONNECTIONS").integer(0, 1, MaxConnections); err != nil {
		return err
	}
	if c.Threads, err = env.first("GRADWIRE_THREADS").integer(0, 1, MaxThreads); err != nil {
		return err
	}
	c.LogLevel, err = parseLogLevel(env.first("GRADWIRE_LOG"))
	return err
}

func parseSeconds(s setting, fallback time.Duration) (time.Duration, error) {
	if !s.given() {
		return fallback, nil
	}
	seconds, err := strconv.ParseFloat(strings.TrimSpace(s.text), 64)
	if err != nil || math.IsNaN(seconds) || math.IsInf(seconds, 0) || seconds <= 0 {
		return 0, s.refuse("is not valid; use a finite number of seconds above 0, such as 30 or 0.5")
	}
	if seconds >= longestTimeout.Seconds() {
		return longestTimeout, nil
	}
	return max(time.Duration(math.Round(seconds*float64(time.Second))), time.Nanosecond), nil
}

func parseTransport(s setting) (Transport, error) {
	switch strings.ToLower(strings.TrimSpace(s.text)) {
	case "", "auto":
		return Auto, nil
	case "tcp":
		return TCP, nil
	case "rdma":
		return RDMA, nil
	}
	return "", s.refuse("is not a transport; use rdma, auto or tcp")
}

func parseEncryption(s setting) (Encryption, error) {
	switch strings.ToLower(strings.TrimSpace(s.text)) {
	case "", "auto":
		return EncryptBetweenHosts, nil
	case "always":
		return EncryptEverything, nil
	case "off":
		return EncryptNothing, nil
	}
	return "", s.refuse("is not a choice of encryption; use auto, always or off")
}

func parseLogLevel(s setting) (slog.Level, error) {
	switch strings.ToLower(strings.TrimSpace(s.text)) {
	case "debug":
		return slog.LevelDebug, nil
	case "info":
		return slog.LevelInfo, nil
	case "", "warn":
		return slog.LevelWarn, nil
	case "error":
		return slog.LevelError, nil
	}
	return 0, s.refuse("is not a log level; use debug, info, warn or error")
}

// Elastic reads GRADWIRE_ELASTIC.
func Elastic(getenv func(string) string) (bool, error) {
	value, err := environment(getenv).first("GRADWIRE_ELASTIC").integer(0, 0, 1)
	return value == 1, err
}

// RoleOf is the role that the environment gives a program which can play any.
// Like Resolve, it fails if launchers disagree about whether a worker is alone.
func RoleOf(getenv func(string) string) (Role, error) {
	given := environment(getenv).first("GRADWIRE_ROLE", "DMLC_ROLE")
	role := cmp.Or(Role(strings.ToLower(strings.TrimSpace(given.text))), Worker)
	launcher, env, err := identify(Arguments{Role: role, Rank: Unset, NumWorkers: Unset, NumServers: Unset}, getenv)
	if err != nil {
		return "", err
	}
	divided, err := divide(launcher, env)
	switch {
	case err != nil:
		return "", err
	case divided != nil:
		return divided.role, nil
	case role != Worker && role != Server && role != Scheduler:
		return "", given.refuse("is not a role; use worker, server or scheduler")
	}
	return role, nil
}
