package node

import (
	"fmt"

	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/observe/trace"
	"github.com/gradwire/gradwire/core/scheduler"
)

// startTrace gives a replacement a process of its own in the timeline, apart from the one that it replaces.
func (n *Node) startTrace(job []byte, id int, roster *scheduler.Roster) {
	if n.Trace == nil {
		return
	}
	incarnation, name := roster.Contacts[id].Incarnation, roster.Describe(id)
	if incarnation > 0 {
		name += fmt.Sprintf(", replacement %d", incarnation)
	}
	n.Trace.Start(trace.Identity{Job: job, Process: 1 + id + incarnation*config.MaxNodes, Name: name})
}
