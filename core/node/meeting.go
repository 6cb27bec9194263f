package node

import (
	"slices"

	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/observe/trace"
	"github.com/gradwire/gradwire/core/scheduler"
)

// Arrival is a member's part in a meeting at the scheduler. Meetings match by name, then by order.
type Arrival struct {
	Name string
	// Step, Among and Exclusive matter in an elastic group alone. A replacement is awaited only from the Step that it joined at.
	Step uint32
	// Among, if not nil, lists the only nodes that are awaited.
	Among []int
	Share []byte
	// Exclusive keeps replacements from joining, from when the meeting passes until this member calls Resume.
	Exclusive bool
	// LastWait is a barrier's. It calls done once the caller has heard all that the barrier must report.
	LastWait func(done func())
	// Fence, if set, takes the place of a barrier's two fences of links. last tells them apart.
	Fence func(last bool, passed func())
}

// Meeting completes once every member has arrived.
type Meeting struct {
	Request
	// Nodes came, in the members' order, and brought Shares. All of them get the same. A group that is not elastic
	// lists only those that brought something.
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
		c.Node.channel.Send(scheduler.Message{Kind: scheduler.Inquire, Group: c.Group, Text: m.arrival.Name})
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
func (c *Customer) Barrier(arrival Arrival) *Meeting {
	m := &Meeting{arrival: arrival, description: "barrier"}
	fence := arrival.Fence
	if fence == nil {
		fence = c.fenceLinks
	}
	m.passed = func() {
		fence(true, func() {
			if !c.abandoned {
				arrival.LastWait(m.Settle)
			}
		})
	}
	c.Begin(&m.Request, m)
	m.Span.Enter(trace.Queue)
	m.AfterEarlier(func() { fence(false, func() { c.arrive(m) }) })
	return m
}

// A member may exit as soon as the meeting has passed, so the last fence does not mind a broken link.
func (c *Customer) fenceLinks(last bool, passed func()) {
	if last {
		loop.Fence(c.contacted(c.Servers), passed)
	} else {
		c.FenceServers(passed)
	}
}

func (c *Customer) arrive(m *Meeting) {
	a := m.arrival
	m.Span.Enter(trace.Wait)
	m.arrived = true
	c.meetings[a.Name] = append(c.meetings[a.Name], m)
	c.Node.channel.Send(scheduler.Message{Kind: scheduler.Arrive, Group: c.Group, Text: a.Name, Step: a.Step, Nodes: a.Among, Share: a.Share, Exclusive: a.Exclusive})
	c.checkMeetings()
}

// FenceServers calls passed after a round trip to each loop of a server that has been contacted, unless the customer ends first.
// If a link has broken, that server may lack what it was sent. Then passed is not called, and the loss soon fails the customer.
func (c *Customer) FenceServers(passed func()) {
	peers := c.contacted(c.Servers)
	loop.Fence(peers, func() {
		if !c.abandoned && !slices.ContainsFunc(peers, (*loop.Peer).Broken) {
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

func (c *Customer) hear(message scheduler.Message) {
	switch waiting := c.meetings[message.Text]; {
	case message.Kind == scheduler.Disputed && message.Failure != nil:
		c.Fail(message.Failure)
	case message.Kind == scheduler.Opened && c.awaitsMap:
		c.placed()
	case message.Kind == scheduler.Reserved && c.reservation != nil:
		c.reservation.Step = message.Step
		c.reservation.Complete(nil)
	case message.Kind == scheduler.Admitted && c.reservation != nil:
		c.reservation.admission.Complete(nil)
	case len(waiting) == 0 || c.abandoned:
	case message.Kind == scheduler.Awaited:
		waiting[0].awaited = message.Nodes
	case message.Kind == scheduler.Passed && len(message.Nodes) == len(message.Shares):
		c.meetings[message.Text] = waiting[1:]
		if len(waiting) == 1 {
			delete(c.meetings, message.Text)
		}
		waiting[0].arrived = false
		waiting[0].Nodes, waiting[0].Shares = message.Nodes, message.Shares
		waiting[0].passed()
	}
}

// Reservation holds the scheduler's meetings from Step on for a replacement, until it calls Admit.
type Reservation struct {
	Request
	Step      uint32
	admission Request
}

// Reserve is called once, by a replacement.
func (c *Customer) Reserve() *Reservation {
	c.reservation = new(Reservation)
	c.Begin(&c.reservation.Request, plainOperation("join"))
	c.Node.channel.Send(scheduler.Message{Kind: scheduler.Reserve, Group: c.Group})
	return c.reservation
}

// Admit has the scheduler count this replacement from a step. The request completes once no member excludes it.
func (c *Customer) Admit(from uint32) *Request {
	c.Begin(&c.reservation.admission, plainOperation("join"))
	c.Node.channel.Send(scheduler.Message{Kind: scheduler.Admit, Group: c.Group, Step: from})
	return &c.reservation.admission
}

// Resume ends this member's part in an exclusive meeting.
func (c *Customer) Resume() {
	if !c.abandoned {
		c.Node.channel.Send(scheduler.Message{Kind: scheduler.Resume, Group: c.Group})
	}
}
