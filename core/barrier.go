package core

import (
	"github.com/gradwire/gradwire/core/cluster"
	"github.com/gradwire/gradwire/core/engine"
)

// barrier meets at the scheduler, between two fences to the servers. After the first they have this worker's
// pushes. After the second this worker has what they had to say of everyone's, such as a mismatch.
type barrier struct {
	Request
	awaited []int
}

func (b *barrier) Describe() string { return "barrier" }

func (b *barrier) Awaited() []int {
	if c := b.customer; c.barrier == b {
		c.Node.channel.Send(cluster.Message{Kind: cluster.Inquire, Group: c.Group})
	}
	return b.awaited
}

// Barrier completes after this customer's earlier requests, once every member has called it.
func (c *Customer) Barrier() *Request {
	b := new(barrier)
	c.Begin(&b.Request, b)
	b.AfterEarlier(func() {
		c.FenceServers(func() {
			c.barrier = b
			c.Node.channel.Send(cluster.Message{Kind: cluster.Arrive, Group: c.Group})
			c.checkBarrier()
		})
	})
	return &b.Request
}

// FenceServers calls passed after a round trip to each server that has been contacted, unless the customer ends first.
func (c *Customer) FenceServers(passed func()) {
	engine.Fence(c.contacted(c.Servers), func() {
		if !c.abandoned {
			passed()
		}
	})
}

// Settle completes a request that ends a series of calls, with any failure among them that went unreported.
func (r *Request) Settle() { r.Complete(r.customer.unreported()) }

func (c *Customer) checkBarrier() {
	for member := 0; c.barrier != nil && !c.abandoned && member < len(c.Members); member++ {
		if departure := c.Departure(member); departure != nil {
			c.Stranded(c.barrier, departure)
		}
	}
}

func (c *Customer) hear(message cluster.Message) {
	b := c.barrier
	switch {
	case message.Kind == cluster.Disputed && message.Failure != nil:
		c.Fail(message.Failure)
	case message.Kind == cluster.Awaited && b != nil:
		b.awaited = message.Nodes
	case message.Kind == cluster.Passed && b != nil:
		c.barrier = nil
		c.FenceServers(b.Settle)
	}
}
