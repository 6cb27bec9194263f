package placement

import (
	"slices"

	"github.com/gradwire/gradwire/core/scheduler"
)

// Owner is the loop that holds a partition.
type Owner struct {
	// Server is a position among the group's servers.
	Server, Loop int
}

// Map gives each of a group's partitions the owner that keys are balanced for. The number of partitions never changes.
type Map struct {
	Owners []Owner // by partition
}

// NewMap makes a group's first map, from the number of loops that each server runs.
// It is a pure function of what the scheduler told every node, so all nodes make the same.
func NewMap(loops []int) Map {
	most := slices.Max(loops)
	var first Map
	for server, count := range loops {
		for i := range most * divideUp(scheduler.MinPartitions, most) {
			first.Owners = append(first.Owners, Owner{server, i % count})
		}
	}
	return first
}

// SpreadMap is for a replicated group that began with at most so many servers. Its partitions move, so it has a loop
// for every two of them: a large key is then cut finely enough for a server that joins to take its share. It does not
// follow the moves, since what a table can hold must not depend on when a server was lost.
func SpreadMap(partitions, servers int) (spread Map) {
	for servers > 1 && (partitions%servers != 0 || partitions/servers < scheduler.MinPartitions) {
		servers--
	}
	each := partitions / servers
	for partition := range partitions {
		spread.Owners = append(spread.Owners, Owner{partition / each, partition % each % divideUp(each, 2)})
	}
	return spread
}

// OnePerOwner lists the first partition of every server's first loop, then those of the second loops, and so on.
func (m Map) OnePerOwner() (partitions []int) {
	seen := map[Owner]bool{}
	for partition, owner := range m.Owners {
		if !seen[owner] {
			seen[owner] = true
			partitions = append(partitions, partition)
		}
	}
	slices.SortStableFunc(partitions, func(a, b int) int { return m.Owners[a].Loop - m.Owners[b].Loop })
	return partitions
}
