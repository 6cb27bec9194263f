package collective

import (
	"math"

	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/collective/local"
	"github.com/gradwire/gradwire/core/wire"
)

// matcher takes the calls of one name through the rounds of agreement. Each input of each round has a queue, so
// the n-th offers of all go together, and a call need not wait for the one before it to be agreed.
type matcher struct {
	name string
	// calls has this member's. The first offered of them are in some round, and the rest wait for earlier calls to end.
	calls   fifo.Queue[*operation]
	offered int
	offers  []fifo.Queue[offer] // by input
	waiting int                 // offers, in all the queues
	inquiry *inquiry            // nil unless a wait has been looked into
}

// offer is the announcement of a call, by one member or merged from several. It points into a frame or a slot that
// is on loan until keep is called.
type offer struct {
	// ticket is the number of the first member's offer.
	ticket uint64
	// meta is a preamble and then the descriptor. The preamble of a merged offer is a summary. That of another is what
	// an exchange needs, and is empty if the member has none to give.
	meta           []byte
	preambleBytes  int
	inline, merged bool
	// unserved says that the call must not use the dedicated servers. Members learn that at different times, so any one decides.
	unserved bool
	payload  []byte
	held     wire.Waiting
}

func (o *offer) keep(g *Group, member int) {
	o.held = g.hold(g.customer.Members[member], &wire.Frame{Meta: o.meta, Payload: o.payload})
	o.meta, o.payload = o.held.Meta, o.held.Payload
}

func (o *offer) exchange() []byte   { return o.meta[:o.preambleBytes] }
func (o *offer) descriptor() []byte { return o.meta[o.preambleBytes:] }

// frame has no payload yet. It lasts until the group's scratch space is used again.
func (o *offer) frame(g *Group, name string) wire.Frame {
	taken := uint64(0)
	if g.host != nil {
		taken = g.host.Taken()
	}
	g.scratch = append(g.scratch[:0].Text(name).Int(int(taken)).Int(o.preambleBytes), o.meta...)
	frame := wire.Frame{Header: g.header(kindOffer, o.ticket), Meta: g.scratch}
	if o.inline {
		frame.Flags = flagInline
	}
	if o.unserved {
		frame.Flags |= flagUnserved
	}
	return frame
}

func (g *Group) matcher(name string) *matcher {
	found := g.matchers[name]
	if found == nil {
		found = g.spare
		g.spare = nil
		if found == nil {
			found = &matcher{offers: make([]fifo.Queue[offer], len(g.placement().inputs))}
		}
		found.name = name
		g.matchers[name] = found
	}
	return found
}

func (v *matcher) isEmpty() bool { return v.waiting == 0 && v.calls.Len() == 0 }

// retire forgets a matcher that has nothing left. The one for unnamed calls will soon be needed again.
func (g *Group) retire(queues *matcher) {
	if !queues.isEmpty() {
		return
	}
	queues.inquiry = nil
	if queues.name != "" {
		delete(g.matchers, queues.name)
		g.spare = queues
	}
}

// takeFramedOffer first takes the member's earlier offers, which may be in slots.
func (g *Group) takeFramedOffer(member int, frame *wire.Frame) error {
	if shared := g.sharedHost(); shared != nil {
		shared.takeSlotsOf(member)
	}
	if g.abandoned {
		return nil
	}
	return g.takeOffer(member, &local.Offer{Number: frame.Ticket, Flags: frame.Flags, Meta: frame.Meta, Payload: frame.Payload})
}

func readOffer(arrived *local.Offer) (name []byte, acknowledged uint64, made offer, err error) {
	reader := wire.Read(arrived.Meta)
	name, taken, preambleBytes := reader.Bytes(), reader.Int(math.MaxInt), reader.Int(wire.MaxMetaBytes)
	if reader.Err() != nil || preambleBytes > len(reader.Rest()) {
		return nil, 0, made, wire.Malformed("an offer is cut short")
	}
	made = offer{ticket: arrived.Number, meta: reader.Rest(), preambleBytes: preambleBytes, inline: arrived.Flags&flagInline != 0, payload: arrived.Payload}
	made.unserved = arrived.Flags&flagUnserved != 0
	return name, uint64(taken), made, nil
}

