package collective

import (
	"cmp"
	"fmt"
	"slices"
	"unsafe"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective/schedule"
	"github.com/gradwire/gradwire/core/observe/trace"
	"github.com/gradwire/gradwire/core/reduce"
)

// reduction is how the call combines data. One that only copies has a single operand at each node.
func (o *operation) reduction() reduce.Reduction {
	if !kinds[o.call.Kind].reduces {
		return reduce.Reduction{DType: tensor.Uint8, Count: 1}
	}
	return reduce.Reduction{Op: o.call.Op, DType: o.call.Inputs[0].DType, Count: len(o.group.customer.Members)}
}

// scheduled describes the call to package schedule. Members that agree on the descriptor agree on this.
func (o *operation) scheduled() schedule.Call {
	call, rank := &o.call, o.group.customer.Rank
	described := schedule.Call{Kind: kinds[call.Kind].traffic, Root: call.Root, Widening: o.reduction().Widening()}
	switch {
	case call.Kind == AllToAll:
		described.Pair = func(from, to int) int {
			if from == rank {
				return len(call.Inputs[to].Data)
			}
			return len(call.Outputs[from].Data)
		}
	case call.slots() != nil:
		for _, slot := range call.slots() {
			described.Slots = append(described.Slots, len(slot.Data))
		}
	default:
		described.Bytes = call.first().Bytes()
	}
	return described
}

// move runs an agreed call's schedule.
func (o *operation) move(ticket uint64, unserved bool) {
	described := o.scheduled()
	described.Unserved = unserved
	t := o.follow(ticket, described, o.call.Inputs, o.call.Outputs, func() error { return nil })
	if o.call.Kind == AllReduce {
		t.enlistServers(o.group.customer.Members, described.Bytes)
	}
	t.progress(0)
}

// follow makes the call's transfer, after which outcome gives its result.
func (o *operation) follow(ticket uint64, call schedule.Call, inputs, outputs []tensor.Tensor, outcome func() error) *transfer {
	g := o.group
	plan := g.peers.Plan(call)
	served := plan.UsesServers()
	if served {
		g.customer.NeedReducers()
	}
	t := g.newTransfer(ticket, o.call.Priority, plan.ChunkBytes)
	t.reduction = o.reduction()
	t.outputsOverlap = call.Kind == schedule.AllGather && anyOverlap(outputs)
	t.finished = func() {
		delete(g.running, ticket)
		delete(g.agreed, o)
		if served {
			g.customer.ReleaseReducers()
		}
		o.Complete(outcome())
	}
	o.Span.Enter(trace.Transfer)
	o.transfer = t
	g.running[ticket] = t
	g.agreed[o] = struct{}{}
	g.run(t, plan, inputs, outputs)
	return t
}

func anyOverlap(tensors []tensor.Tensor) bool {
	sorted := slices.DeleteFunc(slices.Clone(tensors), func(given tensor.Tensor) bool { return len(given.Data) == 0 })
	start := func(given tensor.Tensor) uintptr { return uintptr(unsafe.Pointer(&given.Data[0])) }
	slices.SortFunc(sorted, func(a, b tensor.Tensor) int { return cmp.Compare(start(a), start(b)) })
	for i := 1; i < len(sorted); i++ {
		if tensor.Overlap(sorted[i-1].Data, sorted[i].Data) {
			return true
		}
	}
	return false
}

// compareSizes ends an all-to-all whose sizes do not pair up. To name a pair, every member gathers everyone's sizes.
func (o *operation) compareSizes(ticket uint64) {
	members, rank := o.group.customer.Members, o.group.customer.Rank
	sizes, rows := make([][]int64, len(members)), make([]tensor.Tensor, len(members))
	call := schedule.Call{Kind: schedule.AllGather, Widening: 1}
	for member := range members {
		sizes[member] = make([]int64, 2*len(members))
		rows[member].Data = tensor.BytesOf(sizes[member])
		call.Slots = append(call.Slots, len(rows[member].Data))
	}
	for member := range members {
		sizes[rank][member] = int64(o.call.Inputs[member].Elements())
		sizes[rank][len(members)+member] = int64(o.call.Outputs[member].Elements())
	}
	o.follow(ticket, call, rows[rank:rank+1], rows, func() error { return errMismatch(o.call.Name, unmatchedSizes(members, sizes)) }).progress(0)
}

// unmatchedSizes takes the elements of each member's inputs, and then of its outputs.
func unmatchedSizes(members []int, sizes [][]int64) string {
	for from := range sizes {
		for to := range sizes {
			if sent, expected := sizes[from][to], sizes[to][len(sizes)+from]; sent != expected {
				return fmt.Sprintf("in alltoall, rank %d sends %d elements to rank %d, which expects %d", members[from], sent, members[to], expected)
			}
		}
	}
	return "the sizes of an alltoall do not pair up"
}
