package collective

import (
	"maps"
	"slices"
	"time"

	"github.com/gradwire/gradwire/core/wire"
)

// A member that waits for an offer knows only who owes it, and that one may be waiting in turn. So it asks, when a
// tick finds it waiting. The other answers at once with what it knows, asks those that it waits for, and answers again
// whenever they tell it something new. A node answers even while its program is busy, so only a frozen one is blamed for others.

const (
	// askInterval keeps a member from passing on every question of one tick.
	askInterval = 100 * time.Millisecond
	// latelyInterval is how long an answer stands for a wait that is over. It outlasts a tick.
	latelyInterval = 400 * time.Millisecond
	// maxNamed keeps an answer within a frame.
	maxNamed = 8192
)

// inquiry is what a matcher has asked, and been asked, about the next offers of its name.
type inquiry struct {
	questions map[int]*question // by input
	askers    map[int]bool      // by member
}

type question struct {
	asked time.Time
	open  bool
	blame
}

// blame says who holds an offer up.
type blame struct {
	// late are the members that have yet to offer the call. It is nil until an answer has come.
	late []int
	// holder is one of them that has made the call, but holds it behind another, or -1.
	holder int
	behind string
	// agreed is the holder's Group.agreedSum at that time.
	agreed uint64
}

// forget follows the arrival of an input's offer.
func (q *inquiry) forget(input int) {
	if q != nil {
		delete(q.questions, input)
	}
}

// dismiss follows an offer to a member, which answers its question.
func (q *inquiry) dismiss(member int) {
	if q != nil {
		delete(q.askers, member)
	}
}

func (v *matcher) inquire() *inquiry {
	if v.inquiry == nil {
		v.inquiry = &inquiry{questions: map[int]*question{}, askers: map[int]bool{}}
	}
	return v.inquiry
}

// missing lists the inputs of the first rounds that lack an offer for the call at a position.
func (g *Group) missing(queues *matcher, rounds, position int) (inputs []int) {
	for index, from := range g.peers.inputs {
		if _, arrived := queues.offerAt(g.peers, index, position); !arrived && from.round < rounds && from.member != g.customer.Rank {
			inputs = append(inputs, index)
		}
	}
	return inputs
}

func (g *Group) ask(queues *matcher, inputs []int) {
	now := g.node.Now()
	for _, index := range inputs {
		if g.peers.Direct() {
			return // Nobody speaks for another, and this member sees every offer.
		}
		asking := queues.inquire().questions[index]
		if asking == nil {
			asking = &question{blame: blame{holder: -1}}
			queues.inquiry.questions[index] = asking
		} else if asking.open || now.Sub(asking.asked) < askInterval {
			continue
		}
		asking.asked = now
		asking.open = true
		g.customer.Peer(g.peers.inputs[index].member).Post(&wire.Frame{Header: g.header(kindQuestion, 0), Meta: wire.Fields(nil).Text(queues.name)})
	}
}

// blame finds who holds up some missing inputs. Unless guess is set, it leaves out a relay that may yet answer.
func (g *Group) blame(queues *matcher, inputs []int, guess bool) blame {
	found := blame{holder: -1}
	for _, index := range inputs {
		var asked *question
		if queues.inquiry != nil {
			asked = queues.inquiry.questions[index]
		}
		silent := asked != nil && asked.open && g.node.Now().Sub(asked.asked) > askInterval
		switch from := g.peers.inputs[index]; {
		case asked != nil && asked.late != nil && !silent:
			found.late = append(found.late, asked.late...)
			if found.holder < 0 {
				found.holder, found.behind, found.agreed = asked.holder, asked.behind, asked.agreed
			}
		case guess || silent || !from.relayed:
			found.late = append(found.late, from.member)
		}
	}
	slices.Sort(found.late)
	found.late = slices.Compact(found.late)
	return found
}

// latecomers lists the nodes that a waiting call lacks, as last known, and asks again for the next time.
func (o *operation) latecomers(guess bool) (nodes []int) {
	g := o.group
	queues := g.matchers[o.call.Name]
	if queues == nil {
		return nil
	}
	inputs := g.missing(queues, len(g.peers.rounds), queues.position(o))
	late := g.blame(queues, inputs, guess).late
	g.ask(queues, inputs)
	// A wait that is shorter than a tick ends before its answer is needed, so that answer counts for the next.
	if len(late) == 0 && g.node.Now().Sub(g.lately.at) < latelyInterval {
		late = g.lately.late
	}
	for _, member := range late {
		if member != g.customer.Rank {
			nodes = append(nodes, g.customer.Members[member])
		}
	}
	return nodes
}

func (g *Group) takeQuestion(member int, frame *wire.Frame) error {
	reader := wire.Read(frame.Meta)
	name := reader.Text()
	if reader.Err() != nil || g.placement().roundTo(member) < 0 {
		return wire.Malformed("a question about a collective is cut short, or came by the wrong way")
	}
	queues := g.matcher(name)
	// With nothing under this name, the offer may have crossed the question. To keep it or pass it on would then leak.
	idle := queues.isEmpty()
	inputs := g.answer(queues, member, !idle)
	if idle {
		g.retire(queues)
		return nil
	}
	queues.inquire().askers[member] = true
	g.ask(queues, inputs)
	return nil
}

// answer tells a member who holds up its next offer from this one. It returns the inputs that are missing for that.
func (g *Group) answer(queues *matcher, member int, guess bool) []int {
	round := g.peers.roundTo(member)
	position := queues.beyond(g.peers.rounds, round-1)
	inputs := g.missing(queues, round, position)
	found := g.blame(queues, inputs, guess)
	if position >= queues.offered {
		found.late = append(found.late, g.customer.Rank)
	}
	if held := queues.firstUnoffered(); held != nil && queues.offered == 0 && held.waitsForOtherName() {
		found.holder, found.behind, found.agreed = g.customer.Rank, held.blocker.call.Name, g.agreedSum
	}
	frame := wire.Frame{Header: g.header(kindAnswer, 0)}
	frame.Turn = found.agreed
	frame.Meta = wire.Fields(nil).Text(queues.name).Ints(found.late[:min(len(found.late), maxNamed)]).Int(found.holder + 1).Text(found.behind)
	g.customer.Peer(member).Post(&frame)
	return inputs
}

func (g *Group) takeAnswer(member int, frame *wire.Frame) error {
	reader, members := wire.Read(frame.Meta), len(g.customer.Members)
	queues := g.matchers[reader.Text()]
	heard := blame{late: reader.Ints(members - 1), holder: reader.Int(members) - 1, behind: reader.Text(), agreed: frame.Turn}
	index, isSource := g.placement().inputFrom(member)
	if reader.Err() != nil || !isSource || queues == nil || queues.inquiry == nil || queues.inquiry.questions[index] == nil {
		return reader.Err() // The offer has come since.
	}
	asked := queues.inquiry.questions[index]
	isNews := !slices.Equal(asked.late, heard.late) || asked.holder != heard.holder || asked.agreed != heard.agreed
	asked.open = false
	asked.blame = heard
	if queues.offered > 0 {
		g.lately.at = g.node.Now()
		g.lately.late = g.blame(queues, g.missing(queues, len(g.peers.rounds), 0), false).late
		(*queues.calls.At(0)).checkHolder(&heard)
	}
	for _, asker := range slices.Sorted(maps.Keys(queues.inquiry.askers)) {
		if isNews && g.peers.roundTo(asker) > g.peers.inputs[index].round {
			g.answer(queues, asker, true)
		}
	}
	return nil
}
