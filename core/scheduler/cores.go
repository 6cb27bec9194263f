package scheduler

import (
	"math/bits"
	"strings"
)

// MaxDefaultLoops bounds the loops of a node that does not choose their number.
const MaxDefaultLoops = 8

// Cores says where a node may run.
type Cores struct {
	// Machine is equal for the nodes of one kernel, whatever their namespaces.
	Machine string `json:"machine,omitempty"`
	// Affinity has a hexadecimal digit for each 4 cores, from core 0 up.
	Affinity string `json:"affinity,omitempty"`
	// Quota is how many cores' time the node's cgroup allows, or 0 for no limit.
	// Cgroup is equal for the nodes of a machine that share that quota.
	Quota  float64 `json:"quota,omitempty"`
	Cgroup string  `json:"cgroup,omitempty"`
}

// commonCores counts the cores that are in both of two affinities.
func commonCores(a, b string) (count int) {
	for i := range min(len(a), len(b)) {
		count += bits.OnesCount(uint(strings.IndexByte(hexDigits, a[i]) & strings.IndexByte(hexDigits, b[i])))
	}
	return count
}

const hexDigits = "0123456789abcdef"

// byMachine lists the nodes of each machine.
func byMachine(cores []Cores) map[string][]int {
	machines := map[string][]int{}
	for node := range cores {
		machines[cores[node].Machine] = append(machines[cores[node].Machine], node)
	}
	return machines
}

// shareCores fixes a node's Share and Loops, once, so that every node has the same numbers for it.
// The node divides its cores with each node that may run on any of them, and its quota with each in its cgroup.
func (r *Roster) shareCores(node int, cores []Cores, onMachine []int) {
	own, ours := &r.Contacts[node], &cores[node]
	rivals, inCgroup := 1, 1
	for _, other := range onMachine {
		theirs := &cores[other]
		if other == node {
			continue
		}
		if commonCores(ours.Affinity, theirs.Affinity) > 0 {
			rivals++
		}
		if theirs.Cgroup == ours.Cgroup {
			inCgroup++
		}
	}
	own.Share = commonCores(ours.Affinity, ours.Affinity) / rivals
	if ours.Quota > 0 {
		own.Share = min(own.Share, int(ours.Quota)/inCgroup)
	}
	switch {
	case own.Loops > 0:
	case len(r.Contacts) == 1:
		own.Loops = 1
	default:
		own.Loops = min(max(own.Share, 1), MaxDefaultLoops)
	}
}
