package collective

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"
	"strconv"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/wire"
)

// summary is what the offers of some members say together. Its size does not depend on their number.
type summary struct {
	count  int
	ticket uint64
	// first is the first member, and odd one whose terms differ from its, or -1.
	first, odd      int
	terms, oddTerms []byte
	// balance sums the members' own. It is 0 over all of them if the sizes of an all-to-all pair up.
	balance uint64
	// inline says that every offer came with its data, and unserved that some offer rules out the dedicated servers.
	inline, unserved bool
}

// summarize reads the offer that came from a member.
func (o *offer) summarize(member, members int) (summary, error) {
	s := summary{count: 1, ticket: o.ticket, first: member, odd: -1, inline: o.inline, unserved: o.unserved}
	s.terms, s.balance = splitDescriptor(o.descriptor())
	if !o.merged {
		return s, nil
	}
	reader := wire.Read(o.meta[:o.preambleBytes])
	s.count, s.first, s.odd, s.oddTerms = reader.Int(members), reader.Int(members-1), reader.Int(members)-1, reader.Bytes()
	return s, reader.Err()
}

// add takes in the members that come next.
func (s *summary) add(next *summary) {
	s.count += next.count
	s.balance += next.balance
	s.inline = s.inline && next.inline
	s.unserved = s.unserved || next.unserved
	switch {
	case s.odd >= 0:
	case !bytes.Equal(s.terms, next.terms):
		s.odd, s.oddTerms = next.first, next.terms
	default:
		s.odd, s.oddTerms = next.odd, next.oddTerms
	}
}

// offer encodes the summary in fields, which it also returns.
func (s *summary) offer(fields wire.Fields) (offer, wire.Fields) {
	fields = fields.Int(s.count).Int(s.first).Int(s.odd + 1).Bytes(s.oddTerms)
	preambleBytes := len(fields)
	fields = append(fields, s.terms...)
	if hasBalance(s.terms) {
		fields = binary.LittleEndian.AppendUint64(fields, s.balance)
	}
	return offer{ticket: s.ticket, meta: fields, preambleBytes: preambleBytes, inline: s.inline && s.odd < 0, unserved: s.unserved, merged: true}, fields
}

// disagreement is nil if the terms match. Every member has the same summary, and so returns the same error.
func (s *summary) disagreement(name string, members []int) error {
	if s.odd < 0 {
		return nil
	}
	return errMismatch(name, fmt.Sprintf("rank %d called %v, but rank %d called %v",
		members[s.first], readDescriptor(s.terms), members[s.odd], readDescriptor(s.oddTerms)))
}

func errMismatch(name, complaint string) error {
	which := "an unnamed collective, which matches by call order"
	if name != "" {
		which = "collective " + strconv.Quote(name)
	}
	return status.Errorf(status.Mismatch, "workers disagree on %s: %s; make the same call on every worker", which, complaint)
}

// merging lists those of a round's offers that are merged, with their inputs.
func (p *peers) merging(r *round, offers []offer) ([]offer, []input) {
	if r.replaced {
		return offers[1:], p.inputs[r.first+1 : r.end]
	}
	return offers, p.inputs[r.first:r.end]
}

func summarize(offers []offer, inputs []input, members int) (all summary, err error) {
	all, err = offers[0].summarize(inputs[0].member, members)
	for i := 1; i < len(offers) && err == nil; i++ {
		var next summary
		next, err = offers[i].summarize(inputs[i].member, members)
		all.add(&next)
	}
	return all, err
}

// merge makes one offer of a round's. It lies in the group's scratch space, or in the offers.
func (o *operation) merge(r *round, offers []offer) (merged offer, err error) {
	g := o.group
	offers, inputs := g.peers.merging(r, offers)
	all, err := summarize(offers, inputs, len(g.customer.Members))
	if err != nil {
		return merged, err
	}
	merged, g.mergedMeta = all.offer(g.mergedMeta[:0])
	if merged.inline {
		merged.payload, err = o.mergeData(offers, all.count)
	}
	return merged, err
}

// mergeData folds the data of offers that agree with this call, or joins it end to end. They speak for count members.
func (o *operation) mergeData(offers []offer, count int) ([]byte, error) {
	g := o.group
	if len(offers) == 1 {
		return offers[0].payload, nil
	}
	g.mergedData = g.mergedData[:0]
	if !kinds[o.call.Kind].reduces {
		for i := range offers {
			g.mergedData = append(g.mergedData, offers[i].payload...)
		}
		if len(g.mergedData) > wire.MaxPayloadBytes {
			return nil, errWrongData(&o.call)
		}
		return g.mergedData, nil
	}
	reduction, bytes := o.reduction(), len(o.call.Inputs[0].Data)
	size := func(partial bool) int {
		if partial {
			return bytes * reduction.Widening()
		}
		return bytes
	}
	g.operands = g.operands[:0]
	defer func() { clear(g.operands) }()
	for i := range offers {
		if len(offers[i].payload) != size(offers[i].merged) {
			return nil, errWrongData(&o.call)
		}
		g.operands = append(g.operands, reduce.Operand{Data: offers[i].payload, Partial: offers[i].merged})
	}
	partial := count < reduction.Count
	g.mergedData = slices.Grow(g.mergedData, size(partial))[:size(partial)]
	g.stage(reduction, reduce.Operand{Data: g.mergedData, Partial: partial}, g.operands)
	return g.mergedData, nil
}

func errWrongData(call *Call) error {
	return wire.Malformed("%v came with data of the wrong size", call)
}

// deliver gives the caller its part of all the members' merged data.
func (o *operation) deliver(data []byte) error {
	call := &o.call
	if len(call.Outputs) == 0 {
		return nil
	}
	if len(call.Outputs) == 1 {
		if len(data) != len(call.Outputs[0].Data) {
			return errWrongData(call)
		}
		// The root of a broadcast in place only reads.
		if call.Kind == Broadcast && len(call.Inputs) == 1 {
			data = call.Inputs[0].Data
		}
		copyUnlessSame(call.Outputs[0].Data, data)
		return nil
	}
	if len(data) != totalBytes(call.Outputs) {
		return errWrongData(call)
	}
	for _, member := range o.group.peers.Order() {
		data = data[copy(call.Outputs[member].Data, data):]
	}
	return nil
}
