package collective

import (
	"github.com/gradwire/gradwire/core/fifo"
	"github.com/gradwire/gradwire/core/wire"
)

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
	held    wire.Waiting
}

func (o *offer) keep(g *Group, member int) {
	o.held = g.hold(g.customer.Members[member], &wire.Frame{Meta: o.terms, Payload: o.payload})
	o.terms, o.payload = o.held.Meta, o.held.Payload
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
		queue.At(queue.Len()-1).keep(g, member)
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

// position finds a waiting call's place in its venue's queues.
func (v *venue) position(call *operation) int {
	for i := v.calls.Len() - 1; i >= 0; i-- {
		if *v.calls.At(i) == call {
			return i
		}
	}
	return -1
}
