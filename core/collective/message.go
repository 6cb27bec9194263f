package collective

import (
	"cmp"
	"slices"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/engine"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/trace"
	"github.com/gradwire/gradwire/core/wire"
)

// mail is a group's sends and receives. A sender posts a letter that describes its message, and holds it if it is
// small. The receiver accepts the letter once it has a call to match, and then any other data follows as parcels.
type mail struct {
	letters  []letter            // that no receive has matched, oldest first
	receives []*Message          // that no letter has matched, oldest first
	sends    map[uint64]*Message // that have yet to be accepted, by ticket
	// moving holds both ends of the messages whose parcels are on their way.
	moving map[parcelKey]*Message
}

// parcelKey names a message by its sender's position and ticket.
type parcelKey struct {
	sender   int
	ticket   uint64
	outgoing bool
}

type letter struct {
	sender int
	name   string
	spec   tensor.Spec
	offer
}

// Message is a send or a receive.
type Message struct {
	core.Request
	group *Group
	call  Call
	// peer is the other member's position. For a receive from any source, it is known once a letter has matched.
	peer        int
	inlineBytes int // negative if the letter carried no data
	parcels     *copying
}

// Source is the position of the member that a completed receive came from.
func (m *Message) Source() (int, error) {
	if m.call.Kind != Receive || !m.Completed() || m.Result() != nil {
		return 0, status.Errorf(status.Argument, "the request is not a receive that has succeeded, so it has no source")
	}
	return m.peer, nil
}

// Describe implements core.Operation.
func (m *Message) Describe() string { return m.call.String() }

// Awaited implements core.Operation.
func (m *Message) Awaited() []int {
	customer := m.group.customer
	if m.peer == AnySource {
		return slices.Delete(slices.Clone(customer.Members), customer.Rank, customer.Rank+1)
	}
	return customer.Members[m.peer : m.peer+1]
}

// Withdraw implements core.Withdrawable. Nobody has heard of a receive that has yet to match.
func (m *Message) Withdraw() bool {
	index := slices.Index(m.group.receives, m)
	if index >= 0 {
		m.group.receives = slices.Delete(m.group.receives, index, index+1)
	}
	return index >= 0
}

func (m *Message) checkDepartures() {
	if m.Completed() || m.parcels != nil && len(m.parcels.awaited()) == 0 {
		return
	}
	var departure error
	for _, node := range m.Awaited() {
		if departure = m.group.node.Departure(m.group.id, node); departure == nil {
			return
		}
	}
	if departure != nil {
		m.group.customer.Stranded(m, departure)
	}
}

// StartMessage begins a Send or a Receive on a usable customer. Barriers do not wait for it.
func (g *Group) StartMessage(call *Call) (*Message, error) {
	if err := call.check(g.customer.Rank, len(g.customer.Members)); err != nil {
		return nil, err
	}
	m := &Message{group: g, call: *call, peer: call.Root}
	m.Aside = true
	g.customer.Begin(&m.Request, m)
	call.measure(m.Span)
	m.Span.Enter(trace.Wait)
	if call.Kind == Send {
		m.send()
	} else if index := slices.IndexFunc(g.letters, m.matches); index >= 0 {
		waiting := g.letters[index]
		g.letters = slices.Delete(g.letters, index, index+1)
		m.receive(&waiting)
		waiting.held.Drop()
	} else {
		g.receives = append(g.receives, m)
	}
	m.checkDepartures()
	return m, nil
}

func (m *Message) matches(arrived letter) bool {
	return arrived.name == m.call.Name && (m.peer == AnySource || m.peer == arrived.sender)
}