func (g *Group) takeOffer(member int, arrived *local.Offer) error {
	name, acknowledged, made, err := readOffer(arrived)
	if err != nil {
		return err
	}
	index, isSource := g.placement().inputFrom(member)
	if !isSource {
		return wire.Malformed("an offer came by the wrong way")
	}
	if g.host != nil {
		if err := g.host.Took(member, arrived.Number, acknowledged); err != nil {
			return err
		}
	}
	queues := g.matchers[string(name)] // which allocates nothing
	if queues == nil {
		queues = g.matcher(string(name))
	}
	queues.inquiry.forget(index)
	from := &g.peers.inputs[index]
	made.merged = from.relayed
	queue := queues.push(index, &made)
	if queue.Len() > 1 || !g.advance(queues, from.round) {
		queue.At(queue.Len()-1).keep(g, member)
		if waiting := queues.firstUnoffered(); waiting != nil {
			waiting.checkOrder(queues, index)
		}
	}
	return nil
}

func (v *matcher) push(index int, made *offer) *fifo.Queue[offer] {
	v.waiting++
	v.offers[index].Push(*made)
	return &v.offers[index]
}

// advance takes the oldest call in a round through that and later ones, as far as their offers have come.
// It reports whether the call got through the first.
func (g *Group) advance(queues *matcher, index int) (advanced bool) {
	for rounds := g.peers.rounds; !g.abandoned && queues.isComplete(&rounds[index]); index++ {
		advanced = true
		if index == len(rounds)-1 {
			g.conclude(queues)
			break
		}
		call := *queues.calls.At(queues.beyond(rounds, index))
		merged, err := call.merge(&rounds[index], g.popOffers(queues, &rounds[index]))
		if err != nil {
			g.fail(err)
			break
		}
		merged.keep(g, g.customer.Rank)
		g.dropOffers()
		g.pass(queues, index+1, &merged)
		queues.push(rounds[index+1].own, &merged)
	}
	return advanced
}

func (v *matcher) isComplete(r *round) bool {
	for i := r.first; i < r.end; i++ {
		if v.offers[i].Len() == 0 {
			return false
		}
	}
	return true
}

// beyond counts the pending calls that have got through a round.
func (v *matcher) beyond(rounds []round, index int) (calls int) {
	for i := index + 1; i < len(rounds); i++ {
		calls += v.offers[rounds[i].own].Len()
	}
	return calls
}

// popOffers takes a round's oldest offers, which last until dropOffers.
func (g *Group) popOffers(queues *matcher, r *round) []offer {
	g.offers = g.offers[:0]
	for i := r.first; i < r.end; i++ {
		g.offers = append(g.offers, queues.offers[i].Pop())
	}
	queues.waiting -= len(g.offers)
	return g.offers
}

func (g *Group) dropOffers() {
	for i := range g.offers {
		g.offers[i].held.Drop()
	}
	clear(g.offers)
}

// pass sends what this member knows as it enters a round, unless agreement is direct.
func (g *Group) pass(queues *matcher, index int, known *offer) {
	frame := known.frame(g, queues.name)
	frame.Payload = known.payload
	for _, member := range g.peers.rounds[index].to {
		queues.inquiry.dismiss(member)
		g.customer.Peer(member).Send(&frame)
	}
}

// conclude begins the oldest call, whose last round is complete.
func (g *Group) conclude(queues *matcher) {
	last := &g.peers.rounds[len(g.peers.rounds)-1]
	offers := g.popOffers(queues, last)
	call := queues.calls.Pop()
	queues.offered--
	g.retire(queues)
	call.begin(last, offers)
	g.dropOffers()
	if len(g.early) > 0 {
		g.replayEarly(g.handle)
	}
	// Only now: all that a departed member sent may have been among the early frames.
	if !call.Completed() {
		call.checkDepartures()
	}
}

// firstUnoffered is nil if this member has offered all its calls, or there is no matcher.
func (v *matcher) firstUnoffered() *operation {
	if v == nil || v.calls.Len() == v.offered {
		return nil
	}
	return *v.calls.At(v.offered)
}

// offerAt is an input's offer for the call at a position. It is nil if that has yet to come, or has been merged.
// arrived tells those apart.
func (v *matcher) offerAt(p *peers, index, position int) (_ *offer, arrived bool) {
	position -= v.beyond(p.rounds, p.inputs[index].round)
	if position < 0 || position >= v.offers[index].Len() {
		return nil, position < 0
	}
	return v.offers[index].At(position), true
}

// position finds a waiting call's position in its matcher's queue.
func (v *matcher) position(call *operation) int {
	if v.calls.Len() > 0 && *v.calls.At(0) == call {
		return 0
	}
	for i := v.calls.Len() - 1; i >= 0; i-- {
		if *v.calls.At(i) == call {
			return i
		}
	}
	return -1
}
