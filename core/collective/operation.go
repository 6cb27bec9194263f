package collective

import (
	"sync/atomic"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective/local"
	"github.com/gradwire/gradwire/core/collective/schedule"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/observe/trace"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/wire"
)

const (
	// inlineBudgetBytes bounds the data that a member sends ahead of agreement, and so what the others hold for it.
	inlineBudgetBytes = 4 << 20
)

// operation is a call in progress.
type operation struct {
	node.Request
	group *Group
	call  Call

	// claim is ownClaim, unless the caller goes on using the memory after this operation.
	claim    *Claim
	ownClaim Claim
	// blocker is the earlier call whose memory this one waits for, before it is offered.
	blocker      *Claim
	barrierIsDue bool
	matched      bool

	meta        wire.Fields // of its offer
	inlineBytes int         // negative if the offer carried no data
	// exchange is set from its offer on, unless the call turns out to go another way.
	exchange   *local.Exchange
	exchanging bool
	// transfer is set once the members have agreed, if the data goes in further frames.
	transfer *transfer

	// reusable says that nothing will refer to the operation once it has succeeded. recycled is its caller's word.
	reusable bool
	recycled atomic.Bool
}

func (o *operation) Describe() string { return o.call.String() }

// Complete also frees the operation's memory for later calls.
func (o *operation) Complete(err error) {
	o.reusable = o.reusable && o.transfer == nil && o.Span == nil && len(o.ownClaim.waiters) == 0
	o.ownClaim.Release()
	o.end()
	o.Request.Complete(err)
}

// end counts a call that needs nothing more of this member.
func (o *operation) end() {
	g := o.group
	g.pending--
	g.customer.Collectives++
	g.noteEnd(&o.call)
	if g.departures.postponed {
		g.departures.postponed = false
		g.node.Loop.Defer(g.checkCalls)
	}
}

func (o *operation) Awaited() []int { return o.awaited(true) }

func (o *operation) awaited(guess bool) (nodes []int) {
	switch {
	case o.group.abandoned:
	case o.exchanging:
		for _, member := range o.exchange.Awaited() {
			nodes = append(nodes, o.group.customer.Members[member])
		}
	case o.transfer != nil:
		return o.group.holdingUp(o.transfer, guess)
	default:
		return o.latecomers(guess)
	}
	return nodes
}

// Kind implements node.Observable.
func (o *operation) Kind() string { return kinds[o.call.Kind].name }

// Observe implements node.Observable.
func (o *operation) Observe() ([]int, bool) {
	awaited := o.awaited(false)
	return awaited, !o.matched && len(awaited) > 0
}

// streams reports whether a direct call is a large reduction. Members that agree on the descriptor agree on this.
func (o *operation) streams() bool {
	if !kinds[o.call.Kind].reduces || o.call.Codec != "" {
		return false
	}
	return largest(o.call.Inputs)*(len(o.group.customer.Members)-1) > schedule.MaxCarriedBytes
}

func largest(tensors []tensor.Tensor) (bytes int) {
	for i := range tensors {
		bytes = max(bytes, len(tensors[i].Data))
	}
	return bytes
}

func totalBytes(tensors []tensor.Tensor) (bytes int) {
	for i := range tensors {
		bytes += len(tensors[i].Data)
	}
	return bytes
}

func (o *operation) offer(queues *matcher) {
	g := o.group
	o.Span.Enter(trace.Wait)
	if g.follower != nil {
		g.serveFollower()
		g.announce(&o.call)
	}
	g.offered++
	queues.offered++
	var made offer
	if g.peers.Direct() {
		made = o.compose()
		o.sendToAll(&made)
	} else {
		made = o.composeForRounds()
		g.pass(queues, 0, &made)
	}
	if queues.push(g.peers.rounds[0].own, &made).Len() == 1 {
		g.advance(queues, 0)
	}
	if g.host != nil && !o.matched {
		g.host.takeSlots()
	}
	if !o.matched {
		o.checkDepartures()
	}
}

// composeForRounds carries the call's data if that is small. Each member on the way may hold everyone's.
func (o *operation) composeForRounds() offer {
	g, call := o.group, &o.call
	if g.offered == 1 {
		g.openRounds()
	}
	o.meta = call.descriptor(o.meta[:0], g.customer.Rank)
	o.inlineBytes = -1
	made := offer{ticket: g.offered, meta: o.meta, unserved: g.customer.AvoidsReducers()}
	if call.Kind == barrier || call.Codec != "" {
		return made
	}
	described := o.scheduled()
	bytes := max(totalBytes(call.Outputs)*described.Widening, described.Bytes)
	if call.Kind == Gather {
		bytes = described.Bytes * len(g.customer.Members)
	}
	if made.inline = g.peers.Carries(described) && g.takeInlineBudget(bytes); made.inline {
		o.inlineBytes = bytes
		if len(call.Inputs) > 0 {
			made.payload = call.Inputs[0].Data
		}
	}
	return made
}

