package survey

import (
	"cmp"
	"maps"
	"slices"

	"github.com/gradwire/gradwire/core/cluster"
)

const (
	// leastDelaySeconds is more than one sample can put on a rank.
	leastDelaySeconds = 0.5
	// A wait for data or an answer is ordinary until it has lasted stalledSeconds.
	stalledSeconds = 1
	maxWaiting     = 64
)

// Slowest is the worker that the job has lately waited for most.
type Slowest struct {
	Rank int `json:"rank"`
	// Seconds is the longest that any one node has waited for it.
	Seconds float64 `json:"seconds"`
}

// slowest is nil if nobody has been waited for to speak of.
func slowest(nodes []Node) *Slowest {
	total, longest := make([]float64, len(nodes)), make([]float64, len(nodes))
	for _, node := range nodes {
		if node.Report == nil {
			continue
		}
		for rank, seconds := range node.Report.Delays {
			if rank >= 0 && rank < len(nodes) && nodes[rank].Polled() {
				total[rank] += seconds
				longest[rank] = max(longest[rank], seconds)
			}
		}
	}
	var found *Slowest
	for rank := range nodes {
		if longest[rank] >= leastDelaySeconds && (found == nil || total[rank] > total[found.Rank]) {
			found = &Slowest{rank, longest[rank]}
		}
	}
	return found
}

// waiting merges the nodes' views of each key and call, longest wait first.
func waiting(nodes []Node) []cluster.Wait {
	var waits []cluster.Wait
	for _, node := range nodes {
		if node.Report != nil {
			waits = append(append(waits, node.Report.Rounds...), node.Report.Requests...)
		}
	}
	// While a worker is late, a server that answers surveys is only passing its lateness on.
	anyLate := slices.ContainsFunc(waits, func(wait cluster.Wait) bool { return wait.Late })
	unheard := func(id int) bool { return id >= 0 && id < len(nodes) && nodes[id].Report == nil }
	merged := map[[2]string]cluster.Wait{}
	for _, wait := range waits {
		if !wait.Late && !slices.ContainsFunc(wait.Awaiting, unheard) && (anyLate || wait.Seconds < stalledSeconds) {
			continue
		}
		name := [2]string{wait.In, wait.What}
		other := merged[name]
		wait.Seconds, wait.More, wait.Late = max(wait.Seconds, other.Seconds), max(wait.More, other.More), wait.Late || other.Late
		wait.Awaiting = append(append([]int{}, wait.Awaiting...), other.Awaiting...)
		slices.Sort(wait.Awaiting)
		wait.Awaiting = slices.Compact(wait.Awaiting)
		merged[name] = wait
	}
	waits = slices.AppendSeq([]cluster.Wait{}, maps.Values(merged))
	slices.SortFunc(waits, func(a, b cluster.Wait) int {
		return cmp.Or(cmp.Compare(b.Seconds, a.Seconds), cmp.Compare(a.In, b.In), cmp.Compare(a.What, b.What))
	})
	return waits[:min(len(waits), maxWaiting)]
}
