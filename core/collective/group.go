// Package collective runs all-reduce and its kin among a group's members, and messages between two of them.
//
// Each member makes an offer: the call's descriptor and, if that is small, its data. Offers are merged in the rounds
// that package schedule gives, until every member has the same summary of them all, and reaches the same verdict.
// Larger data then follows a schedule's plan, which a transfer executes, on several loops if it is large.
// A few members send their offers directly to each other, in one round. If they share a host, offers and data go
// through package local instead of frames.
//
// Invariants:
//   - The n-th calls of one name on each member go together. If their descriptors differ, no output is written.
//   - Large data moves only after all have agreed, which keeps early callers from filling the memory of late ones.
//   - Calls that share memory take effect in the order in which they were made.
//   - Once a group is abandoned it touches the caller's memory no more, and drops every frame.
package collective

import (
	"cmp"
	"time"

	"github.com/gradwire/gradwire/core/collective/local"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/observe/trace"
	"github.com/gradwire/gradwire/core/wire"
)

// The kinds of frame. Those that carry an agreed operation's data name it by the Ticket of its first member's offer.
const (
	kindOffer        = iota // Meta: name, offers taken, preamble, then descriptor. Payload if flagInline.
	kindContribution        // Chunk of segment Key, on its way up
	kindResult              // the same on its way down, or only the credit for it
	kindBegun               // The sender has begun its transfer.
	kindEnlist              // to a dedicated server. Meta: op, dtype, bytes. Payload: members.
	kindQuestion            // Who holds up the receiver's next offer to the sender? Meta: name.
	kindAnswer              // Meta: name, then a blame, whose agreed is in Turn.
	kindEnvelope            // Meta: name, spec. Payload if flagInline.
	kindAccept              // of an envelope. Meta: a failure or none.
	kindControl             // Meta: where the sender's control block lies in its region
	kindWake                // The sender has written to its control block while the receiver slept.
	kindLaneEnded           // from another loop of the same node. Meta: a failure or none.
	kindProbe               // Is the receiver awake, and who is not? Meta: wave.
	kindSilence             // the answer. Meta: the sender's wave, silent nodes, and the wave that last found each.
	kindFollow              // The sender stands in, and asks to hear of calls. Meta: how many waits and calls it has ended.
	kindAnnounce            // Meta: name, then op and spec if zeros can serve the call.
)

const (
	flagInline   = 1 << iota // of an offer or an envelope
	flagPartial              // of a contribution
	flagMessage              // of a result that is an accepted envelope's data
	flagUnserved             // of an offer
)

// Group is one customer's collectives. Its methods need the loop's lock.
type Group struct {
	node *node.Node
	lane
	// lanesUsed is the last of the other loops that has had a share of a transfer.
	lanesUsed int
	// customer is nil until this node opens the group, which a dedicated server never does. Offers wait in early meanwhile.
	customer  *node.Customer
	positions map[int]int // of each member's node ID

	matchers map[string]*matcher // by name, while any call or offer waits there
	spare    *matcher
	agreed   map[*operation]struct{} // and running

	// The memory of pending collectives, which wait for each other, and that of messages and keyed calls, which cannot.
	ordered, unordered usage
	claims             uint64

	messages

	peers      *peers // nil until the first call or offer
	departures departures
	// agreedSum is the same on members that have agreed on the same calls.
	agreedSum uint64
	// lately has the latecomers of the last wait that was looked into.
	lately struct {
		at   time.Time
		late []int
	}
	stall *stall // nil until a transfer's wait has been looked into

	standIn  *standIn  // nil unless this member stands in
	follower *follower // nil unless the previous one does
	waits    int       // the StandIn calls that have ended

	host   *host // nil unless the members share one
	placed bool  // host has been decided
	// exchanged counts the calls that went by an exchange, by the way of this member's data.
	exchanged [local.Staged + 1]int

	// offeredAhead says that the next operation's offer has been published already. aheadMeta is its descriptor.
	offeredAhead bool
	aheadMeta    wire.Fields

	pending int        // operations
	last    *operation // the latest to start, which the next may reuse

	offered     uint64 // An offer's ticket is its number, from 1.
	tickets     uint64 // of messages
	inlineBytes int    // offered by operations that have not been agreed

	// Scratch space.
	scratch, mergedMeta wire.Fields
	mergedData          []byte
	offers              []offer
}

// Attach gives a customer its collectives.
func Attach(customer *node.Customer) *Group {
	g := node.ServiceOf[*Service](customer.Node).group(customer.Group)
	g.customer = customer
	g.positions = map[int]int{}
	for position, node := range customer.Members {
		g.positions[node] = position
	}
	g.departures.stale = true
	customer.Attach(g)
	g.replayEarly(g.handle)
	return g
}

// placement is a member's place in the schedules. The job must have formed.
func (g *Group) placement() *peers {
	if g.peers == nil {
		g.peers = newPeers(g.node, g.customer.Members, len(g.customer.Reducers()))
	}
	return g.peers
}

