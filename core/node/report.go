package node

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/scheduler/control"
)

const (
	maxReportedName  = 200
	maxReportedNodes = 16
	// maxExaminedRounds bounds how long a report holds the lock.
	maxExaminedRounds = 4096
)

// answerPoll tells a surveyor, through the scheduler, what this node is doing.
func (n *Node) answerPoll(poll *scheduler.Poll) {
	if poll == nil || poll.Limit < 1 || n.Loop.Closed() {
		return
	}
	now, a, stats := time.Now(), &n.activity, n.Stats()
	report := &scheduler.Report{
		BytesSent: stats.BytesSent, BytesReceived: stats.BytesReceived, StoredBytes: stats.StoredBytes, PendingRequests: a.pending,
		Readers: stats.Readers, ReaderBytesSent: stats.ReaderBytesSent,
		Rounds:   abridge(n.openRounds(maxExaminedRounds), poll.Limit),
		Requests: abridge(n.pendingRequests(now, poll.Limit), poll.Limit), Delays: a.recentDelays(poll.Limit), Metrics: n.metricsAddress,
	}
	if len(a.history) > 0 {
		then := a.history[max(len(a.history)-rateTicks, 0)]
		seconds := max(now.Sub(then.at), tickInterval).Seconds()
		report.SentPerSecond = float64(report.BytesSent-then.sent) / seconds
		report.ReceivedPerSecond = float64(report.BytesReceived-then.received) / seconds
		report.RequestsPerSecond = float64(a.begun-then.requests) / seconds
	}
	n.channel.Send(scheduler.Message{Kind: scheduler.Reported, Poll: poll, Report: report})
}

// ControlTraffic is what the node has exchanged with the scheduler. It takes the lock itself.
func (n *Node) ControlTraffic() (traffic control.Traffic) {
	n.Loop.Do(func() {
		if channel, real := n.channel.(*control.Connection); real {
			traffic = channel.Traffic()
		}
	})
	return traffic
}

// pendingRequests lists the oldest of each customer's.
func (n *Node) pendingRequests(now time.Time, limit int) (waits []scheduler.Wait) {
	for _, c := range n.customers {
		for request, count := c.oldest, 0; request != nil && count < limit && !c.abandoned; request, count = request.younger, count+1 {
			awaited, late := request.observe()
			waits = append(waits, scheduler.Wait{
				What: request.operation.Describe(), In: c.Label, Seconds: now.Sub(request.begun).Seconds(), Awaiting: awaited, Late: late,
			})
		}
	}
	return waits
}

// abridge keeps the longest waits, and bounds the size of each. No list that it returns is nil.
func abridge(waits []scheduler.Wait, limit int) []scheduler.Wait {
	slices.SortStableFunc(waits, func(a, b scheduler.Wait) int { return cmp.Compare(b.Seconds, a.Seconds) })
	kept := []scheduler.Wait{}
	for _, wait := range waits[:min(len(waits), limit)] {
		listed := min(len(wait.Awaiting), maxReportedNodes)
		wait.More = len(wait.Awaiting) - listed
		wait.Awaiting = append([]int{}, wait.Awaiting[:listed]...)
		wait.What, wait.In = shorten(wait.What), shorten(wait.In)
		kept = append(kept, wait)
	}
	return kept
}

// shorten cuts out the middle, since long names tend to differ at their ends.
func shorten(name string) string {
	if len(name) <= maxReportedName {
		return name
	}
	return strings.ToValidUTF8(name[:maxReportedName/2]+"..."+name[len(name)-maxReportedName/2:], "")
}

// recentDelays sums the history, and keeps the longest.
func (a *activity) recentDelays(limit int) map[int]float64 {
	delays := map[int]float64{}
	for _, taken := range a.history {
		for node, seconds := range taken.delays {
			delays[node] += seconds
		}
	}
	nodes := slices.SortedFunc(maps.Keys(delays), func(a, b int) int { return cmp.Compare(delays[b], delays[a]) })
	for _, node := range nodes[min(len(nodes), limit):] {
		delete(delays, node)
	}
	return delays
}
