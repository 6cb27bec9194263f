// Package collective runs all-reduce and its kin among a group's members.
//
// Each member sends every other an offer: the call's terms and, if that is small, its data. So all members reach
// the same verdict by themselves, and a small call takes one hop. Large data moves only after all have agreed,
// which keeps early callers from filling the memory of late ones.
package collective

import (
	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/engine"
	"github.com/gradwire/gradwire/core/fifo"
	"github.com/gradwire/gradwire/core/trace"
	"github.com/gradwire/gradwire/core/wire"
)

// The kinds of frame. Those that carry an agreed operation's data name it by the Ticket of its first member's offer.
const (
	kindOffer        = iota // Meta: name, then terms. Payload if flagInline.
	kindBlock               // the next of what the sender copies to the receiver
	kindContribution        // Chunk of segment Key, on its way to the owner
	kindResult              // the same, reduced, on its way back
	kindEnlist              // to a dedicated server. Meta: members, op, dtype, bytes.
	kindQuit                // The sender is leaving in the middle of a large reduction.
	kindLetter              // Meta: name, spec. Payload if flagInline.
	kindAccept              // of a letter. Meta: a failure or none.
	kindParcel              // the next block of an accepted letter's data
)

const flagInline = 1

// Service is a node's collectives.
type Service struct {
	// MaxBacklogBytes bounds what each group holds for one node that is ahead of this one.
	MaxBacklogBytes int

	node   *core.Node
	groups map[uint64]*Group
}

// Install adds the service to a node.
func Install(node *core.Node) {
	service := &Service{MaxBacklogBytes: wire.MaxBacklogBytes, node: node, groups: map[uint64]*Group{}}
	node.Serve(service)
	node.Engine.Handle(wire.ServiceCollective, service.handle)
}

// Group is one customer's collectives. Its methods need the engine's lock.
type Group struct {
	node *core.Node
	id   uint64
	// customer is nil until this node opens the group, which a dedicated server never does. Offers wait in early meanwhile.
	customer  *core.Customer
	positions map[int]int // of each member's node ID
	abandoned bool

	venues   map[string]*venue // by name, while any call or offer waits there
	spare    *venue
	running  map[uint64]transfer     // by ticket
	agreed   map[*operation]struct{} // and running
	quitters map[int]bool            // by node ID
	early    []earlyFrame
	backlogs map[int]*wire.Backlog // of early frames, offers and letters, by node ID
	overrun  bool
	// unoffered holds a barrier that waits for earlier requests, and the unnamed calls that must not overtake it.
	unoffered fifo.Queue[*operation]

	mail

	topology                 topology
	localMembers             int
	mergedPlan, unmergedPlan []tree

	tickets     uint64
	inlineBytes int // offered by operations that have not been agreed
	scratch     wire.Fields
	offers      []offer
	sources     [][]byte
}

// transfer is the moving of an agreed operation's data.
type transfer interface {
	take(from *engine.Peer, frame *wire.Frame) error
	// awaited lists the nodes that it is waiting for.
	awaited() []int
	// release frees the buffers of one that will not finish.
	release()
}

// earlyFrame came before its group was opened here, or before the last offer of its operation.
type earlyFrame struct {
	from *engine.Peer
	wire.Waiting
}

func (s *Service) group(id uint64) *Group {
	group := s.groups[id]
	if group == nil {
		group = &Group{
			node: s.node, id: id, venues: map[string]*venue{}, running: map[uint64]transfer{}, agreed: map[*operation]struct{}{},
			quitters: map[int]bool{}, backlogs: map[int]*wire.Backlog{},
			mail: mail{sends: map[uint64]*Message{}, moving: map[parcelKey]*Message{}},
		}
		s.groups[id] = group
	}
	return group
}

// Attach gives a customer its collectives.
func Attach(customer *core.Customer) *Group {
	g := core.ServiceOf[*Service](customer.Node).group(customer.Group)
	g.customer, g.positions = customer, map[int]int{}
	for position, node := range customer.Members {
		g.positions[node] = position
	}
	customer.Attach(g)
	g.replayEarly()
	return g
}

func (s *Service) handle(from *engine.Peer, frame *wire.Frame) error {
	return s.group(frame.Group).handle(from, frame)
}

func (g *Group) header(kind uint8, ticket uint64) wire.Header {
	return wire.Header{Service: wire.ServiceCollective, Kind: kind, Group: g.id, Ticket: ticket}
}

