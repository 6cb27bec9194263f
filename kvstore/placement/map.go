package placement

import "slices"

// minPartitions is the least number of partitions that a server starts with.
const minPartitions = 8

// Owner is the loop that holds a partition.
type Owner struct {
	// Server is a position among the group's servers.
	Server, Loop int
}

// Map gives each of a group's partitions its owner. The number of partitions never changes.
type Map struct {
	Epoch  uint16
	Owners []Owner // by partition
}

// NewMap makes a group's first map, from the number of loops that each server runs.
// It is a pure function of what the scheduler told every node, so all nodes make the same.
func NewMap(loops []int) Map {
	most := slices.Max(loops)
	first := Map{Epoch: 1}
	for server, count := range loops {
		for i := range most * divideUp(minPartitions, most) {
			first.Owners = append(first.Owners, Owner{server, i % count})
		}
	}
	return first
}

// Loops lists each owner once.
func (m Map) Loops() (loops []Owner) {
	seen := map[Owner]bool{}
	for _, owner := range m.Owners {
		if !seen[owner] {
			seen[owner] = true
			loops = append(loops, owner)
		}
	}
	return loops
}
