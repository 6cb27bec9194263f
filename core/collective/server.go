package collective

import (
	"slices"

	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/trace"
	"github.com/gradwire/gradwire/core/wire"
)

// topologyOf is computed once: a group's nodes do not move.
func (g *Group) topologyOf(members []int) topology {
	if g.topology.members == nil {
		roster := g.node.Roster
		var servers []int
		for node := roster.Workers; node < len(roster.Contacts); node++ {
			servers = append(servers, node)
		}
		g.topology = newTopology(members, servers, func(node int) string { return roster.Contacts[node].HostID })
		for _, host := range g.topology.workerHosts {
			if slices.Contains(host, g.node.ID) {
				g.localMembers = len(host)
			}
		}
	}
	return g.topology
}

func (g *Group) plan(where topology, merge bool) []tree {
	cached := &g.unmergedPlan
	if merge {
		cached = &g.mergedPlan
	}
	if *cached == nil {
		*cached = where.plan(g.node.ID, merge)
	}
	return *cached
}

// enlistServers describes an all-reduce to each dedicated server that this node will send to.
func (r *reduction) enlistServers(members []int, bytes int) {
	for node, way := range r.routes {
		if node >= r.group.node.Roster.Workers {
			frame := wire.Frame{Header: r.group.header(kindEnlist, r.ticket)}
			frame.Priority, frame.Meta = r.priority, wire.Fields(nil).Ints(members).Int(int(r.op)).Int(int(r.dtype)).Int(bytes)
			way.peer.Post(&frame)
		}
	}
}

// enlist starts a dedicated server's part. Each child's description precedes its data, so none comes after the end.
func (g *Group) enlist(frame *wire.Frame) error {
	if g.running[frame.Ticket] != nil {
		return nil
	}
	reader := wire.Read(frame.Meta)
	members := reader.Ints(g.node.Roster.Workers - 1)
	op, dtype, bytes := reduce.Op(reader.Int(255)), tensor.DType(reader.Int(255)), reader.Int(tensor.MaxBytes)
	if reader.Err() != nil || reduce.Check(op, dtype) != nil || len(members) < 2 || bytes%dtype.Size() != 0 || g.node.ID < g.node.Roster.Workers {
		return wire.Malformed("an all-reduce was described badly, or to a worker")
	}
	r := &reduction{
		group: g, ticket: frame.Ticket, op: op, dtype: dtype, members: len(members), priority: frame.Priority,
		routes: map[int]*route{}, finished: func() {}, span: g.node.Trace.Begin(trace.Calls, "", kinds[AllReduce].name).Bytes(bytes),
	}
	r.divide(g.topologyOf(members), bytes, nil, nil)
	g.running[r.ticket] = r
	r.progress(0)
	return nil
}