func (m *Message) send() {
	g, input := m.group, m.call.Inputs[0]
	g.tickets++
	g.sends[g.tickets] = m
	frame := wire.Frame{Header: g.header(kindLetter, g.tickets), Meta: g.scratch[:0].Text(m.call.Name).Spec(input.Spec)}
	if m.inlineBytes = -1; g.takeInlineBudget(len(input.Data)) {
		m.inlineBytes, frame.Flags, frame.Payload = len(input.Data), flagInline, input.Data
	}
	g.customer.Peer(m.peer).Post(&frame)
}

func (g *Group) takeLetter(sender int, frame *wire.Frame) error {
	reader := wire.Read(frame.Meta)
	arrived := letter{sender, reader.Text(), reader.Spec(), offer{ticket: frame.Ticket, inline: frame.Flags&flagInline != 0, payload: frame.Payload}}
	if reader.Err() != nil || arrived.inline && len(arrived.payload) != arrived.spec.Bytes() {
		return wire.Malformed("a message does not fit its description")
	}
	index := slices.IndexFunc(g.receives, func(m *Message) bool { return m.matches(arrived) })
	if index < 0 {
		arrived.keep(g, sender)
		g.letters = append(g.letters, arrived)
		return nil
	}
	m := g.receives[index]
	g.receives = slices.Delete(g.receives, index, index+1)
	m.receive(&arrived)
	return nil
}

func (m *Message) receive(arrived *letter) {
	g, output := m.group, m.call.Outputs[0]
	members := g.customer.Members
	var refusal error
	if m.peer = arrived.sender; arrived.spec.DType != output.DType || arrived.spec.Bytes() != len(output.Data) {
		refusal = status.Errorf(status.Mismatch, "rank %d sent %v, but the %v of rank %d takes %v; give both the same dtype and number of elements",
			members[m.peer], arrived.spec, &m.call, members[g.customer.Rank], output.Spec)
	}
	g.customer.Peer(m.peer).Post(&wire.Frame{Header: g.header(kindAccept, arrived.ticket), Meta: wire.Fields(nil).Failure(refusal)})
	if refusal == nil && !arrived.inline {
		m.move(parcelKey{sender: m.peer, ticket: arrived.ticket}, nil, output.Data)
		return
	}
	if refusal == nil {
		copy(output.Data, arrived.payload)
	}
	m.Complete(refusal)
}

func (g *Group) takeAcceptance(receiver int, frame *wire.Frame) error {
	m, reader := g.sends[frame.Ticket], wire.Read(frame.Meta)
	if m == nil || m.peer != receiver {
		return wire.Malformed("a message that was never sent was accepted")
	}
	delete(g.sends, frame.Ticket)
	g.inlineBytes -= max(m.inlineBytes, 0)
	if refusal := cmp.Or(reader.Failure(), reader.Err()); refusal != nil || m.inlineBytes >= 0 {
		m.Complete(refusal)
	} else {
		m.move(parcelKey{ticket: frame.Ticket, outgoing: true}, m.call.Inputs[0].Data, nil)
	}
	return nil
}

func (m *Message) move(key parcelKey, outgoing, incoming []byte) {
	g := m.group
	g.moving[key] = m
	m.Span.Enter(trace.Transfer)
	m.parcels = &copying{group: g, ticket: key.ticket, kind: kindParcel, lanes: map[int]*lane{}, finished: func() {
		delete(g.moving, key)
		m.Complete(nil)
	}}
	m.parcels.open(g.customer.Peer(m.peer), m.call.Priority, outgoing, incoming)
	m.parcels.progress(0)
}

func (g *Group) takeParcel(sender int, from *engine.Peer, frame *wire.Frame) error {
	if m := g.moving[parcelKey{sender: sender, ticket: frame.Ticket}]; m != nil {
		return m.parcels.take(from, frame)
	}
	return errOutOfTurn
}

func (m *mail) checkDepartures() {
	for _, waiting := range m.receives {
		waiting.checkDepartures()
	}
	for _, waiting := range m.sends {
		waiting.checkDepartures()
	}
	for _, waiting := range m.moving {
		waiting.checkDepartures()
	}
}
