package config

import (
	"slices"
	"strconv"
	"strings"
)

const serverRanksVariable = "GRADWIRE_SERVER_RANKS"

// A division is an outer launcher's ranks, split into servers and workers, as this process sees it.
type division struct {
	list setting
	// outerRank is this process's rank under the launcher, and rank is its number within its role.
	outerRank, rank  int
	role             Role
	workers, servers int
	firstServing     int
}

// divide returns nil if GRADWIRE_SERVER_RANKS is not set.
func divide(launcher *launcher, env environment) (*division, error) {
	list := env.first(serverRanksVariable)
	if !list.given() {
		return nil, nil
	}
	rank, size := env.first(launcher.rank...), env.first(launcher.workers...)
	if !launcher.outer || !rank.given() || !size.given() {
		return nil, list.refuse("divides the ranks of torchrun, mpirun or srun, but none of them numbers this process; " +
			"unset it, and ask for servers with gradwire launch -s or GRADWIRE_NUM_SERVERS")
	}
	count, err := size.integer(0, 1, MaxNodes)
	if err != nil {
		return nil, err
	}
	d := &division{list: list}
	if d.outerRank, err = rankAmong(rank, count, size.name); err != nil {
		return nil, err
	}
	serving, err := parseRanks(list, count)
	if err != nil {
		return nil, err
	}
	if len(serving) == count {
		return nil, list.refuse("leaves no rank to train, since %v; list fewer ranks, or start more", size)
	}
	d.workers, d.servers = count-len(serving), len(serving)
	d.firstServing = serving[0]
	if below, serves := slices.BinarySearch(serving, d.outerRank); serves {
		d.role, d.rank = Server, below
	} else {
		d.role, d.rank = Worker, d.outerRank-below
	}
	return d, nil
}

// parseRanks reads a list such as "0,4-7" of ranks below count, and returns them in order.
func parseRanks(list setting, count int) (ranks []int, err error) {
	listed := make([]bool, count)
	for item := range strings.SplitSeq(list.text, ",") {
		from, to, isRange := strings.Cut(item, "-")
		if !isRange {
			to = from
		}
		first, firstErr := strconv.ParseUint(strings.TrimSpace(from), 10, 31)
		last, lastErr := strconv.ParseUint(strings.TrimSpace(to), 10, 31)
		switch {
		case firstErr != nil || lastErr != nil || first > last:
			return nil, list.refuse("has %q, which is not a rank or a rising range; write it as in 0,2 or 4-7", item)
		case int(last) >= count:
			return nil, list.refuse("names rank %d, but the launcher started ranks 0 to %d; list only those, or start more", last, count-1)
		}
		for rank := int(first); rank <= int(last); rank++ {
			if listed[rank] {
				return nil, list.refuse("names rank %d twice; list each rank once", rank)
			}
			listed[rank], ranks = true, append(ranks, rank)
		}
	}
	slices.Sort(ranks)
	return ranks, nil
}

// place gives c its rank and size. Other settings may repeat what the division says, but not contradict it.
func (d *division) place(c *Config, arguments Arguments, env environment) error {
	switch {
	case c.Role == Scheduler:
		return d.list.refuse("puts the scheduler inside the launcher's rank %d; do not run another", d.firstServing)
	case c.Role != d.role:
		return d.list.refuse("makes the launcher's rank %d a %s, so it cannot be a %s; ask gw_role or gradwire.role() "+
			"which to be: a worker creates stores, and a server runs gw_run_server or gradwire.run_server", d.outerRank, d.role, c.Role)
	}
	for _, claim := range []struct {
		setting
		actual int
	}{
		{numberArgument("num_workers", arguments.NumWorkers), d.workers},
		{numberArgument("num_servers", arguments.NumServers).or(env.first("GRADWIRE_NUM_SERVERS")), d.servers},
		{numberArgument("rank", arguments.Rank), d.rank},
	} {
		if _, err := claim.integer(claim.actual, claim.actual, claim.actual); err != nil {
			return claim.refuse("disagrees with %v, which makes it %d; leave it unset", d.list, claim.actual)
		}
	}
	c.Rank = d.rank
	c.NumWorkers, c.NumServers = d.workers, d.servers
	c.ServerRunsScheduler = true
	return nil
}
