package collective

import (
	"math"
	"slices"

	"github.com/gradwire/gradwire/core/arena"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective/local"
	"github.com/gradwire/gradwire/core/collective/schedule"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/observe/trace"
	"github.com/gradwire/gradwire/core/wire"
)

// hostPolls is how often a step looks for the others' progress.
const hostPolls = 16

// host joins a group whose members share a host to package local. The loop polls it while a call is pending.
//
// Each member sends the others its control block before its first offer. Until all have them, and whenever a slot or
// an exchange is not to be had, a call goes in frames as it does between hosts.
type host struct {
	*local.Group
	group  *Group
	opened bool
	// These are by member.
	payloads [][]byte
	slotted  []slottedOffer
}

// sharedHost is nil unless the members share a host, have regions there, and are few enough to link every pair. The job must have formed.
func (g *Group) sharedHost() *host {
	if g.placed {
		return g.host
	}
	g.placed = true
	members, contacts := g.customer.Members, g.node.Roster.Contacts
	isRemote := func(member int) bool { return contacts[member].HostID != contacts[g.node.ID].HostID }
	if g.node.Arena == nil || g.customer.Elastic || len(members) < 2 || !g.placement().Direct() || slices.ContainsFunc(members, isRemote) {
		return nil
	}
	if g.service.memory == nil {
		g.service.memory = local.NewMemory(g.node.Arena)
	}
	wake := func(member int) { g.customer.Peer(member).Send(&wire.Frame{Header: g.header(kindWake, 0)}) }
	g.host = &host{Group: local.NewGroup(g.service.memory, g.id, g.customer.Rank, len(members), wake), group: g}
	g.host.payloads, g.host.slotted = make([][]byte, len(members)), make([]slottedOffer, len(members))
	return g.host
}

// watch has the loop poll the others' slots, for a call that has just become pending.
func (h *host) watch() {
	g := h.group
	g.node.Loop.Poll(h)
	if h.opened {
		return
	}
	h.opened = true
	ref, err := h.Open()
	if err != nil {
		g.node.Log.Info("collectives go in frames", "in", g.customer.Label, "cause", err)
		return
	}
	g.sendToOthers(&wire.Frame{Header: g.header(kindControl, 0), Meta: wire.Fields(nil).Int(int(ref))}, nil)
}

func (g *Group) takeControl(member int, from *loop.Peer, frame *wire.Frame) error {
	reader := wire.Read(frame.Meta)
	ref := arena.Ref(reader.Int(math.MaxInt))
	if h, view := g.sharedHost(), from.View(); h != nil && view != nil && reader.Err() == nil {
		// The member may exit, and its link close, before its last slot has been read.
		view.Retain()
		h.Attach(member, view, ref)
	}
	return reader.Err()
}

// Step implements loop.Task.
func (h *host) Step() bool {
	// A poll here takes a small part of what a turn of the loop does, so the others' progress is seen sooner.
	for range hostPolls {
		progressed := h.takeSlots()
		progressed = !h.group.abandoned && h.Group.Step() || progressed
		if progressed || h.Idle() || !h.group.node.Loop.Spin {
			return progressed
		}
	}
	return false
}

// Idle implements loop.Task. Offers can stay in their slots until this member makes a call.
func (h *host) Idle() bool { return h.group.abandoned || h.group.pending == 0 }

// takeSlots takes every offer that is in a slot, and reports whether there was one.
func (h *host) takeSlots() (progressed bool) {
	for member := range h.payloads {
		progressed = h.takeSlotsOf(member) || progressed
	}
	return progressed
}

func (h *host) takeSlotsOf(member int) (progressed bool) {
	g := h.group
	for !g.abandoned {
		var slotted local.Offer
		found, err := h.Peek(member, &slotted)
		if found {
			progressed = true
			err = g.takeOffer(member, &slotted)
			g.node.Loop.BytesReceived += uint64(wire.HeaderBytes + len(slotted.Meta) + len(slotted.Payload))
		}
		if err != nil {
			g.fail(err)
		}
		if !found {
			break
		}
	}
	return progressed
}

