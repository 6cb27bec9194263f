package survey

import "github.com/gradwire/gradwire/core/scheduler"

// Store is where a replicated store's copies are.
type Store struct {
	Label string `json:"label"`
	// Replicas is how many copies each partition should have, and Copies the fewest that any has in sync.
	Replicas   int         `json:"replicas"`
	Copies     int         `json:"copies"`
	Epoch      uint32      `json:"epoch"`
	Failovers  int         `json:"failovers"`
	Partitions []Partition `json:"partitions"`
}

// Partition has node IDs. No list is nil.
type Partition struct {
	Primary  int   `json:"primary"`
	Backups  []int `json:"backups"`
	Learners []int `json:"learners"`
}

func storeOf(m *scheduler.Map) Store {
	store := Store{Label: m.Label, Replicas: m.Replicas, Copies: m.Replicas, Epoch: m.Epoch, Failovers: m.Failovers}
	for _, partition := range m.Partitions {
		var nodes []int
		for _, held := range partition.Copies() {
			nodes = append(nodes, held.Node)
		}
		inSync := 1 + len(partition.Backups)
		store.Copies = min(store.Copies, inSync)
		store.Partitions = append(store.Partitions, Partition{nodes[0], nodes[1:inSync], nodes[inSync:]})
	}
	return store
}