func (g *Group) handle(from *engine.Peer, frame *wire.Frame) error {
	isData := frame.Kind >= kindBlock && frame.Kind <= kindResult
	switch running := g.running[frame.Ticket]; {
	case g.abandoned:
		return nil
	case isData && running != nil:
		return running.take(from, frame)
	case frame.Kind == kindEnlist:
		return g.enlist(frame)
	case isData || g.customer == nil:
		g.early = append(g.early, earlyFrame{from, g.hold(from.ID, frame)})
		return nil
	}
	switch member, isMember := g.positions[from.ID]; {
	case !isMember:
		return wire.Malformed("a collective's frame came from outside its group")
	case frame.Kind == kindOffer:
		return g.takeOffer(member, frame)
	case frame.Kind == kindQuit:
		g.quitters[from.ID] = true
		return nil
	case frame.Kind == kindLetter:
		return g.takeLetter(member, frame)
	case frame.Kind == kindAccept:
		return g.takeAcceptance(member, frame)
	default:
		return g.takeParcel(member, from, frame)
	}
}

func (g *Group) replayEarly() {
	early := g.early
	g.early = nil
	for i := range early {
		if err := g.handle(early[i].from, &early[i].Frame); err != nil {
			early[i].from.Break(err)
		}
		early[i].Drop()
	}
}

// Check refuses a bad call.
func (g *Group) Check(call *Call) error { return call.check(g.customer.Rank, len(g.customer.Members)) }

// Start begins any call but a Send or a Receive, on a usable customer.
func (g *Group) Start(call *Call) (*core.Request, error) {
	if err := g.Check(call); err != nil {
		return nil, err
	}
	started := &operation{group: g, call: *call}
	g.customer.Begin(&started.Request, started)
	started.Mutual()
	call.measure(started.Span)
	if call.Name == "" && g.unoffered.Len() > 0 {
		started.Span.Enter(trace.Queue)
		g.unoffered.Push(started)
	} else {
		started.offer()
	}
	return &started.Request, nil
}

// Barrier completes after the customer's earlier requests, once every member has called it.
// It takes one hop, and says nothing to servers.
func (g *Group) Barrier() *core.Request {
	started := &operation{group: g}
	g.customer.Begin(&started.Request, started)
	g.unoffered.Push(started)
	started.Span.Enter(trace.Queue)
	started.AfterEarlier(g.offerUntilNextBarrier)
	return &started.Request
}

// offerUntilNextBarrier runs when the first unoffered call, a barrier, has become the oldest request.
func (g *Group) offerUntilNextBarrier() {
	g.unoffered.Pop().offer()
	for g.unoffered.Len() > 0 && (*g.unoffered.At(0)).call.Kind != barrier {
		g.unoffered.Pop().offer()
	}
}

// Departed implements core.Service.
func (s *Service) Departed(id uint64) {
	for groupID, g := range s.groups {
		if (id != core.AllGroups && id != groupID) || g.customer == nil || g.abandoned {
			continue
		}
		for _, place := range g.venues {
			if place.calls.Len() > 0 {
				(*place.calls.At(place.calls.Len() - 1)).checkDepartures()
			}
		}
		for running := range g.agreed {
			running.checkDepartures()
		}
		g.checkDepartures()
	}
}

// Dissolved implements core.Service.
func (s *Service) Dissolved(id uint64) {
	if g := s.groups[id]; g != nil {
		g.release()
		delete(s.groups, id)
	}
}

// Flush implements core.Client. A collective does not outlive a close.
func (g *Group) Flush(done func()) { done() }

// Unreported implements core.Client. A collective's failure is its own request's.
func (g *Group) Unreported() error { return nil }

// fail stops taking frames at once, for a failure that leaves an operation's state unsound.
func (g *Group) fail(cause error) {
	if g.abandoned = true; g.customer == nil {
		g.node.Stop(cause) // a dedicated server, whose loss is all that the members can be told
		return
	}
	g.customer.Fail(cause)
}

// Abandon implements core.Client.
func (g *Group) Abandon() {
	quits := false
	for running := range g.agreed {
		quits = quits || running.streams()
	}
	for _, place := range g.venues {
		for i := range place.calls.Len() {
			quits = quits || (*place.calls.At(i)).streams()
		}
	}
	for member := 0; quits && member < len(g.customer.Members); member++ {
		g.customer.Peer(member).Post(&wire.Frame{Header: g.header(kindQuit, 0)})
	}
	g.release()
}

func (g *Group) release() {
	for _, running := range g.running {
		running.release()
	}
	g.abandoned, g.venues, g.running, g.agreed, g.early, g.mail = true, nil, nil, nil, nil, mail{}
}