// openRounds opens the links of agreement side by side, and not each when the first offer gets that far.
func (g *Group) openRounds() {
	for _, r := range g.peers.rounds {
		for _, member := range r.to {
			if index, hears := g.peers.inputFrom(member); !hears || g.peers.inputs[index].round >= g.peers.roundTo(member) {
				g.customer.Peer(member).Connect()
			}
		}
	}
}

// compose decides how a direct call's bytes will go: with the offer, by an exchange, or in later frames.
func (o *operation) compose() offer {
	g := o.group
	bytes, inline := 0, false
	for member := range g.customer.Members {
		if member != g.customer.Rank {
			bytes += len(o.call.sendsTo(member))
		}
	}
	o.meta = o.meta[:0]
	if g.host != nil && o.wantsExchange() {
		inline = !kinds[o.call.Kind].reduces && bytes <= local.SmallBytes && g.takeInlineBudget(bytes)
		o.meta = o.prepareExchange(o.meta, inline)
	}
	if o.exchange == nil && !inline {
		inline = !o.streams() && o.call.Codec == "" && g.takeInlineBudget(bytes)
	}
	o.inlineBytes = -1
	if inline {
		o.inlineBytes = bytes
	}
	preambleBytes := len(o.meta)
	o.meta = o.call.descriptor(o.meta, g.customer.Rank)
	return offer{ticket: g.offered, meta: o.meta, preambleBytes: preambleBytes, inline: inline, unserved: !inline && g.customer.AvoidsReducers()}
}

func (o *operation) sendToAll(made *offer) {
	g := o.group
	if g.offeredAhead {
		g.offeredAhead = false
		return
	}
	frame := made.frame(g, o.call.Name)
	var sends *Call
	if made.inline {
		sends = &o.call
	}
	if g.host == nil || !g.host.publish(&frame, sends) {
		g.sendToOthers(&frame, sends)
	}
}

func (g *Group) takeInlineBudget(bytes int) bool {
	fits := bytes <= schedule.MaxCarriedBytes && g.inlineBytes+bytes <= inlineBudgetBytes
	if fits {
		g.inlineBytes += bytes
	}
	return fits
}

// begin runs the operation once its last round is complete. The offers are valid only until it returns.
func (o *operation) begin(last *round, offers []offer) {
	g, customer := o.group, o.group.customer
	o.matched = true
	g.inlineBytes -= max(o.inlineBytes, 0)
	offers, inputs := g.peers.merging(last, offers)
	all, err := summarize(offers, inputs, len(customer.Members))
	if err != nil || all.count != len(customer.Members) {
		g.fail(wire.Malformed("the offers of %v do not speak for every member", &o.call))
		return
	}
	g.agreedSum += mix(all.ticket)
	if all.odd < 0 && all.balance == 0 && g.peers.Direct() && o.beginDirect(offers, all.inline) {
		return
	}
	o.dropExchange()
	switch {
	case all.odd >= 0:
		o.Complete(all.disagreement(o.call.Name, customer.Members))
	case all.balance != 0:
		o.compareSizes(all.ticket)
	case o.call.Kind == barrier:
		o.end()
		o.Settle()
	case o.call.Codec != "":
		o.Complete(nil)
	case !all.inline:
		o.move(all.ticket, all.unserved)
	default:
		if err := o.takeData(offers); err != nil {
			g.fail(err)
			return
		}
		o.Complete(nil)
	}
}

// beginDirect checks the data that came straight from each member, and reports whether that was all there is to do here.
func (o *operation) beginDirect(offers []offer, allInline bool) (begun bool) {
	g, customer := o.group, o.group.customer
	offers[customer.Rank].payload = o.call.sendsTo(customer.Rank)
	allExchange := true
	for member := range offers {
		made := &offers[member]
		if made.inline && len(made.payload) != len(o.call.receivesFrom(member)) {
			g.fail(wire.Malformed("%v came with %d bytes from rank %d", &o.call, len(made.payload), customer.Members[member]))
			return true
		}
		allExchange = allExchange && made.preambleBytes > 0
	}
	if begun = allExchange && !allInline && o.exchange != nil; begun {
		o.startExchange(offers)
	}
	return begun
}

// takeData writes the outputs of a call whose data came with the offers.
func (o *operation) takeData(offers []offer) error {
	g, call := o.group, &o.call
	switch {
	case !g.peers.Direct():
		data, err := o.mergeData(offers, len(g.customer.Members))
		if err != nil {
			return err
		}
		return o.deliver(data)
	case !kinds[call.Kind].reduces:
		for member := range offers {
			copyUnlessSame(call.receivesFrom(member), offers[member].payload)
		}
	case len(call.Outputs) > 0:
		g.sources = g.sources[:0]
		for member := range offers {
			g.sources = append(g.sources, offers[member].payload)
		}
		reduce.Fold(call.Op, call.Outputs[0].DType, call.Outputs[0].Data, g.sources)
		clear(g.sources)
	}
	return nil
}

func (o *operation) finish() {
	delete(o.group.agreed, o)
	o.Complete(nil)
}
