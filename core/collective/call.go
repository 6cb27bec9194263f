package collective

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/wire"
)

// Kind is a collective operation. The values are those of gradwire.h and of the wire.
type Kind uint8

// The kinds. gradwire.h gives each one's inputs and outputs.
const (
	barrier Kind = iota
	AllReduce
	Broadcast
	AllGather
	kindCount
)

// MaxNameBytes bounds a call's name.
const MaxNameBytes = 1024

// A share says how many tensors a member passes.
type share uint8

const (
	none share = iota
	one
	oneAtRoot
	oneEach // for each member
)

func (s share) count(members int, isRoot bool) int {
	switch {
	case s == one, s == oneAtRoot && isRoot:
		return 1
	case s == oneEach:
		return members
	}
	return 0
}

var kinds = [kindCount]struct {
	name            string
	inputs, outputs share
	reduces, rooted bool
}{
	barrier:   {name: "barrier"},
	AllReduce: {name: "allreduce", inputs: one, outputs: one, reduces: true},
	Broadcast: {name: "broadcast", inputs: oneAtRoot, outputs: one, rooted: true},
	AllGather: {name: "allgather", inputs: one, outputs: oneEach},
}

// Call is one member's part in a collective.
type Call struct {
	Kind            Kind
	Op              reduce.Op
	Root            int
	Priority        int32
	Name            string
	Inputs, Outputs []tensor.Tensor
}

func (c *Call) String() string {
	if c.Name == "" {
		return kinds[c.Kind].name
	}
	return kinds[c.Kind].name + " " + strconv.Quote(c.Name)
}

// spec is that of every tensor of a call that has passed check.
func (c *Call) spec() tensor.Spec {
	if len(c.Outputs) == 0 {
		return tensor.Spec{DType: tensor.Uint8}
	}
	return c.Outputs[0].Spec
}

// check also clears the fields that the kind ignores, so that members cannot disagree on them.
func (c *Call) check(rank, members int) error {
	if c.Kind == barrier || c.Kind >= kindCount {
		return status.Errorf(status.Argument, "unknown kind of collective")
	}
	kind := kinds[c.Kind]
	if !kind.rooted {
		c.Root = 0
	}
	if !kind.reduces {
		c.Op = reduce.Sum
	}
	if len(c.Name) > MaxNameBytes {
		return status.Errorf(status.Argument, "a collective's name has %d bytes; the limit is %d", len(c.Name), MaxNameBytes)
	}
	if c.Root < 0 || c.Root >= members {
		return status.Errorf(status.Argument, "%v has root %d; use a member's position, from 0 to %d", c, c.Root, members-1)
	}
	inputs, outputs := kind.inputs.count(members, rank == c.Root), kind.outputs.count(members, rank == c.Root)
	if len(c.Inputs) != inputs || len(c.Outputs) != outputs {
		return status.Errorf(status.Argument, "%v takes %d input(s) and %d output(s) on this member, not %d and %d",
			c, inputs, outputs, len(c.Inputs), len(c.Outputs))
	}
	if err := c.checkTensors(rank); err != nil {
		return err
	}
	return reduce.Check(c.Op, c.spec().DType)
}

func (c *Call) checkTensors(rank int) error {
	spec := c.spec()
	for _, tensors := range [][]tensor.Tensor{c.Inputs, c.Outputs} {
		for _, given := range tensors {
			if !given.Equal(spec) {
				return status.Errorf(status.Argument, "%v has tensors of %v and of %v; they must be alike", c, spec, given.Spec)
			}
		}
	}
	for i, output := range c.Outputs {
		for _, input := range c.Inputs {
			inPlace := tensor.Same(input.Data, output.Data) && (len(c.Outputs) == 1 || i == rank)
			if !inPlace && tensor.Overlap(input.Data, output.Data) {
				return status.Errorf(status.Argument, "%v has an output that overlaps an input; use the same memory exactly, or other memory", c)
			}
		}
	}
	return nil
}

// terms are what members must agree on. They are compared as bytes.
func (c *Call) terms(fields wire.Fields) wire.Fields {
	return fields.Int(int(c.Kind)).Int(int(c.Op)).Int(c.Root).Spec(c.spec())
}

func describeTerms(terms []byte) string {
	reader := wire.Read(terms)
	id, op, root, spec := Kind(reader.Int(int(kindCount-1))), reduce.Op(reader.Int(255)), reader.Int(1<<31), reader.Spec()
	kind := kinds[id]
	text := kind.name
	if kind.reduces {
		text += fmt.Sprintf(" (%v)", op)
	}
	if id != barrier {
		text += fmt.Sprintf(" of %v", spec)
	}
	if kind.rooted {
		text += fmt.Sprintf(" with root %d", root)
	}
	return text
}

// disagreement is the same error on every member, or nil.
func disagreement(call *Call, members []int, offers []offer) error {
	odd := slices.IndexFunc(offers, func(other offer) bool { return string(other.terms) != string(offers[0].terms) })
	if odd < 0 {
		return nil
	}
	which := "an unnamed collective, which matches by call order"
	if call.Name != "" {
		which = "collective " + strconv.Quote(call.Name)
	}
	return status.Errorf(status.Mismatch, "workers disagree on %s: rank %d called %s, but rank %d called %s; "+
		"make the same call on every worker", which, members[0], describeTerms(offers[0].terms), members[odd], describeTerms(offers[odd].terms))
}
