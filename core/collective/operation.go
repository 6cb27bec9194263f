package collective

import (
	"slices"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/buffer"
	"github.com/gradwire/gradwire/core/engine"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

const (
	// A call is small if what a member sends to all the others fits in smallBytes.
	smallBytes = 128 << 10
	// inlineBudgetBytes bounds the data that a member sends ahead of agreement, and so what the others hold for it.
	inlineBudgetBytes = 4 << 20
	blockBytes        = wire.MaxPayloadBytes
)

// operation is a call in progress.
type operation struct {
	core.Request
	group *Group
	call  Call

	small       bool
	inlineBytes int // negative if the offer carried no data
	ticket      uint64

	// These are set once the members have agreed, unless the offers carried all the data.
	exchanges []exchange // by member
	reduction *reduction // of a large call that reduces
	// unfinished counts the frames that have yet to arrive, to be sent, or to be given back by a link.
	unfinished int
}

// exchange is an operation's traffic with one other member.
type exchange struct {
	operation *operation
	member    int
	stream    engine.Stream
	awaited   int // frames

	outgoing, incoming []byte // the blocks that have yet to be copied
	staged             *buffer.Buffer
	lanes
}

func (o *operation) Describe() string { return o.call.String() }

func (o *operation) Awaited() []int { return o.group.nodes(o.awaitedMembers()) }

func (o *operation) awaitedMembers() (members []int) {
	if place := o.group.venues[o.call.Name]; place != nil && o.exchanges == nil {
		position := place.position(o)
		for member := range place.offers {
			if place.offers[member].Len() <= position {
				members = append(members, member)
			}
		}
	}
	for member := range o.exchanges {
		if member != o.group.customer.Rank && o.exchanges[member].busy() {
			members = append(members, member)
		}
	}
	return members
}

// busy counts unsent frames too: a link to a member that has gone will never take them.
func (x *exchange) busy() bool {
	reduction := x.operation.reduction
	return x.awaited > 0 || len(x.outgoing) > 0 || reduction != nil && x.returned < reduction.end
}

func (o *operation) checkDepartures() {
	customer := o.group.customer
	for member := range customer.Members {
		if departure := customer.Departure(member); departure != nil && slices.Contains(o.awaitedMembers(), member) {
			customer.Stranded(o, departure)
		}
	}
}

// sendsTo is the whole of what this member has for another, or for itself. It is not for large reductions.
func (o *operation) sendsTo(int) []byte {
	if len(o.call.Inputs) == 0 {
		return nil
	}
	return o.call.Inputs[0].Data
}

// receivesFrom is where a member's data goes, in a call that does not reduce.
func (o *operation) receivesFrom(member int) []byte {
	switch call := &o.call; {
	case call.Kind == AllGather:
		return call.Outputs[member].Data
	case call.Kind == Broadcast && member == call.Root:
		return call.Outputs[0].Data
	}
	return nil
}

func (o *operation) offer() {
	g, customer := o.group, o.group.customer
	bytes := o.call.spec().Bytes() * (len(customer.Members) - 1)
	o.small, o.inlineBytes = bytes <= smallBytes, -1
	g.tickets++
	named := g.scratch[:0].Text(o.call.Name)
	g.scratch = o.call.terms(named)
	frame := wire.Frame{Header: o.header(kindOffer, 0), Meta: g.scratch}
	frame.Ticket = g.tickets
	if o.small && g.inlineBytes+bytes <= inlineBudgetBytes {
		o.inlineBytes, frame.Flags = bytes, flagInline
		g.inlineBytes += bytes
	}
	for member := range customer.Members {
		if member != customer.Rank {
			if o.inlineBytes >= 0 {
				frame.Payload = o.sendsTo(member)
			}
			customer.Peer(member).Post(&frame)
		}
	}
	place := g.venue(o.call.Name)
	place.calls.Push(o)
	own := &place.offers[customer.Rank]
	own.Push(offer{ticket: g.tickets, terms: g.scratch[len(named):]})
	if own.Len() > 1 || !g.match(o.call.Name, place) {
		own.At(own.Len() - 1).keep()
		o.checkDepartures()
	}
}

func (o *operation) header(kind uint8, chunk int) wire.Header {
	return wire.Header{Service: wire.ServiceCollective, Kind: kind, Group: o.group.customer.Group, Ticket: o.ticket, Chunk: uint32(chunk)}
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
	own.inline, own.payload = o.inlineBytes >= 0, o.sendsTo(customer.Rank)
	for member := range offers {
		if offers[member].inline && len(offers[member].payload) != o.expectedBytes(member) {
			g.fail(wire.Malformed("%v came with %d bytes from rank %d", &o.call, len(offers[member].payload), customer.Members[member]))
			return
		}
	}
	if !slices.ContainsFunc(offers, func(made offer) bool { return !made.inline }) {
		o.finishInline(offers)
		return
	}
	o.ticket = offers[0].ticket
	g.running[o.ticket] = o
	if err := o.startExchanges(offers); err != nil {
		g.fail(err)
		return
	}
	o.progress(0)
}

func (o *operation) expectedBytes(member int) int {
	if kinds[o.call.Kind].reduces {
		return len(o.call.Outputs[0].Data)
	}
	return len(o.receivesFrom(member))
}

func (o *operation) finishInline(offers []offer) {
	switch {
	case o.call.Kind == barrier:
		o.Settle()
		return
	case kinds[o.call.Kind].reduces:
		o.fold(o.call.Outputs[0].Data, func(member int) []byte { return offers[member].payload })
	default:
		for member := range offers {
			copyUnlessSame(o.receivesFrom(member), offers[member].payload)
		}
	}
	o.Complete(nil)
}

func (o *operation) fold(output []byte, source func(member int) []byte) {
	g := o.group
	g.sources = g.sources[:0]
	for member := range g.customer.Members {
		g.sources = append(g.sources, source(member))
	}
	reduce.Fold(o.call.Op, o.call.spec().DType, output, g.sources)
	clear(g.sources)
}

func copyUnlessSame(output, input []byte) {
	if len(output) > 0 && &output[0] != &input[0] {
		copy(output, input)
	}
}

func blocksIn(data []byte) int { return (len(data) + blockBytes - 1) / blockBytes }

func (o *operation) startExchanges(offers []offer) error {
	customer, reduces := o.group.customer, kinds[o.call.Kind].reduces
	o.exchanges = make([]exchange, len(offers))
	if reduces && !o.small {
		o.reduction = newReduction(o)
	}
	for member := range o.exchanges {
		x := &o.exchanges[member]
		x.operation, x.member = o, member
		if member == customer.Rank {
			continue
		}
		if o.reduction != nil {
			o.reduction.openLanes(x)
		} else if err := x.openBlocks(&offers[member]); err != nil {
			return err
		}
		x.stream.Open(customer.Peer(member), x, o.call.Priority)
		x.stream.Wake()
	}
	if !reduces {
		copyUnlessSame(o.receivesFrom(customer.Rank), o.sendsTo(customer.Rank))
	}
	return nil
}

// openBlocks sets up the copying of whatever the two members' offers did not carry.
func (x *exchange) openBlocks(theirs *offer) (err error) {
	o := x.operation
	x.incoming = o.receivesFrom(x.member)
	if kinds[o.call.Kind].reduces {
		if x.staged, err = o.group.customer.Node.Engine.Pool.Get(o.expectedBytes(x.member)); err != nil {
			return err
		}
		x.incoming = x.staged.Data
	}
	if theirs.inline {
		x.incoming = x.incoming[copy(x.incoming, theirs.payload):]
	}
	if o.inlineBytes < 0 {
		x.outgoing = o.sendsTo(x.member)
	}
	x.awaited = blocksIn(x.incoming)
	o.unfinished += x.awaited + blocksIn(x.outgoing)
	return nil
}

// Next implements engine.Source.
func (x *exchange) Next(frame *wire.Frame) (transport.Lender, bool) {
	o := x.operation
	switch {
	case o.group.abandoned || o.Completed():
		return nil, false
	case o.reduction != nil:
		return o, o.reduction.next(x, frame)
	case len(x.outgoing) == 0:
		return nil, false
	}
	size := min(len(x.outgoing), blockBytes)
	frame.Header, frame.Payload, x.outgoing = o.header(kindBlock, 0), x.outgoing[:size], x.outgoing[size:]
	return o, true
}

// Release implements transport.Lender.
func (o *operation) Release() { o.progress(1) }

func (o *operation) take(member int, frame *wire.Frame) error {
	x := &o.exchanges[member]
	switch {
	case x.awaited == 0:
		return wire.Malformed("%v got more data than it takes", &o.call)
	case o.reduction != nil:
		if err := o.reduction.take(x, frame); err != nil {
			return err
		}
	case frame.Kind != kindBlock || len(frame.Payload) != min(len(x.incoming), blockBytes):
		return wire.Malformed("%v got a block of %d bytes with %d to go", &o.call, len(frame.Payload), len(x.incoming))
	default:
		x.incoming = x.incoming[copy(x.incoming, frame.Payload):]
	}
	x.awaited--
	o.progress(1)
	return nil
}

func (o *operation) progress(frames int) {
	if o.unfinished -= frames; o.unfinished > 0 || o.group.abandoned {
		return
	}
	// Only now may a small reduction write its output, which may be the input that the links were reading.
	if rank := o.group.customer.Rank; kinds[o.call.Kind].reduces && o.reduction == nil {
		o.fold(o.call.Outputs[0].Data, func(member int) []byte {
			if member == rank {
				return o.sendsTo(rank)
			}
			return o.exchanges[member].staged.Data
		})
	}
	o.releaseBuffers()
	delete(o.group.running, o.ticket)
	o.Complete(nil)
}

func (o *operation) releaseBuffers() {
	for i := range o.exchanges {
		o.exchanges[i].staged.Release()
		for held := &o.exchanges[i].held; held.Len() > 0; {
			held.Pop().Release()
		}
	}
}
