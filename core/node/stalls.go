package node

import (
	"maps"
	"slices"
	"time"

	"github.com/gradwire/gradwire/core/scheduler"
)

// leastMargin is the time that dropping a worker, and finishing the step without it, is given before calls time out.
const leastMargin = 2 * time.Second

// tick holds requests and steps to their deadlines.
func (n *Node) tick(now time.Time) {
	a := &n.activity
	if a.calls != a.callsAtTick || a.busyAt.IsZero() || n.inCall() {
		a.busyAt = now
	}
	a.callsAtTick = a.calls
	for _, group := range slices.Sorted(maps.Keys(n.customers)) {
		if c := n.customers[group]; c != nil {
			c.tick(now)
			c.reportStall(now)
		}
	}
}

// inCall reports whether anything waits for a pending request. A program may hang after it has begun one.
func (n *Node) inCall() bool {
	for _, c := range n.customers {
		for request := c.oldest; request != nil; request = request.younger {
			if request.awaited.Load() || len(request.watchers) > 0 {
				return true
			}
		}
	}
	return false
}

// stepTimeout is by default as late as is safe, so that only a job that was about to fail drops a worker.
func (c *Customer) stepTimeout() time.Duration {
	if given := c.Node.Config.StepTimeout; given > 0 {
		return given
	}
	return max(c.timeout/2, c.timeout-max(c.timeout/10, leastMargin))
}

// reportStall tells the scheduler when a member of an elastic group has waited for the step timeout, or has made no
// call for as long, and when that ends. The scheduler drops the idle for the sake of the waiting.
func (c *Customer) reportStall(now time.Time) {
	if !c.Elastic || !c.announced || c.abandoned {
		return
	}
	var stall scheduler.Stall
	switch limit := c.stepTimeout(); {
	case c.closing != nil:
	// A worker may hang well after the others began to wait, and must still be dropped before they time out.
	case now.Sub(c.Node.activity.busyAt) >= max(min(limit, c.timeout/2), tickInterval):
		stall = scheduler.Idle
	case c.oldest != nil && now.Sub(c.oldest.begun) >= limit:
		stall = scheduler.Waiting
	}
	if stall != c.stall {
		c.stall = stall
		c.Node.channel.Send(scheduler.Message{Kind: scheduler.Stalled, Group: c.Group, Text: string(stall)})
	}
}
