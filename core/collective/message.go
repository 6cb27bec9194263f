package collective

import (
	"cmp"
	"slices"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective/schedule"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/observe/trace"
	"github.com/gradwire/gradwire/core/wire"
)

// messages holds a group's sends and receives, and matches them as MPI does. A sender posts an envelope that describes
// its message, with the data if that is small. The receiver accepts the envelope once it has a call to match, and then
// any other data follows in a transfer.
type messages struct {
	unexpected []envelope          // that no receive has matched, oldest first
	posted     []*Message          // receives that no envelope has matched, oldest first
	sends      map[uint64]*Message // that have yet to be accepted, by ticket
	// moving holds both ends of the messages whose data is on its way.
	moving map[messageKey]*Message
}

// messageKey names a message by its sender's position and ticket.
type messageKey struct {
	sender   int
	ticket   uint64
	outgoing bool
}

type envelope struct {
	sender int
	name   string
	spec   tensor.Spec
	offer
}

// Message is a send or a receive.
type Message struct {
	node.Request
	group *Group
	call  Call
	claim Claim
	// peer is the other member's position. For a receive from any source, it is known once an envelope has matched.
	peer        int
	inlineBytes int // negative if the envelope carried no data
	transfer    *transfer
}

// Source is the position of the member that a completed receive came from.
func (m *Message) Source() (int, error) {
	if m.call.Kind != Receive || !m.Completed() || m.Result() != nil {
		return 0, status.Errorf(status.Argument, "the request is not a receive that has succeeded, so it has no source")
	}
	return m.peer, nil
}

// Complete also frees the message's memory for later calls.
func (m *Message) Complete(err error) {
	m.claim.Release()
	m.Request.Complete(err)
}

// Describe implements node.Operation.
func (m *Message) Describe() string { return m.call.String() }

// Awaited implements node.Operation.
func (m *Message) Awaited() []int {
	customer := m.group.customer
	if m.peer == AnySource {
		return slices.Delete(slices.Clone(customer.Members), customer.Rank, customer.Rank+1)
	}
	return customer.Members[m.peer : m.peer+1]
}

// Kind implements node.Observable.
func (m *Message) Kind() string { return kinds[m.call.Kind].name }

// Observe implements node.Observable.
func (m *Message) Observe() ([]int, bool) { return m.Awaited(), m.transfer == nil }

// Withdraw implements node.Withdrawable. Nobody has heard of a receive that has yet to match.
func (m *Message) Withdraw() bool {
	index := slices.Index(m.group.posted, m)
	if index >= 0 {
		m.group.posted = slices.Delete(m.group.posted, index, index+1)
		m.claim.Release()
	}
	return index >= 0
}

// checkDepartures fails the group if every member that the message could be waiting for has gone.
func (m *Message) checkDepartures() {
	if m.Completed() || m.transfer != nil && !m.transfer.needsPeers() {
		return
	}
	var departure error
	for _, node := range m.Awaited() {
		if departure = m.group.node.Departure(m.group.id, node); departure == nil {
			return
		}
	}
	if departure != nil {
		m.group.strand(m, departure)
	}
}

// StartMessage begins a Send or a Receive on a usable customer. Barriers do not wait for it.
func (g *Group) StartMessage(call *Call) (*Message, error) {
	m := &Message{group: g, call: *call, peer: call.Root}
	if err := g.Reserve(&m.call, &m.claim); err != nil {
		return nil, err
	}
	m.Aside = true
	g.customer.Begin(&m.Request, m)
	call.measure(m.Span)
	m.Span.Enter(trace.Wait)
	if call.Kind == Send {
		m.send()
	} else if index := slices.IndexFunc(g.unexpected, m.matches); index >= 0 {
		waiting := g.unexpected[index]
		g.unexpected = slices.Delete(g.unexpected, index, index+1)
		m.receive(&waiting)
		waiting.held.Drop()
	} else {
		g.posted = append(g.posted, m)
	}
	m.checkDepartures()
	return m, nil
}

