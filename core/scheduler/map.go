package scheduler

import (
	"encoding/binary"
	"errors"
	"slices"

	"github.com/gradwire/gradwire/core/base/ids"
)

// Copy is the loop that holds one copy of a partition. A copy never moves between the loops of its node.
type Copy struct {
	Node, Loop int
}

// Learner is a copy that is being filled.
type Learner struct {
	Copy
	// Since is the version of the map that added it, or that last gave the partition another primary.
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
	// Label names the group to users.
	Label string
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
	copies := make([]Copy, 0, 1+len(p.Backups)+len(p.Learners))
	copies = append(append(copies, p.Primary), p.Backups...)
	for _, learner := range p.Learners {
		copies = append(copies, learner.Copy)
	}
	return copies
}

// Servers lists the nodes that have a copy, in order.
func (m *Map) Servers() (nodes []int) {
	add := func(held Copy) {
		if at, listed := slices.BinarySearch(nodes, held.Node); !listed {
			nodes = slices.Insert(nodes, at, held.Node)
		}
	}
	for _, partition := range m.Partitions {
		add(partition.Primary)
		for _, backup := range partition.Backups {
			add(backup)
		}
		for _, learner := range partition.Learners {
			add(learner.Copy)
		}
	}
	return nodes
}

func (p Partition) equal(other Partition) bool {
	return p.Primary == other.Primary && slices.Equal(p.Backups, other.Backups) && slices.Equal(p.Learners, other.Learners)
}

// MapUpdate turns a map into the next. It lists only the partitions that changed, in about 8 bytes each.
type MapUpdate struct {
	Label     string   `json:"label"`
	Version   uint32   `json:"version"`
	Epoch     uint32   `json:"epoch"`
	Replicas  int      `json:"replicas"`
	Members   ids.List `json:"members,omitempty"`
	Failovers int      `json:"failovers,omitempty"`
	Changes   []byte   `json:"changes,omitempty"`
}

var errMalformedMap = errors.New("a partition map is cut short or out of order")

// Whole is the update that makes the map from nothing.
func (m *Map) Whole() *MapUpdate { return m.updateFrom(nil) }

// updateFrom describes the whole map if earlier is nil.
func (m *Map) updateFrom(earlier *Map) *MapUpdate {
	update := &MapUpdate{Label: m.Label, Version: m.Version, Epoch: m.Epoch, Replicas: m.Replicas, Members: m.Members, Failovers: m.Failovers}
	put := func(numbers ...int) {
		for _, number := range numbers {
			update.Changes = binary.AppendUvarint(update.Changes, uint64(number))
		}
	}
	for index, partition := range m.Partitions {
		if earlier != nil && partition.equal(earlier.Partitions[index]) {
			continue
		}
		put(index, partition.Primary.Node, partition.Primary.Loop, len(partition.Backups))
		for _, backup := range partition.Backups {
			put(backup.Node, backup.Loop)
		}
		put(len(partition.Learners))
		for _, learner := range partition.Learners {
			put(learner.Node, learner.Loop, int(learner.Since))
		}
	}
	return update
}

// Apply returns the map that follows earlier, which is nil if the update is of a whole map.
func (u *MapUpdate) Apply(earlier *Map) (*Map, error) {
	next := &Map{Label: u.Label, Version: u.Version, Epoch: u.Epoch, Replicas: u.Replicas, Members: u.Members, Failovers: u.Failovers}
	if earlier != nil {
		next.Partitions = slices.Clone(earlier.Partitions)
	}
	rest, sound := u.Changes, earlier == nil || u.Version == earlier.Version+1
	take := func() int {
		number, used := binary.Uvarint(rest)
		sound = sound && used > 0 && number>>32 == 0
		rest = rest[max(used, 0):]
		return int(uint32(number))
	}
	for sound && len(rest) > 0 {
		index, partition := take(), Partition{Primary: Copy{take(), take()}}
		for count := take(); sound && count > 0; count-- {
			partition.Backups = append(partition.Backups, Copy{take(), take()})
		}
		for count := take(); sound && count > 0; count-- {
			partition.Learners = append(partition.Learners, Learner{Copy{take(), take()}, uint32(take())})
		}
		switch {
		case earlier == nil && index == len(next.Partitions):
			next.Partitions = append(next.Partitions, partition)
		case earlier != nil && index < len(next.Partitions):
			next.Partitions[index] = partition
		default:
			sound = false
		}
	}
	if !sound || len(next.Partitions) == 0 {
		return nil, errMalformedMap
	}
	return next, nil
}
