package collective

import (
	"bytes"
	"fmt"
	"math"
	"slices"
	"strconv"

	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/wire"
)

// terms are what members must agree on, as an offer carries them.
type terms struct {
	kind Kind
	op   reduce.Op
	root int
	spec tensor.Spec
	// sizes are in elements: none if the tensors are alike, else each slot's. AllToAll has its inputs', then its outputs'.
	sizes []int
	codec string
}

func (c *Call) terms(fields wire.Fields) wire.Fields {
	spec, sized := c.first(), []tensor.Tensor(nil)
	if c.Kind == AllToAll {
		spec.Shape, sized = nil, slices.Concat(c.Inputs, c.Outputs)
	} else if c.uneven() {
		sized = c.slots()
	}
	fields = fields.Int(int(c.Kind)).Int(int(c.Op)).Int(c.Root).Spec(spec).Int(len(sized))
	for _, slot := range sized {
		fields = fields.Int(slot.Elements())
	}
	return fields.Text(c.Codec)
}

// Terms are what members must agree on, in words.
func (c *Call) Terms() string { return readTerms(c.terms(nil)).String() }

func readTerms(encoded []byte) terms {
	reader := wire.Read(encoded)
	return terms{Kind(reader.Int(int(kindCount - 1))), reduce.Op(reader.Int(255)), reader.Int(math.MaxInt32), reader.Spec(), reader.Ints(tensor.MaxBytes), reader.Text()}
}

func (t terms) String() string {
	kind := kinds[t.kind]
	text := kind.name
	if kind.reduces {
		text += fmt.Sprintf(" (%v)", t.op)
	}
	switch {
	case t.kind == AllToAll:
		text += fmt.Sprintf(" of %v", t.spec.DType)
	case len(t.sizes) > 0:
		text += fmt.Sprintf(" of %v and others, with %v elements", t.spec, t.sizes)
	case t.kind != barrier:
		text += fmt.Sprintf(" of %v", t.spec)
	}
	if t.codec != "" {
		text += " compressed by " + t.codec
	}
	if kind.rooted {
		text += fmt.Sprintf(" with root %d", t.root)
	}
	return text
}

// disagreement is the same error on every member, or nil.
func disagreement(call *Call, members []int, offers []offer) error {
	var complaint string
	if all := allToAllTerms(call, offers); all != nil {
		complaint = unmatchedSizes(members, all)
	} else if odd := slices.IndexFunc(offers, func(other offer) bool { return !bytes.Equal(other.terms, offers[0].terms) }); odd >= 0 {
		complaint = fmt.Sprintf("rank %d called %v, but rank %d called %v", members[0], readTerms(offers[0].terms), members[odd], readTerms(offers[odd].terms))
	}
	if complaint == "" {
		return nil
	}
	which := "an unnamed collective, which matches by call order"
	if call.Name != "" {
		which = "collective " + strconv.Quote(call.Name)
	}
	return status.Errorf(status.Mismatch, "workers disagree on %s: %s; make the same call on every worker", which, complaint)
}

// allToAllTerms is nil unless every member offered an AllToAll of one dtype, whose terms differ by right.
func allToAllTerms(call *Call, offers []offer) (all []terms) {
	for i := 0; i < len(offers) && call.Kind == AllToAll; i++ {
		all = append(all, readTerms(offers[i].terms))
		if all[i].kind != AllToAll || all[i].spec.DType != all[0].spec.DType || len(all[i].sizes) != 2*len(offers) {
			return nil
		}
	}
	return all
}

func unmatchedSizes(members []int, all []terms) string {
	for from := range all {
		for to := range all {
			if sent, expected := all[from].sizes[to], all[to].sizes[len(all)+from]; sent != expected {
				return fmt.Sprintf("in alltoall, rank %d sends %d elements to rank %d, which expects %d", members[from], sent, members[to], expected)
			}
		}
	}
	return ""
}