func (m *Message) matches(arrived envelope) bool {
	return arrived.name == m.call.Name && (m.peer == AnySource || m.peer == arrived.sender)
}

func (m *Message) send() {
	g, input := m.group, m.call.Inputs[0]
	g.tickets++
	g.sends[g.tickets] = m
	frame := wire.Frame{Header: g.header(kindEnvelope, g.tickets), Meta: g.scratch[:0].Text(m.call.Name).Spec(input.Spec)}
	m.inlineBytes = -1
	if g.takeInlineBudget(len(input.Data)) {
		m.inlineBytes = len(input.Data)
		frame.Flags = flagInline
		frame.Payload = input.Data
		m.claim.Release() // Post copies the data.
	}
	g.customer.Peer(m.peer).Post(&frame)
}

func (g *Group) takeEnvelope(sender int, frame *wire.Frame) error {
	reader := wire.Read(frame.Meta)
	arrived := envelope{sender, reader.Text(), reader.Spec(), offer{ticket: frame.Ticket, inline: frame.Flags&flagInline != 0, payload: frame.Payload}}
	if reader.Err() != nil || arrived.inline && len(arrived.payload) != arrived.spec.Bytes() {
		return wire.Malformed("a message does not fit its description")
	}
	index := slices.IndexFunc(g.posted, func(m *Message) bool { return m.matches(arrived) })
	if index < 0 {
		arrived.keep(g, sender)
		g.unexpected = append(g.unexpected, arrived)
		return nil
	}
	m := g.posted[index]
	g.posted = slices.Delete(g.posted, index, index+1)
	m.receive(&arrived)
	return nil
}

func (m *Message) receive(arrived *envelope) {
	g, output := m.group, m.call.Outputs[0]
	members := g.customer.Members
	var refusal error
	m.peer = arrived.sender
	if arrived.spec.DType != output.DType || arrived.spec.Bytes() != len(output.Data) {
		refusal = status.Errorf(status.Mismatch, "rank %d sent %v, but the %v of rank %d takes %v; give both the same dtype and number of elements",
			members[m.peer], arrived.spec, &m.call, members[g.customer.Rank], output.Spec)
	}
	g.customer.Peer(m.peer).Post(&wire.Frame{Header: g.header(kindAccept, arrived.ticket), Meta: wire.Fields(nil).Failure(refusal)})
	if refusal == nil && !arrived.inline {
		m.move(messageKey{sender: m.peer, ticket: arrived.ticket}, nil, output.Data)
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
		m.move(messageKey{ticket: frame.Ticket, outgoing: true}, m.call.Inputs[0].Data, nil)
	}
	return nil
}

func (m *Message) move(key messageKey, input, output []byte) {
	g := m.group
	g.moving[key] = m
	m.Span.Enter(trace.Transfer)
	m.transfer = g.newTransfer(key.ticket, m.call.Priority, wire.MaxPayloadBytes)
	m.transfer.header.Flags = flagMessage
	m.transfer.finished = func() {
		delete(g.moving, key)
		m.Complete(nil)
	}
	step := schedule.Message(m.peer, len(input)+len(output), key.outgoing)
	new(flow).open(m.transfer, &step, g.customer.Members, input, output)
	m.transfer.progress(0)
}

func (g *Group) takeMessageData(sender int, from *loop.Peer, frame *wire.Frame) error {
	if m := g.moving[messageKey{sender: sender, ticket: frame.Ticket}]; m != nil {
		return m.transfer.take(from, frame)
	}
	return errOutOfTurn
}

func (m *messages) checkDepartures() {
	for _, waiting := range m.posted {
		waiting.checkDepartures()
	}
	for _, waiting := range m.sends {
		waiting.checkDepartures()
	}
	for _, waiting := range m.moving {
		waiting.checkDepartures()
	}
}
