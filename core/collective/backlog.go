package collective

import (
	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/wire"
)

// hold copies a node's frame until this member catches up. A node that is too far ahead fails the group.
func (g *Group) hold(node int, frame *wire.Frame) wire.Waiting {
	backlog := g.backlogs[node]
	if backlog == nil {
		backlog = &wire.Backlog{}
		g.backlogs[node] = backlog
	}
	held := backlog.Hold(frame)
	if limit := core.ServiceOf[*Service](g.node).MaxBacklogBytes; backlog.Bytes > limit && !g.overrun {
		g.overrun = true
		roster := g.node.Roster
		cause := status.Errorf(status.Resource, "%s holds more than the limit of %d bytes for collectives and messages that %s has begun "+
			"and it has not; wait for earlier calls before starting more", roster.Name(g.node.ID), limit, roster.Name(node))
		// The caller is in the middle of changing the group.
		g.node.Engine.Defer(func() { g.fail(cause) })
	}
	return held
}
