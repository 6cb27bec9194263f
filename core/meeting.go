package core

import (
	"github.com/gradwire/gradwire/core/cluster"
	"github.com/gradwire/gradwire/core/engine"
	"github.com/gradwire/gradwire/core/trace"
)

// Arrival is a member's part in a meeting at the scheduler. Meetings match by name, then by order.
type Arrival struct {
	Name string
	// The rest matters in an elastic group alone. A replacement is awaited only from the Step that it joined at.
	Step uint32
	// Among, if not nil, lists the only nodes that are awaited.
	Among []int
	Share []byte
}

// Meeting completes once every member has arrived.
type Meeting struct {
	Request
	// Nodes came, in the members' order, and brought Shares. All of them get the same. Only an elastic group has these.
	Nodes  []int
	Shares [][]byte

	arrival     Arrival
	description string
	arrived     bool
	awaited     []int
	passed      func()
}

// Describe implements Operation.
func (m *Meeting) Describe() string { return m.description }

// Awaited implements Operation.
func (m *Meeting) Awaited() []int {
	if c := m.customer; m.arrived {
		c.Node.channel.Send(cluster.Message{Kind: cluster.Inquire, Group: c.Group, Text: m.arrival.Name})
	}
	return m.awaited
}

// Meet arrives at once. The arrival must have a name.
func (c *Customer) Meet(description string, arrival Arrival) *Meeting {
	m := &Meeting{arrival: arrival, description: description}
	m.passed = func() { m.Complete(nil) }
	c.Begin(&m.Request, m)
	c.arrive(m)
	return m
}

// Barrier completes after this customer's earlier requests, once every member has called it.
//
// It meets between two fences to the servers. After the first they have this worker's pushes.
// After the second this worker has what they had to say of everyone's, such as a mismatch.
func (c *Customer) Barrier(step uint32, among []int) *Meeting {
	m := &Meeting{arrival: Arrival{Step: step, Among: among}, description: "barrier"}
	m.passed = func() { c.FenceServers(m.Settle) }
	c.Begin(&m.Request, m)
	m.Span.Enter(trace.Queue)
	m.AfterEarlier(func() { c.FenceServers(func() { c.arrive(m) }) })
	return m
}

func (c *Customer) arrive(m *Meeting) {
	a := m.arrival
	m.Span.Enter(trace.Wait)
	m.arrived, c.meetings[a.Name] = true, append(c.meetings[a.Name], m)
	c.Node.channel.Send(cluster.Message{Kind: cluster.Arrive, Group: c.Group, Text: a.Name, Step: a.Step, Nodes: a.Among, Share: a.Share})
	c.checkMeetings()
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

func (c *Customer) checkMeetings() {
	for _, waiting := range c.meetings {
		for member := 0; !c.Elastic && !c.abandoned && member < len(c.Members); member++ {
			if departure := c.Departure(member); departure != nil {
				c.Stranded(waiting[0], departure)
			}
		}
	}
}

func (c *Customer) hear(message cluster.Message) {
	switch waiting := c.meetings[message.Text]; {
	case message.Kind == cluster.Disputed && message.Failure != nil:
		c.Fail(message.Failure)
	case message.Kind == cluster.Reserved && c.reservation != nil:
		c.reservation.Step = message.Step
		c.reservation.Complete(nil)
	case len(waiting) == 0 || c.abandoned:
	case message.Kind == cluster.Awaited:
		waiting[0].awaited = message.Nodes
	case message.Kind == cluster.Passed && len(message.Nodes) == len(message.Shares):
		if c.meetings[message.Text] = waiting[1:]; len(waiting) == 1 {
			delete(c.meetings, message.Text)
		}
		waiting[0].arrived, waiting[0].Nodes, waiting[0].Shares = false, message.Nodes, message.Shares
		waiting[0].passed()
	}
}

// Reservation holds the scheduler's meetings from Step on for a replacement, until it calls Admit.
type Reservation struct {
	Request
	Step uint32
}

// Reserve is called once, by a replacement.
func (c *Customer) Reserve() *Reservation {
	c.reservation = new(Reservation)
	c.Begin(&c.reservation.Request, step("join"))
	c.Node.channel.Send(cluster.Message{Kind: cluster.Reserve, Group: c.Group})
	return c.reservation
}

// Admit has the scheduler count this replacement from a step.
func (c *Customer) Admit(step uint32) {
	c.Node.channel.Send(cluster.Message{Kind: cluster.Admit, Group: c.Group, Step: step})
}
