package survey

import (
	"cmp"
	"maps"
	"slices"

	"github.com/gradwire/gradwire/core/scheduler"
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

// slowest is nil unless some worker has been waited for at least leastDelaySeconds.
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
func waiting(nodes []Node) []scheduler.Wait {
	var waits []scheduler.Wait
	for _, node := range nodes {
		if node.Report != nil {
			waits = append(append(waits, node.Report.Rounds...), node.Report.Requests...)
		}
	}
	// A wait for data is left out while any worker is late, since it is then most likely a result of that.
	// It stays in if the node that owes the data did not answer the survey.
	anyLate := slices.ContainsFunc(waits, func(wait scheduler.Wait) bool { return wait.Late })
	unheard := func(id int) bool { return id >= 0 && id < len(nodes) && nodes[id].Report == nil }
	merged := map[[2]string]scheduler.Wait{}
	for _, wait := range waits {
		if !wait.Late && !slices.ContainsFunc(wait.Awaiting, unheard) && (anyLate || wait.Seconds < stalledSeconds) {
			continue
		}
		name := [2]string{wait.In, wait.What}
		other := merged[name]
		wait.Seconds = max(wait.Seconds, other.Seconds)
		wait.More = max(wait.More, other.More)
		wait.Late = wait.Late || other.Late
		wait.Awaiting = append(append([]int{}, wait.Awaiting...), other.Awaiting...)
		slices.Sort(wait.Awaiting)
		wait.Awaiting = slices.Compact(wait.Awaiting)
		merged[name] = wait
	}
	waits = slices.AppendSeq([]scheduler.Wait{}, maps.Values(merged))
	slices.SortFunc(waits, func(a, b scheduler.Wait) int {
		return cmp.Or(cmp.Compare(b.Seconds, a.Seconds), cmp.Compare(a.In, b.In), cmp.Compare(a.What, b.What))
	})
	return waits[:min(len(waits), maxWaiting)]
}
