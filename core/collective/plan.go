package collective

import "slices"

const noParent = -1

// tree is one node's place in the reduction of one segment of a tensor.
type tree struct {
	// weight is the segment's share of the tensor.
	weight int
	// parent is where this node sends what it has. It is noParent for the segment's owner.
	parent int
	// sources are folded in this order. A member is among its own. A node with none has no part in the segment.
	sources []source
}

type source struct {
	node int
	// merged marks a partial result of several members, which is of the accumulator's type.
	merged bool
}

// topology is where a group's nodes run. Its plans are a pure function of it, so every node computes the same.
type topology struct {
	members []int
	// The members on each host, and the dedicated servers on each host that has no member.
	workerHosts, serverHosts [][]int
}

func newTopology(members, servers []int, hostOf func(node int) string) topology {
	t, places := topology{members: members}, map[string]int{}
	var hosts [][]int
	place := func(node int) {
		if _, known := places[hostOf(node)]; !known {
			places[hostOf(node)], hosts = len(hosts), append(hosts, nil)
		}
		hosts[places[hostOf(node)]] = append(hosts[places[hostOf(node)]], node)
	}
	for _, member := range members {
		place(member)
	}
	workerHosts := len(hosts)
	for _, server := range servers {
		if index, known := places[hostOf(server)]; !known || index >= workerHosts {
			place(server)
		}
	}
	t.workerHosts, t.serverHosts = hosts[:workerHosts], hosts[workerHosts:]
	return t
}

// weights balance the links of the n worker hosts and the k server hosts, as BytePS does.
// A server host takes 2(n-1)/D of the bytes and a worker host (n-k)/D, where D = n² + kn - 2k.
func (t topology) weights() (workerHost, serverHost int) {
	n, k := len(t.workerHosts), len(t.serverHosts)
	if n == 1 {
		return 1, 0
	}
	return max(0, n-k), 2 * (n - 1)
}

// plan is a node's trees for an all-reduce. Each host's share is cut into stripes, and each stripe has a leader on
// every worker host. If merge is set, that leader folds its host's data first, so the host's link carries it once.
func (t topology) plan(self int, merge bool) (trees []tree) {
	workerWeight, serverWeight := t.weights()
	stripes := 0
	for _, host := range slices.Concat(t.workerHosts, t.serverHosts[:len(t.serverHosts)*min(1, serverWeight)]) {
		stripes = max(stripes, len(host))
	}
	for index, host := range slices.Concat(t.workerHosts, t.serverHosts) {
		weight := workerWeight
		if index >= len(t.workerHosts) {
			weight = serverWeight
		}
		for stripe := 0; stripe < stripes && weight > 0; stripe++ {
			place := t.place(self, host[stripe%len(host)], stripe, merge)
			place.weight = weight
			trees = append(trees, place)
		}
	}
	return trees
}

func (t topology) place(self, owner, stripe int, merge bool) tree {
	if !merge {
		return star(self, owner, t.members)
	}
	place := tree{parent: noParent}
	for _, host := range t.workerHosts {
		leader := host[stripe%len(host)]
		if slices.Contains(host, owner) {
			leader = owner
		}
		switch {
		case self == owner && leader == owner:
			place.sources = append(place.sources, star(self, owner, host).sources...)
		case self == owner:
			place.sources = append(place.sources, source{leader, len(host) > 1})
		case slices.Contains(host, self):
			if place = star(self, leader, host); self == leader {
				place.parent = owner
			}
		}
	}
	return place
}

// star has every one of members send straight to owner.
func star(self, owner int, members []int) tree {
	if self != owner {
		if !slices.Contains(members, self) {
			return tree{parent: noParent}
		}
		return tree{parent: owner, sources: []source{{node: self}}}
	}
	place := tree{parent: noParent}
	for _, member := range members {
		place.sources = append(place.sources, source{node: member})
	}
	return place
}