func (g *Group) handle(from *loop.Peer, frame *wire.Frame) error {
	switch {
	case g.abandoned:
		return nil
	case isData(frame):
		return g.takeData(from, frame)
	case frame.Kind == kindEnlist:
		return g.enlist(frame)
	case frame.Kind == kindLaneEnded:
		return g.takeLaneEnd(from, frame)
	case frame.Kind == kindProbe:
		return g.takeProbe(from, frame)
	case frame.Kind == kindSilence:
		return g.takeSilence(from, frame)
	case g.customer == nil:
		g.postpone(from, frame)
		return nil
	}
	switch member, isMember := g.positions[from.ID]; {
	case !isMember:
		return wire.Malformed("a collective's frame came from outside its group")
	case frame.Kind == kindOffer:
		return g.takeFramedOffer(member, frame)
	case frame.Kind == kindControl:
		return g.takeControl(member, from, frame)
	case frame.Kind == kindWake:
		return nil
	case frame.Kind == kindQuestion:
		return g.takeQuestion(member, frame)
	case frame.Kind == kindAnswer:
		return g.takeAnswer(member, frame)
	case frame.Kind == kindFollow:
		return g.takeFollow(member, frame)
	case frame.Kind == kindAnnounce:
		return g.takeAnnouncement(member, frame)
	case frame.Kind == kindEnvelope:
		return g.takeEnvelope(member, frame)
	case frame.Kind == kindAccept:
		return g.takeAcceptance(member, frame)
	default:
		return g.takeMessageData(member, from, frame)
	}
}

func (g *Group) check(call *Call) error { return call.check(g.customer.Rank, len(g.customer.Members)) }

// Start begins any call but a Send or a Receive, on a usable customer. Calls that share memory take effect in order.
func (g *Group) Start(call *Call) (*node.Request, error) { return g.start(call, nil) }

// Agree is Start for a call with a Codec. Later calls on its memory wait until the caller releases the claim.
func (g *Group) Agree(call *Call, claim *Claim) (*node.Request, error) { return g.start(call, claim) }

func (g *Group) start(call *Call, claim *Claim) (*node.Request, error) {
	if err := g.check(call); err != nil {
		return nil, err
	}
	return g.admit(call, claim)
}

func (g *Group) admit(call *Call, claim *Claim) (*node.Request, error) {
	switch {
	case call.Kind == StandIn:
		return g.startStandIn(call)
	case g.standIn != nil && g.standIn.closing != nil:
		return nil, errStandingIn(call)
	}
	return g.startChecked(call, claim)
}

func (g *Group) startChecked(call *Call, claim *Claim) (*node.Request, error) {
	started := g.newOperation()
	started.call = *call
	started.reusable = claim == nil
	started.claim = cmp.Or(claim, &started.ownClaim)
	started.claim.operation = started
	g.describe(started.claim, &started.call)
	if earlier := g.unordered.conflict(started.claim); earlier != nil {
		return nil, errConflict(started.claim, earlier)
	}
	g.ordered.add(started.claim)
	g.begin(started)
	if g.placement().OneHost() {
		started.Mutual() // A core that is handed on hastens no other host.
	}
	call.measure(started.Span)
	queues := g.matcher(call.Name)
	queues.calls.Push(started)
	if queues.firstUnoffered() != started || started.mustWait(queues) {
		started.Span.Enter(trace.Queue)
	} else {
		started.offer(queues)
	}
	return &started.Request, nil
}

// newOperation reuses the last one, if its caller has given it back.
func (g *Group) newOperation() *operation {
	if g.last != nil && g.last.recycled.Load() {
		*g.last = operation{group: g, meta: g.last.meta}
	} else {
		g.last = &operation{group: g}
	}
	return g.last
}

// Recycle gives back a request that has succeeded, and that the caller will not touch again. It needs no lock.
// It reports whether nothing refers to the call's tensors any more, so that their memory may be reused too.
func Recycle(request *node.Request) bool {
	ended, isCollective := request.Operation().(*operation)
	if !isCollective || !ended.reusable {
		return false
	}
	ended.recycled.Store(true)
	return true
}

func (g *Group) begin(started *operation) {
	g.customer.Begin(&started.Request, started)
	g.pending++
	if shared := g.sharedHost(); shared != nil {
		shared.watch()
	}
}

// sendToOthers sends a frame to every other member, with what a call has for each if sends is not nil.
func (g *Group) sendToOthers(frame *wire.Frame, sends *Call) {
	for member := range g.customer.Members {
		if member == g.customer.Rank {
			continue
		}
		if sends != nil {
			frame.Payload = sends.sendsTo(member)
		}
		g.customer.Peer(member).Send(frame)
	}
}

// Barrier completes after the customer's earlier requests, once every member has called it.
// It says nothing to servers.
func (g *Group) Barrier() *node.Request {
	started := &operation{group: g}
	g.begin(started)
	g.matcher("").calls.Push(started)
	started.Span.Enter(trace.Queue)
	started.AfterEarlier(started.resume)
	return &started.Request
}

func (g *Group) dissolve(mayBeRead bool) {
	g.release()
	if g.host != nil {
		g.host.Close(mayBeRead)
	}
	delete(g.service.groups, g.id)
}

// Flush implements node.Attachment. A collective does not outlive a close.
func (g *Group) Flush(done func()) { done() }

// Unreported implements node.Attachment. A collective's failure is its own request's.
func (g *Group) Unreported() error { return nil }

// fail stops taking frames at once, for a failure that leaves an operation's state unsound.
func (g *Group) fail(cause error) {
	g.abandoned = true
	if g.customer == nil {
		// A dedicated server has no customer to fail. It stops, and the members hear that it was lost.
		g.node.Stop(cause)
		return
	}
	g.customer.Fail(cause)
}

// Abandon implements node.Attachment.
func (g *Group) Abandon() { g.release() }

func (g *Group) release() {
	g.stop()
	g.stopLanes()
	if g.host != nil {
		g.host.Quit()
	}
	g.last = nil
	g.matchers, g.agreed = nil, nil
	g.messages = messages{}
}
