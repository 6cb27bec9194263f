package collective

import (
	"slices"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/trace"
	"github.com/gradwire/gradwire/core/wire"
)

const (
	// A call is small if what a member sends to all the others fits in smallBytes.
	smallBytes = 128 << 10
	// inlineBudgetBytes bounds the data that a member sends ahead of agreement, and so what the others hold for it.
	inlineBudgetBytes = 4 << 20
)

// operation is a call in progress.
type operation struct {
	core.Request
	group *Group
	call  Call

	inlineBytes int // negative if the offer carried no data
	// transfer is set once the members have agreed, unless the offers carried all the data.
	transfer transfer
}

func (o *operation) Describe() string { return o.call.String() }

func (o *operation) Awaited() (nodes []int) {
	if o.transfer != nil {
		return slices.Sorted(slices.Values(o.transfer.awaited()))
	}
	if place := o.group.venues[o.call.Name]; place != nil {
		position := place.position(o)
		for member := range place.offers {
			if place.offers[member].Len() <= position {
				nodes = append(nodes, o.group.customer.Members[member])
			}
		}
	}
	return nodes
}

func (o *operation) checkDepartures() {
	customer := o.group.customer
	for member, node := range customer.Members {
		departure := customer.Departure(member)
		if departure == nil {
			continue
		}
		// A reduction may need a member that this node never hears from directly, so the member says if it quit.
		if _, isTree := o.transfer.(*reduction); isTree && o.group.quitters[node] || !isTree && slices.Contains(o.Awaited(), node) {
			customer.Stranded(o, departure)
		}
	}
}

// streams reports whether the call is a large reduction. Members that agree on the terms agree on this.
func (o *operation) streams() bool {
	if !kinds[o.call.Kind].reduces || o.call.Codec != "" {
		return false
	}
	largest := 0
	for _, input := range o.call.Inputs {
		largest = max(largest, len(input.Data))
	}
	return largest*(len(o.group.customer.Members)-1) > smallBytes
}

func (o *operation) offer() {
	g, customer := o.group, o.group.customer
	bytes := 0
	for member := range customer.Members {
		if member != customer.Rank {
			bytes += len(o.call.sendsTo(member))
		}
	}
	o.Span.Enter(trace.Wait)
	g.tickets++
	named := g.scratch[:0].Text(o.call.Name)
	g.scratch = o.call.terms(named)
	frame := wire.Frame{Header: g.header(kindOffer, g.tickets), Meta: g.scratch}
	if o.inlineBytes = -1; !o.streams() && o.call.Codec == "" && g.takeInlineBudget(bytes) {
		o.inlineBytes, frame.Flags = bytes, flagInline
	}
	for member := range customer.Members {
		if member != customer.Rank {
			if o.inlineBytes >= 0 {
				frame.Payload = o.call.sendsTo(member)
			}
			customer.Peer(member).Send(&frame)
		}
	}
	place := g.venue(o.call.Name)
	place.calls.Push(o)
	own := &place.offers[customer.Rank]
	own.Push(offer{ticket: g.tickets, terms: g.scratch[len(named):]})
	if own.Len() > 1 || !g.match(o.call.Name, place) {
		own.At(own.Len()-1).keep(g, g.customer.Rank)
		o.checkDepartures()
	}
}

func (g *Group) takeInlineBudget(bytes int) bool {
	fits := bytes <= smallBytes && g.inlineBytes+bytes <= inlineBudgetBytes
	if fits {
		g.inlineBytes += bytes
	}
	return fits
}

// begin takes every member's offer, which it may not keep.
func (o *operation) begin(offers []offer) {
	g, customer := o.group, o.group.customer
	g.inlineBytes -= max(o.inlineBytes, 0)
	if err := disagreement(&o.call, customer.Members, offers); err != nil {
		o.Complete(err)
		return
	}
	own := &offers[customer.Rank]
	own.inline, own.payload = o.inlineBytes >= 0, o.call.sendsTo(customer.Rank)
	for member := range offers {
		if made := &offers[member]; made.inline && len(made.payload) != len(o.call.receivesFrom(member)) {
			g.fail(wire.Malformed("%v came with %d bytes from rank %d", &o.call, len(made.payload), customer.Members[member]))
			return
		}
	}
	switch {
	case o.call.Kind == barrier:
		o.Settle()
	case o.call.Codec != "":
		o.Complete(nil)
	case o.streams():
		o.startReduction(offers[0].ticket)
	case slices.ContainsFunc(offers, func(made offer) bool { return !made.inline }):
		o.startCopying(offers)
	case kinds[o.call.Kind].reduces:
		o.fold(func(member int) []byte { return offers[member].payload })
		o.Complete(nil)
	default:
		for member := range offers {
			copyUnlessSame(o.call.receivesFrom(member), offers[member].payload)
		}
		o.Complete(nil)
	}
}

