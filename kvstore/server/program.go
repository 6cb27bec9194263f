package server

import (
	"slices"
	"sync"
	"time"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/observe/trace"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/shard"
)

// EventKind is a bit of gradwire.h's event mask.
type EventKind int32

// The kinds.
const (
	UpdateEvent EventKind = 1 << iota
	CommandEvent
)

// SpareBytes is the size of Event.Spare.
const SpareBytes = 2048

// Event is work for a server program. Its slices are mapped memory, valid until it is answered or the program closes.
type Event struct {
	ID         uint64
	Kind       EventKind
	CustomerID int64
	Sender     int // a node ID, or config.Unset for a round's sum

	Key             string // as users write it
	Offset          int
	DType           tensor.DType
	Gradient, Value []byte

	Head int32
	Body []byte

	// Spare is for whoever passes the event on.
	Spare []byte

	group *group
	// An update has shard and offer, and a command has asker and ticket.
	shard  *hosted
	offer  *shard.Offer
	asker  *loop.Peer
	ticket uint64
	lent   []*buffer.Buffer
	span   *trace.Span
}

// Program is the queue between a dedicated server's loops and the threads of whoever started it.
// Any thread may call its exported methods.
type Program struct {
	Node  *node.Node
	kinds EventKind
	queue *fifo.Blocking[*Event]

	// mutex guards the rest. It is taken before a loop's lock, and never by a loop.
	mutex sync.Mutex
	// Events get copies from a pool of their own, since the node can stop while a thread holds one.
	pool   buffer.Pool
	taken  map[uint64]*Event
	lastID uint64
}

// RunProgram starts a dedicated server whose events of the given kinds go to the caller.
func RunProgram(process *node.Process, settings config.Config, kinds EventKind) (*Program, error) {
	if kinds&^(UpdateEvent|CommandEvent) != 0 {
		return nil, status.Errorf(status.Argument, "%d is not a mask of kinds of event", kinds)
	}
	p := &Program{kinds: kinds, queue: fifo.NewBlocking[*Event](), taken: map[uint64]*Event{}}
	started, err := process.RunServer(settings, func(site *node.Site) node.Server { return install(site, p) })
	if err != nil {
		return nil, err
	}
	p.Node = started
	started.Done.Watch(p.queue.Close)
	return p, nil
}

// takes may be called on nil.
func (p *Program) takes(kind EventKind) bool { return p != nil && p.kinds&kind != 0 }

func (p *Program) offer(h *hosted, offer *shard.Offer) {
	key := h.shard.Layout()
	event := &Event{
		Kind: UpdateEvent, Sender: config.Unset, Key: key.Name, Offset: offer.Offset, DType: key.Spec.DType.Accumulator(),
		group: h.group, shard: h, offer: offer,
	}
	if offer.Sender >= 0 {
		event.Sender = h.group.Members[offer.Sender]
	}
	p.queue.Push(event)
}

// command may be called on nil.
func (p *Program) command(g *group, sender int, ticket uint64, command *protocol.Command) {
	event := &Event{
		Kind: CommandEvent, Sender: g.Members[sender], Head: command.Head, Body: slices.Clone(command.Data),
		group: g, asker: g.members[sender].peer, ticket: ticket,
	}
	if p.takes(CommandEvent) {
		p.queue.Push(event)
	} else {
		event.answer(nil, new("it has no command handler; start it from a server program that sets one"))
	}
}

var errStopped = status.Errorf(status.Cancelled, "the server has stopped")

// Next passes an event to deliver, during which no Close can unmap it. It returns false if timeout passes first.
func (p *Program) Next(timeout time.Duration, deliver func(*Event)) (delivered bool, err error) {
	for !delivered && err == nil {
		event, found := p.queue.Pop(timeout)
		if !found && p.queue.Closed() {
			return false, errStopped
		}
		if !found {
			return false, nil
		}
		delivered, err = p.take(event, deliver)
	}
	return delivered, err
}

// take returns false for an event that nobody waits for any more.
func (p *Program) take(event *Event, deliver func(*Event)) (taken bool, err error) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	owner := event.group.server.site.Loop
	owner.Do(func() {
		if owner.Closed() {
			err = errStopped
		} else if event.shard == nil || !event.shard.freed {
			taken = event.copyTo(&p.pool)
		}
	})
	if taken {
		p.lastID++
		event.ID = p.lastID
		event.CustomerID = event.group.CustomerID
		p.taken[event.ID] = event
		deliver(event)
	}
	return taken, err
}

// copyTo fails the group, and returns false, if memory runs out.
func (e *Event) copyTo(pool *buffer.Pool) bool {
	var failure error
	lend := func(data []byte) []byte {
		copied, err := pool.Copy(data)
		if err != nil {
			failure = err
			return nil
		}
		e.lent = append(e.lent, copied)
		return copied.Data
	}
	if e.offer != nil {
		e.span = e.shard.shard.BeginSpan(e.offer)
		e.Gradient = lend(e.offer.Gradient.Data)
		e.Value = lend(e.offer.Weights.Data)
	} else {
		e.Body = lend(e.Body)
	}
	e.Spare = lend(make([]byte, SpareBytes))
	if failure != nil {
		e.release()
		e.group.fail(failure)
	}
	return failure == nil
}

func (e *Event) release() {
	for _, lent := range e.lent {
		lent.Release()
	}
}

// Answer ends an event. failure is nil if it succeeded.
func (p *Program) Answer(id uint64, reply []byte, failure *string) error {
	if len(reply) > wire.MaxPayloadBytes {
		return status.Errorf(status.Argument, "a reply has %d bytes; the limit is %d", len(reply), wire.MaxPayloadBytes)
	}
	p.mutex.Lock()
	defer p.mutex.Unlock()
	event := p.taken[id]
	if event == nil {
		return status.Errorf(status.Argument, "%d is not the ID of an event that awaits its answer", id)
	}
	delete(p.taken, id)
	owner := event.group.server.site.Loop
	owner.Do(func() {
		if !owner.Closed() {
			event.answer(reply, failure)
		}
	})
	event.release()
	return nil
}

func (e *Event) answer(reply []byte, failure *string) {
	e.span.End(nil)
	g := e.group
	switch {
	case e.offer == nil && e.asker != g.members[g.positions[e.Sender]].peer:
		// The asker has departed, and its replacement would take the reply for that to a ticket of its own.
	case e.offer == nil:
		done := &protocol.Done{Data: reply}
		if failure != nil {
			done = &protocol.Done{Refusal: status.Errorf(status.Argument, "%s refused command %d: %s", g.Server, e.Head, *failure)}
		}
		g.post(g.positions[e.Sender], protocol.Address{Ticket: e.ticket}, done)
	case e.shard.freed:
	case failure != nil:
		g.fail(status.Errorf(status.PeerLost, "key %s: its updater failed: %s", e.Key, *failure))
	default:
		copy(e.offer.Gradient.Data, e.Value)
		e.shard.notify(0, shard.Updated{Offer: e.offer})
	}
}

// Rank is the server's, once the job has formed.
func (p *Program) Rank() (rank int, known bool) {
	p.Node.Loop.Do(func() {
		if roster := p.Node.Roster; roster != nil {
			rank, known = p.Node.ID-roster.Workers, true
		}
	})
	return rank, known
}

// Close stops the server, frees every event, and returns the job's outcome.
func (p *Program) Close() error {
	p.Node.Done.Cancel()
	p.mutex.Lock()
	defer p.mutex.Unlock()
	clear(p.taken)
	p.pool.Close()
	return p.Node.Done.Result()
}
