package collective

import (
	"slices"

	"github.com/gradwire/gradwire/core/base/ids"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective/schedule"
	"github.com/gradwire/gradwire/core/observe/trace"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/wire"
)

// enlistServers describes an all-reduce to each dedicated server that this node will send to.
func (t *transfer) enlistServers(members []int, bytes int) {
	frame := wire.Frame{Header: t.header}
	frame.Kind = kindEnlist
	for node, way := range t.routes {
		if node < t.lane.site.Node.Roster.Workers {
			continue
		}
		if frame.Meta == nil {
			frame.Meta = wire.Fields(nil).Int(int(t.reduction.Op)).Int(int(t.reduction.DType)).Int(bytes)
			frame.Payload = ids.List(members).Append(nil)
		}
		way.peer.Post(&frame)
	}
}

// enlist starts a dedicated server's part. Every node that sends to the server enlists it, and all but the first are
// ignored. None can come after the reduction has ended, since each precedes data that the reduction needs.
func (g *Group) enlist(frame *wire.Frame) error {
	if g.running[frame.Ticket] != nil {
		return nil
	}
	reader, ticket := wire.Read(frame.Meta), frame.Ticket
	members, err := ids.Parse(frame.Payload)
	op, dtype, bytes := reduce.Op(reader.Int(255)), tensor.DType(reader.Int(255)), reader.Int(tensor.MaxBytes)
	if err != nil || len(members) < 2 || slices.Max(members) >= g.node.Roster.Workers ||
		reader.Err() != nil || reduce.Check(op, dtype) != nil || bytes%dtype.Size() != 0 || g.node.ID < g.node.Roster.Workers {
		return wire.Malformed("an all-reduce was described badly, or to a worker")
	}
	if g.peers == nil {
		g.peers = newPeers(g.node, members, g.node.Roster.Servers)
	}
	reduction := reduce.Reduction{Op: op, DType: dtype, Count: len(members)}
	plan := g.peers.Plan(schedule.Call{Kind: schedule.AllReduce, Bytes: bytes, Widening: reduction.Widening()})
	t := g.newTransfer(ticket, frame.Priority, plan.ChunkBytes)
	t.reduction = reduction
	t.span = g.node.Trace.Begin(trace.Calls, "", kinds[AllReduce].name).Bytes(bytes)
	t.finished = func() { delete(g.running, ticket) }
	g.running[ticket] = t
	g.run(t, plan, nil, nil)
	t.progress(0)
	return nil
}
