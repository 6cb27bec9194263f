package collective

import (
	"bytes"

	"github.com/gradwire/gradwire/core/collective/local"
	"github.com/gradwire/gradwire/core/collective/schedule"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/wire"
)

// Keeping track of a request costs more than a small all-reduce on one host does. So a blocking one that has the
// customer to itself first publishes the offer that its operation would, and polls the others' slots briefly. If each
// holds the same call, it folds them and is done. In every other case it becomes an ordinary operation, which finds
// that its offer has gone ahead. The other members cannot tell the two apart.

// immediatePolls is about 10 µs, for which the loop's lock is held.
const immediatePolls = 2000

// Run is Start for a caller that will wait. The request is nil if the call has already succeeded.
func (g *Group) Run(call *Call) (*node.Request, error) {
	if err := g.check(call); err != nil {
		return nil, err
	}
	if g.mayRunImmediately(call) && g.offerAhead(call) && g.foldSlots(call) {
		return nil, nil
	}
	return g.admit(call, nil)
}

func (g *Group) mayRunImmediately(call *Call) bool {
	if g.host == nil || call.Kind != AllReduce || call.Codec != "" || g.node.Trace != nil || !g.customer.Idle() {
		return false
	}
	size := len(call.Inputs[0].Data)
	if size > local.SmallBytes || size*(len(g.customer.Members)-1) > schedule.MaxCarriedBytes || !g.ordered.isEmpty() || !g.unordered.isEmpty() {
		return false
	}
	queues := g.matchers[call.Name]
	return queues == nil || queues.isEmpty()
}

func (g *Group) offerAhead(call *Call) bool {
	g.aheadMeta = call.descriptor(g.aheadMeta[:0], g.customer.Rank)
	made := offer{ticket: g.offered + 1, meta: g.aheadMeta, inline: true}
	frame := made.frame(g, call.Name)
	g.offeredAhead = g.host.publish(&frame, call)
	return g.offeredAhead
}

// foldSlots completes the call and returns true, or else changes nothing.
func (g *Group) foldSlots(call *Call) bool {
	h, polls := g.host, 1
	if g.node.Loop.Spin {
		polls = immediatePolls
	}
	if !h.AwaitSlots(polls) {
		return false
	}
	input := call.Inputs[0].Data
	g.sources = g.sources[:0]
	defer func() { clear(g.sources) }()
	for member := range h.slotted {
		theirs := &h.slotted[member]
		if member == g.customer.Rank {
			g.sources = append(g.sources, input)
			continue
		}
		if found, _ := h.Peek(member, &theirs.Offer); !found || !theirs.isSameCall(call.Name, g.aheadMeta) || len(theirs.Payload) != len(input) {
			return false
		}
		g.sources = append(g.sources, theirs.Payload)
	}
	reduce.Fold(call.Op, call.Outputs[0].DType, call.Outputs[0].Data, g.sources)
	for member := range h.slotted {
		if theirs := &h.slotted[member]; member != g.customer.Rank {
			_ = h.Took(member, theirs.Number, theirs.acknowledged) // Peek finds only the next.
			g.node.Loop.BytesReceived += uint64(wire.HeaderBytes + len(theirs.Meta) + len(theirs.Payload))
		}
	}
	g.offered++
	g.customer.Collectives++
	g.offeredAhead = false
	g.node.CountCall(kinds[AllReduce].name)
	return true
}

// slottedOffer is another member's, while it lies in its slot.
type slottedOffer struct {
	local.Offer
	acknowledged uint64
}

func (s *slottedOffer) isSameCall(name string, descriptor []byte) bool {
	theirName, acknowledged, made, err := readOffer(&s.Offer)
	s.acknowledged = acknowledged
	return err == nil && made.inline && string(theirName) == name && made.preambleBytes == 0 && bytes.Equal(made.meta, descriptor)
}
