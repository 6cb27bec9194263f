// Package schedule says who sends what to whom in a collective. Package collective executes it.
//
// Members first agree on a call, in Rounds that depend only on the topology, so that members which made different calls
// still meet. Its data then follows a Plan: the tensors are cut into segments, and each segment climbs or descends a tree.
// Both are pure functions, so nodes need not exchange them.
//
// Invariants:
//   - The nodes' schedules fit together: what one sends, another expects.
//   - Each member's data reaches each result exactly once, and every copy of a result comes from the same folds.
//   - On one host, data is folded in rank order.
//   - A member talks to a few of its host's members, and to a number of hosts that grows with the logarithm of theirs.
//     Only serving hosts and all-to-alls add to that.
package schedule

import "slices"

const (
	// None stands for no node, or for no tensor.
	None = -1
	// MaxShared is the most members that read each other's memory, which takes a link to each of the others.
	MaxShared = 33

	// So few members are quickest if each tells all the others.
	maxDirect = 4
	// A block's members all talk to each other. Where there are other hosts, they need links to spare for those.
	maxBlock, maxBlockAlone = 8, 16
	// A member leads several stripes only while its links to other hosts stay within this many.
	maxHostLinks = 16
)

// Topology is where a group's nodes run. Members are numbered by position, and dedicated servers follow them.
type Topology struct {
	hosts   []host
	places  []place // by member
	order   []int
	servers [][]int // those of each host that has no member

	butterfly butterfly
	// stripes is the most members of a host that share its traffic with other hosts.
	stripes int
	// hostNeighbors is the most members of its own host that one talks to.
	hostNeighbors int
	direct        bool
}

// host has a host's members in rank order, cut into blocks of nearly equal size.
type host [][]int

type place struct{ host, block, index int }

// NewTopology takes the host of each member and of each dedicated server. shared says that the members can read each
// other's memory. A server on a member's host is left out, since it adds no bandwidth.
func NewTopology(members, servers []string, shared bool) *Topology {
	t := &Topology{places: make([]place, len(members))}
	for _, nodes := range groupByHost(slices.Concat(members, servers)) {
		if nodes[0] >= len(members) {
			t.servers = append(t.servers, nodes)
			continue
		}
		nodes = slices.DeleteFunc(nodes, func(node int) bool { return node >= len(members) })
		t.hosts = append(t.hosts, host{nodes})
		t.order = append(t.order, nodes...)
	}
	t.butterfly = newButterfly(len(t.hosts))
	blockSize := maxBlock
	switch {
	case len(t.hosts) > 1:
		t.direct = len(members) <= maxDirect || len(members) == len(t.hosts) && len(t.butterfly.radices) == 1
	case len(members) <= maxDirect || shared && len(members) <= MaxShared:
		t.direct = true
		blockSize = len(members)
	default:
		blockSize = maxBlockAlone
	}
	t.cutBlocks(blockSize)
	return t
}

func groupByHost(hostOf []string) (hosts [][]int) {
	indexes := map[string]int{}
	for node, name := range hostOf {
		index, known := indexes[name]
		if !known {
			index = len(hosts)
			indexes[name] = index
			hosts = append(hosts, nil)
		}
		hosts[index] = append(hosts[index], node)
	}
	return hosts
}

func (t *Topology) cutBlocks(most int) {
	smallest, largest := most, 0
	for h := range t.hosts {
		members := t.hosts[h][0]
		t.hosts[h] = make(host, divideUp(len(members), most))
		for b := range t.hosts[h] {
			part := span{0, len(members)}.part(b, len(t.hosts[h]))
			t.hosts[h][b] = members[part.start:][:part.size]
			smallest, largest = min(smallest, part.size), max(largest, part.size)
			t.hostNeighbors = max(t.hostNeighbors, part.size-1+min(2, len(t.hosts[h])-1))
			for index, member := range t.hosts[h][b] {
				t.places[member] = place{h, b, index}
			}
		}
	}
	// A small host's members lead several stripes each, and have a link for each stripe to every host that theirs talks to.
	const ringLinks = 2
	t.stripes = min(largest, smallest*max(1, maxHostLinks/(t.butterfly.degree()+ringLinks)))
}

func divideUp(dividend, divisor int) int { return (dividend + divisor - 1) / divisor }

// Direct reports whether members agree in one round, in which each tells all the others.
func (t *Topology) Direct() bool { return t.direct }

// OneHost reports whether all the members share a host.
func (t *Topology) OneHost() bool { return len(t.hosts) == 1 }

// Order lists the members in the order in which the rounds merge them. The first is member 0.
func (t *Topology) Order() []int { return t.order }

// leader is the member of a block that folds, and passes on, the segments of a stripe.
func (h host) leader(block, stripe int) int { return h[block][stripe%len(h[block])] }
