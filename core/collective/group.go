// Package collective runs all-reduce and its kin among a group's members.
//
// Each member sends every other an offer: the call's terms and, if that is small, its data. So all members reach
// the same verdict by themselves, and a small call takes one hop. Large data moves only after all have agreed,
// which keeps early callers from filling the memory of late ones.
package collective

import (
	"slices"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/engine"
	"github.com/gradwire/gradwire/core/fifo"
	"github.com/gradwire/gradwire/core/wire"
)

// The kinds of frame. All but an offer name their operation by the Ticket of its first member's offer.
const (
	kindOffer        = iota // Meta: name, then terms. Payload if flagInline.
	kindBlock               // Chunk of what the sender copies to the receiver
	kindContribution        // Chunk of the sender's input, for its owner to reduce
	kindResult              // Chunk, reduced
)

const flagInline = 1

// Service is a node's collectives.
type Service struct {
	groups map[uint64]*Group
}

// Install adds the service to a node.
func Install(node *core.Node) {
	service := &Service{groups: map[uint64]*Group{}}
	node.Serve(service)
	node.Engine.Handle(wire.ServiceCollective, service.handle)
}

// Group is one customer's collectives. Its methods need the engine's lock.
type Group struct {
	// customer is nil until this node opens the group. Offers wait in early meanwhile.
	customer  *core.Customer
	positions map[int]int // of each member's node ID
	abandoned bool

	venues  map[string]*venue // by name, while any call or offer waits there
	spare   *venue
	running map[uint64]*operation // by ticket, once agreed
	early   []earlyFrame
	// unoffered holds a barrier that waits for earlier requests, and the unnamed calls that must not overtake it.
	unoffered fifo.Queue[*operation]

	tickets     uint64
	inlineBytes int // offered by operations that have not been agreed
	scratch     wire.Fields
	offers      []offer
	sources     [][]byte
}

// earlyFrame came before its group was opened here, or before the last offer of its operation.
type earlyFrame struct {
	from *engine.Peer
	wire.Held
}

// venue matches the calls of one name: the n-th of each member go together.
type venue struct {
	calls  fifo.Queue[*operation]
	offers []fifo.Queue[offer] // by member
}

// offer points into a frame that is on loan until keep is called.
type offer struct {
	ticket  uint64
	terms   []byte
	inline  bool
	payload []byte
	held    wire.Held
}

func (o *offer) keep() {
	o.held = wire.Hold(&wire.Frame{Meta: o.terms, Payload: o.payload})
	o.terms, o.payload = o.held.Meta, o.held.Payload
}

func (s *Service) group(id uint64) *Group {
	group := s.groups[id]
	if group == nil {
		group = &Group{venues: map[string]*venue{}, running: map[uint64]*operation{}}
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

func (g *Group) handle(from *engine.Peer, frame *wire.Frame) error {
	if g.abandoned {
		return nil
	}
	member, isMember := g.positions[from.ID]
	switch running := g.running[frame.Ticket]; {
	case g.customer == nil, isMember && frame.Kind != kindOffer && running == nil:
		g.early = append(g.early, earlyFrame{from, wire.Hold(frame)})
		return nil
	case !isMember:
		return wire.Malformed("a collective's frame came from outside its group")
	case frame.Kind == kindOffer:
		return g.takeOffer(member, frame)
	default:
		return running.take(member, frame)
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

func (g *Group) venue(name string) *venue {
	found := g.venues[name]
	if found == nil {
		if found, g.spare = g.spare, nil; found == nil {
			found = &venue{offers: make([]fifo.Queue[offer], len(g.customer.Members))}
		}
		g.venues[name] = found
	}
	return found
}

func (g *Group) takeOffer(member int, frame *wire.Frame) error {
	reader := wire.Read(frame.Meta)
	name := reader.Text()
	if err := reader.Err(); err != nil {
		return err
	}
	place := g.venue(name)
	queue := &place.offers[member]
	queue.Push(offer{ticket: frame.Ticket, terms: reader.Rest(), inline: frame.Flags&flagInline != 0, payload: frame.Payload})
	if queue.Len() > 1 || !g.match(name, place) {
		queue.At(queue.Len() - 1).keep()
	}
	return nil
}

// match starts the venue's oldest call if every member has offered it.
func (g *Group) match(name string, place *venue) bool {
	for i := range place.offers {
		if place.offers[i].Len() == 0 {
			return false
		}
	}
	waiting := 0
	g.offers = g.offers[:0]
	for i := range place.offers {
		g.offers = append(g.offers, place.offers[i].Pop())
		waiting += place.offers[i].Len()
	}
	call := place.calls.Pop()
	if waiting == 0 && name != "" {
		delete(g.venues, name)
		g.spare = place
	}
	call.begin(g.offers)
	for i := range g.offers {
		g.offers[i].held.Drop()
	}
	clear(g.offers)
	if len(g.early) > 0 {
		g.replayEarly()
	}
	// Only now: all that a departed member sent may have been among the early frames.
	if !call.Completed() {
		call.checkDepartures()
	}
	return true
}

// Start begins a call on a usable customer.
func (g *Group) Start(call *Call) (*core.Request, error) {
	if err := call.check(g.customer.Rank, len(g.customer.Members)); err != nil {
		return nil, err
	}
	started := &operation{group: g, call: *call}
	g.customer.Begin(&started.Request, started)
	if call.Name == "" && g.unoffered.Len() > 0 {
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
		for _, running := range g.running {
			running.checkDepartures()
		}
	}
}

// Dissolved implements core.Service.
func (s *Service) Dissolved(id uint64) { delete(s.groups, id) }

// Flush implements core.Client. A collective does not outlive a close.
func (g *Group) Flush(done func()) { done() }

// Unreported implements core.Client. A collective's failure is its own request's.
func (g *Group) Unreported() error { return nil }

// fail stops taking frames at once, for a failure that leaves an operation's state unsound.
func (g *Group) fail(cause error) {
	g.abandoned = true
	g.customer.Fail(cause)
}

// Abandon implements core.Client.
func (g *Group) Abandon() {
	for _, running := range g.running {
		running.releaseBuffers()
	}
	g.abandoned, g.venues, g.running, g.early = true, nil, nil, nil
}

// position finds a waiting call's place in its venue's queues.
func (v *venue) position(call *operation) int {
	for i := v.calls.Len() - 1; i >= 0; i-- {
		if *v.calls.At(i) == call {
			return i
		}
	}
	return -1
}

// nodes turns members' positions into node IDs.
func (g *Group) nodes(members []int) []int {
	nodes := slices.Clone(members)
	for i, member := range members {
		nodes[i] = g.customer.Members[member]
	}
	return nodes
}
