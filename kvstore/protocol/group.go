package protocol

import (
	"math"
	"slices"
)

// Messages about a whole group. Each goes to one loop of one server.

// GroupSpec is what a server must know of a store. Members and Servers are node IDs.
type GroupSpec struct {
	Members, Servers              []int
	CustomerID                    int64
	Deterministic, Async, Elastic bool
	// Staleness is negative if it is unbounded.
	Staleness int
}

// Greet comes before a member's other messages to a loop.
type Greet struct {
	GroupSpec
	// Incarnation counts the processes that had the member's rank before this one.
	Incarnation int
}

func (m *Greet) code(c *codec) {
	c.nodes(&m.Members, (*codec).data)
	// Servers that are not the members are the job's dedicated ones, which are one range.
	membersServe := slices.Equal(m.Servers, m.Members)
	c.flag(&membersServe)
	if membersServe {
		m.Servers = m.Members
	} else {
		c.nodes(&m.Servers, (*codec).bytes)
	}
	number(c, &m.CustomerID)
	c.flag(&m.Deterministic)
	c.flag(&m.Async)
	c.flag(&m.Elastic)
	staleness := int32(min(m.Staleness, math.MaxInt32))
	c.signed(&staleness)
	m.Staleness = int(staleness)
	number(c, &m.Incarnation)
}

// EndStep says that the member will begin no more pushes before Step.
type EndStep struct{ Step uint32 }

func (m *EndStep) code(c *codec) { number(c, &m.Step) }

// Reserve says that a replacement is about to join. The reply is Reserved.
type Reserve struct{}

func (*Reserve) code(*codec) {}

// Reserved names a step that has not begun, and that now cannot end without the replacement.
type Reserved struct{ Step uint32 }

func (m *Reserved) code(c *codec) { number(c, &m.Step) }

// Admit makes a replacement a member from Step on.
type Admit struct{ Step uint32 }

func (m *Admit) code(c *codec) { number(c, &m.Step) }

// Command is for a server's program. The reply is Done, with the program's answer.
type Command struct {
	Head int32
	Data []byte
}

func (m *Command) code(c *codec) {
	c.signed(&m.Head)
	c.data(&m.Data)
}

// Failure says that the store cannot go on. It may travel either way.
type Failure struct{ Cause error }

func (m *Failure) code(c *codec) { c.cause(&m.Cause) }

// Done is the reply to a request that has no other kind of reply, or that was refused.
type Done struct {
	Refusal error
	Data    []byte
}

func (m *Done) code(c *codec) {
	c.failure(&m.Refusal)
	c.data(&m.Data)
}
