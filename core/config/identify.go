package config

import (
	"slices"
	"strconv"
)

const toRunAlone = "to run each process as a job of its own, set GRADWIRE_NUM_WORKERS=1"

// identify returns the launcher that numbers this process, and the environment in which to read its variables.
// It fails where those would make a job of one out of a process that was started as one of many.
func identify(arguments Arguments, env environment) (*launcher, environment, error) {
	found := detect(env, launchers)
	if found == dmlc {
		var err error
		if env, err = countLocalProcesses(arguments, env); err != nil {
			return nil, nil, err
		}
	}
	if arguments.isWorker() && arguments.NumWorkers == Unset {
		if err := refuseToRunAlone(arguments, found, env); err != nil {
			return nil, nil, err
		}
	}
	found, err := borrowRank(arguments, found, env)
	return found, env, err
}

// others lists the launchers that are set, apart from the one that detect prefers.
func others(found *launcher, env environment) []*launcher {
	return slices.DeleteFunc(slices.Clone(launchers), func(other *launcher) bool { return other == found || !other.isSet(env) })
}

func hasServers(arguments Arguments, found *launcher, env environment) bool {
	servers, _ := serversSetting(arguments, found, env).integer(0, 0, MaxNodes)
	return servers > 0
}

// countLocalProcesses makes the DMLC variables count processes. Under bpslaunch they count hosts.
func countLocalProcesses(arguments Arguments, env environment) (environment, error) {
	localSize, localRank := env.first("BYTEPS_LOCAL_SIZE"), env.first("BYTEPS_LOCAL_RANK")
	perHost, err := localSize.integer(1, 1, MaxNodes)
	if err != nil || perHost == 1 {
		return env, err
	}
	hosts, err := env.first(dmlc.workers...).integer(1, 1, MaxNodes/perHost)
	if err != nil {
		return nil, err
	}
	counted := map[string]string{dmlc.workers[0]: strconv.Itoa(hosts * perHost)}
	if arguments.isWorker() && arguments.Rank == Unset {
		hostRank := env.first(dmlc.rank...)
		if !localRank.given() || !hostRank.given() && hosts > 1 {
			return nil, localSize.refuse("puts several workers on each host, so each needs %s and %s; "+
				"start them with gradwire launch or bpslaunch, or unset it", hostRank.name, localRank.name)
		}
		host, err := hostRank.integer(0, 0, hosts-1)
		if err != nil {
			return nil, err
		}
		local, err := localRank.integer(0, 0, perHost-1)
		if err != nil {
			return nil, err
		}
		counted[hostRank.name] = strconv.Itoa(host*perHost + local)
	}
	return func(name string) string {
		if value, found := counted[name]; found {
			return value
		}
		return env(name)
	}, nil
}

// refuseToRunAlone fails if found gives the job one worker, perhaps by default, though several were started. Joining
// them would be a guess: the script may shard its data by the same variables, or be one of a sweep.
func refuseToRunAlone(arguments Arguments, found *launcher, env environment) error {
	rank, size := env.first(found.rank...), env.first(found.workers...)
	if found.omitsSize && !size.given() {
		return rank.refuse("shows that a launcher started this process, but not how many it started; "+
			"set WORLD_SIZE to that number, or %s", toRunAlone)
	}
	if size.given() && env.hint(size.name) != 1 || env.hint(rank.name) != 0 {
		return nil
	}
	// Another launcher's processes may be the servers and the scheduler of a job that has one worker.
	if size.given() && !found.outer && hasServers(arguments, found, env) {
		return nil
	}
	for _, other := range others(found, env) {
		if evidence := other.evidenceOfMany(env); evidence.given() && !meansOne(found, other, env) {
			return size.or(rank).refuse("makes this process the only worker of its job, but %v shows that it was started as one of "+
				"several; to train together, unset %s and %s or give them the launcher's values; %s",
				evidence, rank.name, size.name, toRunAlone)
		}
	}
	return nil
}

// evidenceOfMany is the variable, if any, which shows that this launcher has started other processes too.
// One that omits the size may have, even for its rank 0.
func (l *launcher) evidenceOfMany(env environment) setting {
	rank, size := env.first(l.rank...), env.first(l.workers...)
	switch {
	case env.hint(size.name) > 1:
		return size
	case !size.given() && (l.omitsSize || env.hint(rank.name) > 0):
		return rank
	}
	return setting{}
}

// meansOne reports whether found's job of one is on purpose, though other has started several processes.
// It is if the user set gradwire's own variable, or if found really ran, as in "srun torchrun --nproc-per-node 1".
func meansOne(found, other *launcher, env environment) bool {
	if !env.first(found.workers...).given() {
		return false
	}
	signature := env.first(found.signature...)
	if !signature.given() {
		return found == native
	}
	// An ancestor that has found's variables and lacks other's shows that other is the inner launcher.
	evidence := other.evidenceOfMany(env)
	return !slices.ContainsFunc(ancestors(), func(p process) bool {
		return p.getenv(signature.name) == signature.text && p.getenv(evidence.name) != evidence.text
	})
}

// borrowRank completes a family that gives a size and no rank, as when a batch script exports WORLD_SIZE for srun.
func borrowRank(arguments Arguments, found *launcher, env environment) (*launcher, error) {
	size := env.first(found.workers...)
	if env.first(found.rank...).given() || env.hint(size.name) <= 1 {
		return found, nil
	}
	lenders := ranked(others(found, env), env)
	if len(lenders) == 0 {
		return found, nil
	}
	lender := lenders[0]
	started := env.first(lender.workers...)
	// A dedicated scheduler deals out ranks itself, and the launcher's processes may then be of any role.
	dealt := hasServers(arguments, found, env)
	switch {
	case env.hint(started.name) == env.hint(size.name):
	case !started.given() && (found.outer || !dealt):
	case dealt || !arguments.isWorker() || arguments.Rank != Unset:
		return found, nil
	default:
		return nil, size.refuse("disagrees with %v, and %s is not set; unset %s, or start that many processes",
			started, found.rank[0], size.name)
	}
	merged := *found
	merged.rank = lender.rank
	merged.rendezvous = func(env environment) (Rendezvous, error) {
		named, err := found.meet(env)
		if err != nil || named.Address != "" {
			return named, err
		}
		if lent, err := lender.meet(env); err != nil || lent != (Rendezvous{}) {
			return lent, err
		}
		return named, nil
	}
	return &merged, nil
}

// ranked keeps the launchers that give this process a rank.
func ranked(candidates []*launcher, env environment) []*launcher {
	return slices.DeleteFunc(slices.Clone(candidates), func(l *launcher) bool { return !l.isSet(env) || !env.first(l.rank...).given() })
}
