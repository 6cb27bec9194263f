package collective

import (
	"slices"
	"strconv"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective/schedule"
	"github.com/gradwire/gradwire/core/observe/trace"
	"github.com/gradwire/gradwire/core/reduce"
)

// Kind is a collective operation. The values are those of gradwire.h and of the wire.
type Kind uint8

// The kinds. gradwire.h gives each one's inputs and outputs.
const (
	barrier Kind = iota
	AllReduce
	Broadcast
	AllGather
	Reduce
	ReduceScatter
	Gather
	Scatter
	AllToAll
	Send
	Receive
	StandIn
	kindCount
)

const (
	// MaxNameBytes bounds a call's name.
	MaxNameBytes = 1024
	// AnySource, as the Root of a Receive, takes a message from any member.
	AnySource = -1
	// maxUnevenMembers lets a merged offer list two members' sizes for each member.
	maxUnevenMembers = 2048
)

// An arity says how many tensors a member passes.
type arity uint8

const (
	none arity = iota
	one
	oneAtRoot
	each // one for each member
	eachAtRoot
)

func (s arity) count(members int, isRoot bool) int {
	switch {
	case s == one, s == oneAtRoot && isRoot:
		return 1
	case s == each, s == eachAtRoot && isRoot:
		return members
	}
	return 0
}

var kinds = [kindCount]struct {
	name            string
	traffic         schedule.Kind
	inputs, outputs arity
	reduces, rooted bool
}{
	barrier:       {name: "barrier"},
	AllReduce:     {name: "allreduce", traffic: schedule.AllReduce, inputs: one, outputs: one, reduces: true},
	Broadcast:     {name: "broadcast", traffic: schedule.Broadcast, inputs: oneAtRoot, outputs: one, rooted: true},
	AllGather:     {name: "allgather", traffic: schedule.AllGather, inputs: one, outputs: each},
	Reduce:        {name: "reduce", traffic: schedule.Reduce, inputs: one, outputs: oneAtRoot, reduces: true, rooted: true},
	ReduceScatter: {name: "reduce_scatter", traffic: schedule.ReduceScatter, inputs: each, outputs: one, reduces: true},
	Gather:        {name: "gather", traffic: schedule.Gather, inputs: one, outputs: eachAtRoot, rooted: true},
	Scatter:       {name: "scatter", traffic: schedule.Scatter, inputs: eachAtRoot, outputs: one, rooted: true},
	AllToAll:      {name: "alltoall", traffic: schedule.AllToAll, inputs: each, outputs: each},
	Send:          {name: "send", inputs: one, rooted: true},
	Receive:       {name: "recv", outputs: one, rooted: true},
	StandIn:       {name: "join", inputs: one, outputs: one, reduces: true},
}

// Call is one member's part in a collective.
type Call struct {
	Kind            Kind
	Op              reduce.Op
	Root            int
	Priority        int32
	Name            string
	Inputs, Outputs []tensor.Tensor
	// Codec, if set, describes how the caller will move the data itself. The call ends once the members have agreed.
	Codec string
}

func (c *Call) String() string {
	if c.Name == standInName {
		return kinds[StandIn].name
	}
	if c.Name == "" {
		return kinds[c.Kind].name
	}
	return kinds[c.Kind].name + " " + strconv.Quote(c.Name)
}

// measure gives a span the size of the inputs or, if there are none, of the outputs.
func (c *Call) measure(span *trace.Span) {
	if span == nil {
		return
	}
	tensors := c.Inputs
	if len(tensors) == 0 {
		tensors = c.Outputs
	}
	for _, given := range tensors {
		span.Bytes(len(given.Data))
	}
}

// sendsTo is what this member has for another, or for itself.
func (c *Call) sendsTo(member int) []byte {
	switch kind := &kinds[c.Kind]; {
	case len(c.Inputs) == 0, member != c.Root && (kind.outputs == oneAtRoot || kind.outputs == eachAtRoot):
		return nil
	case kind.inputs >= each:
		return c.Inputs[member].Data
	}
	return c.Inputs[0].Data
}

