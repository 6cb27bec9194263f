package scheduler

import "slices"

// Copy is the loop that holds one copy of a partition. A copy never moves between the loops of its node.
type Copy struct {
	Node, Loop int
}

// Learner is a copy that is being filled.
type Learner struct {
	Copy
	// Since is the version of the map that added it.
	Since uint32
}

// Partition lists the copies of one partition. No node has two.
type Partition struct {
	Primary Copy
	// Backups have all that is committed, so any of them can be promoted.
	Backups  []Copy
	Learners []Learner
}

// Map places the partitions of a replicated group. Their number never changes. A map that a node has is never
// modified, so loops share it.
type Map struct {
	// Version grows with every change, and Epoch only when some primary changes. Both start at 1.
	Version, Epoch uint32
	// Replicas is how many copies each partition should have.
	Replicas   int
	Partitions []Partition
	// Members are the nodes that had the group open when the epoch began, less any that have been replaced since.
	// The first epoch lists none.
	Members []int
	// Failovers counts the epochs that began because a primary was lost.
	Failovers int
}

// Copies lists the primary, the backups and then the learners.
func (p Partition) Copies() []Copy {
	copies := append([]Copy{p.Primary}, p.Backups...)
	for _, learner := range p.Learners {
		copies = append(copies, learner.Copy)
	}
	return copies
}

// Servers lists the nodes that have a copy, in order.
func (m *Map) Servers() (nodes []int) {
	for _, partition := range m.Partitions {
		for _, held := range partition.Copies() {
			nodes = append(nodes, held.Node)
		}
	}
	slices.Sort(nodes)
	return slices.Compact(nodes)
}