// publish reports whether an offer went in a slot. sends is nil if it carries no data.
func (h *host) publish(frame *wire.Frame, sends *Call) bool {
	others := len(h.payloads) - 1
	bytes := others * (wire.HeaderBytes + len(frame.Meta))
	for member := 0; sends != nil && member <= others; member++ {
		if member != h.group.customer.Rank {
			h.payloads[member] = sends.sendsTo(member)
			bytes += len(h.payloads[member])
		}
	}
	published := h.Publish(frame.Ticket, frame.Flags, frame.Meta, h.payloads)
	if published {
		h.group.node.Loop.BytesSent += uint64(bytes)
	}
	clear(h.payloads)
	return published
}

// wantsExchange is the same on all members that agree. The sizes of an all-to-all are not, so it always wants one.
func (o *operation) wantsExchange() bool {
	call := &o.call
	return call.Codec == "" && (call.Kind == AllToAll || max(largest(call.Inputs), largest(call.Outputs)) > local.SmallBytes || o.streams())
}

// prepareExchange appends to the offer what the others need in order to read this member's data, if it can give them
// an exchange. carried says that the offer has the data itself.
func (o *operation) prepareExchange(fields wire.Fields, carried bool) wire.Fields {
	g, call := o.group, &o.call
	g.host.OwnsCore = g.node.Loop.Spin
	x := g.host.NewExchange()
	if x == nil {
		return fields
	}
	x.Pattern, x.Op, x.DType, x.Priority = call.pattern(), call.Op, call.first().DType, call.Priority
	if call.Kind == AllReduce && tensor.Same(call.Inputs[0].Data, call.Outputs[0].Data) {
		x.Whole = call.Outputs[0].Data
	}
	for member := range x.Sends {
		x.Sends[member], x.Receives[member] = call.sendsTo(member), call.receivesFrom(member)
		if call.Kind == AllReduce {
			x.Sends[member] = segmentOf(x.Sends[member], member, len(x.Sends))
			x.Receives[member] = segmentOf(x.Receives[member], member, len(x.Sends))
		}
		if carried && member != g.customer.Rank {
			x.Sends[member] = nil
		}
	}
	fields, prepared := x.Prepare(g.offered, fields)
	if prepared {
		o.exchange = x
	}
	return fields
}

func (c *Call) pattern() local.Pattern {
	switch kind := &kinds[c.Kind]; {
	case c.Kind == AllReduce:
		return local.FoldAndReturn
	case kind.reduces:
		return local.Fold
	case kind.inputs >= each:
		return local.CopyEach
	}
	return local.CopySame
}

// segmentOf is the part of an all-reduce that a member folds. The first is the longest.
func segmentOf(data []byte, member, members int) []byte {
	bytes := ((len(data)+members-1)/members + schedule.Alignment - 1) &^ (schedule.Alignment - 1)
	return data[min(member*bytes, len(data)):min((member+1)*bytes, len(data))]
}

// startExchange runs a call for which every member has offered an exchange.
func (o *operation) startExchange(offers []offer) {
	g, x := o.group, o.exchange
	for member := range offers {
		theirs := &offers[member]
		if member == g.customer.Rank {
			continue
		}
		if theirs.inline {
			copy(x.Receives[member], theirs.payload)
			x.Receives[member] = nil
		}
		if err := x.Meet(member, theirs.ticket, theirs.exchange()); err != nil {
			g.fail(err)
			return
		}
	}
	o.Span.Enter(trace.Transfer)
	o.exchanging = true
	g.agreed[o] = struct{}{}
	x.Start(o)
}

// Exchanged implements local.Finisher.
func (o *operation) Exchanged(way local.Way, sent, received int) {
	g := o.group
	g.node.Loop.BytesSent += uint64(sent)
	g.node.Loop.BytesReceived += uint64(received)
	g.exchanged[way]++
	o.exchange = nil
	o.exchanging = false
	o.finish()
}

// dropExchange is for a call that goes another way. All members see the same offers, and so all drop theirs.
func (o *operation) dropExchange() {
	if o.exchange != nil {
		o.exchange.Release()
		o.exchange = nil
	}
}