// receivesFrom is where a member's data goes or, if it is reduced, where the result does.
func (c *Call) receivesFrom(member int) []byte {
	switch kind := &kinds[c.Kind]; {
	case len(c.Outputs) == 0, member != c.Root && (kind.inputs == oneAtRoot || kind.inputs == eachAtRoot):
		return nil
	case kind.outputs >= each:
		return c.Outputs[member].Data
	}
	return c.Outputs[0].Data
}

// slots are the tensors of an AllGather or a ReduceScatter, one for each member. Their shapes may differ from each
// other, but every member passes the same list of shapes.
func (c *Call) slots() []tensor.Tensor {
	switch c.Kind {
	case AllGather:
		return c.Outputs
	case ReduceScatter:
		return c.Inputs
	}
	return nil
}

// first is a tensor whose spec every member has, unless the kind is AllToAll.
func (c *Call) first() tensor.Spec {
	switch {
	case c.Kind == ReduceScatter || len(c.Outputs) == 0 && len(c.Inputs) > 0:
		return c.Inputs[0].Spec
	case len(c.Outputs) > 0:
		return c.Outputs[0].Spec
	}
	return tensor.Spec{DType: tensor.Uint8}
}

func (c *Call) uneven() bool {
	slots := c.slots()
	return c.Kind == AllToAll || slices.ContainsFunc(slots, func(slot tensor.Tensor) bool { return !slot.Equal(slots[0].Spec) })
}

// check also clears the fields that the kind ignores, so that members cannot disagree on them.
func (c *Call) check(rank, members int) error {
	if c.Kind == barrier || c.Kind >= kindCount {
		return status.Errorf(status.Argument, "unknown kind of collective")
	}
	kind := &kinds[c.Kind]
	if !kind.rooted {
		c.Root = 0
	}
	if !kind.reduces {
		c.Op = reduce.Sum
	}
	inputs, outputs := kind.inputs.count(members, rank == c.Root), kind.outputs.count(members, rank == c.Root)
	switch {
	case len(c.Name) > MaxNameBytes:
		return status.Errorf(status.Argument, "a collective's name is longer than the limit of %d bytes", MaxNameBytes)
	case (c.Root < 0 || c.Root >= members) && (c.Kind != Receive || c.Root != AnySource):
		return status.Errorf(status.Argument, "%v has root %d; use a member's position, from 0 to %d", c, c.Root, members-1)
	case len(c.Inputs) != inputs || len(c.Outputs) != outputs:
		return status.Errorf(status.Argument, "%v takes %d input(s) and %d output(s) on this member, not %d and %d",
			c, inputs, outputs, len(c.Inputs), len(c.Outputs))
	case members > maxUnevenMembers && c.uneven():
		return status.Errorf(status.Argument, "%v with a size for each member takes at most %d members", c, maxUnevenMembers)
	}
	if err := c.checkSpecs(rank); err != nil {
		return err
	}
	if c.overlaps(rank) {
		return status.Errorf(status.Argument, "%v has an output that overlaps an input; use this member's own part exactly, or other memory", c)
	}
	return reduce.Check(c.Op, c.first().DType)
}

func (c *Call) checkSpecs(rank int) error {
	common, own := c.first(), c.first()
	if slots := c.slots(); slots != nil {
		own = slots[rank].Spec
	}
	for _, tensors := range [][]tensor.Tensor{c.Inputs, c.Outputs} {
		varies := c.Kind == AllToAll || c.slots() != nil && len(tensors) > 1
		for _, given := range tensors {
			if given.DType != common.DType || !varies && !given.Equal(own) {
				return status.Errorf(status.Argument, "%v has tensors of %v and of %v; they must be alike", c, own, given.Spec)
			}
		}
	}
	return nil
}

func (c *Call) overlaps(rank int) bool {
	for i, input := range c.Inputs {
		for j, output := range c.Outputs {
			ownPart := (len(c.Inputs) == 1 || i == rank) && (len(c.Outputs) == 1 || j == rank)
			if tensor.Overlap(input.Data, output.Data) && (!ownPart || !tensor.Same(input.Data, output.Data)) {
				return true
			}
		}
	}
	return false
}