// fold ends a small reduction.
func (o *operation) fold(source func(member int) []byte) {
	if len(o.call.Outputs) == 0 {
		return
	}
	g := o.group
	g.sources = g.sources[:0]
	for member := range g.customer.Members {
		g.sources = append(g.sources, source(member))
	}
	reduce.Fold(o.call.Op, o.call.Outputs[0].DType, o.call.Outputs[0].Data, g.sources)
	clear(g.sources)
}

func copyUnlessSame(output, input []byte) {
	if !tensor.Same(output, input) {
		copy(output, input)
	}
}

func (o *operation) run(ticket uint64, started transfer) {
	o.Span.Enter(trace.Transfer)
	o.transfer, o.group.running[ticket], o.group.agreed[o] = started, started, struct{}{}
}

func (o *operation) finish() {
	delete(o.group.agreed, o)
	o.Complete(nil)
}

// startCopying moves whatever the offers did not carry.
func (o *operation) startCopying(offers []offer) {
	g, customer, reduces := o.group, o.group.customer, kinds[o.call.Kind].reduces
	c := &copying{group: g, ticket: offers[0].ticket, kind: kindBlock, lanes: map[int]*lane{}}
	o.run(c.ticket, c)
	for member := range offers {
		if member == customer.Rank {
			continue
		}
		if err := o.openLane(c, member, &offers[member]); err != nil {
			g.fail(err)
			return
		}
	}
	own := o.call.sendsTo(customer.Rank)
	if !reduces {
		copyUnlessSame(o.call.receivesFrom(customer.Rank), own)
	}
	c.finished = func() {
		// Only now may a reduction write its output, which may be the input that the links were reading.
		if reduces {
			o.fold(func(member int) []byte {
				if member == customer.Rank {
					return own
				}
				return c.lanes[customer.Members[member]].staged.Data
			})
		}
		c.release()
		delete(g.running, c.ticket)
		o.finish()
	}
	c.progress(0)
}

func (o *operation) openLane(c *copying, member int, theirs *offer) (err error) {
	customer := o.group.customer
	opened := lane{incoming: o.call.receivesFrom(member)}
	if kinds[o.call.Kind].reduces {
		if opened.staged, err = o.group.node.Engine.Pool.Get(len(opened.incoming)); err != nil {
			return err
		}
		opened.incoming = opened.staged.Data
	}
	if theirs.inline {
		opened.incoming = opened.incoming[copy(opened.incoming, theirs.payload):]
	}
	if o.inlineBytes < 0 {
		opened.outgoing = o.call.sendsTo(member)
	}
	c.open(customer.Peer(member), o.call.Priority, opened.outgoing, opened.incoming).staged = opened.staged
	return nil
}

func (o *operation) startReduction(ticket uint64) {
	g, call, members := o.group, &o.call, o.group.customer.Members
	r := &reduction{
		group: g, ticket: ticket, op: call.Op, dtype: call.Inputs[0].DType, members: len(members), priority: call.Priority,
		chunkBytes: hostChunkBytes, routes: map[int]*route{}, finished: o.finish,
	}
	o.run(ticket, r)
	if call.Kind == AllReduce {
		input := call.Inputs[0].Data
		r.divide(g.topologyOf(members), len(input), input, call.Outputs[0].Data)
		r.enlistServers(members, len(input))
	} else {
		// Each member that wants a result owns all of it, so every byte crosses one link once.
		r.segments = make([]segment, len(members))
		for member, owner := range members {
			input := call.sendsTo(member)
			r.open(member, star(g.node.ID, owner, members), len(input), input, call.receivesFrom(member))
		}
	}
	r.progress(0)
}
