package core

import (
	"fmt"

	"github.com/gradwire/gradwire/core/trace"
)

// startTrace gives a replacement a process of its own in the timeline, apart from the one that it replaces.
func (n *Node) startTrace(job []byte) {
	if n.Trace == nil {
		return
	}
	incarnation, name := n.Roster.Contacts[n.ID].Incarnation, n.Roster.Describe(n.ID)
	if incarnation > 0 {
		name += fmt.Sprintf(", replacement %d", incarnation)
	}
	n.Trace.Start(trace.Identity{Job: job, Process: 1 + n.ID + incarnation*len(n.Roster.Contacts), Name: name})
}
