package server

import (
	"slices"
	"time"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/buffer"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/fifo"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/trace"
	"github.com/gradwire/gradwire/core/wire"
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

	group   *group
	update  *update
	request wire.Header
	lent    []*buffer.Buffer
	span    *trace.Span
}

// Program is the queue between a dedicated server and the threads of whoever started it.
// Any thread may call its exported methods.
type Program struct {
	Node  *core.Node
	kinds EventKind
	queue *fifo.Blocking[*Event]

	// Events get copies from a pool of their own, which outlives the node: it can stop while a thread holds one.
	pool   buffer.Pool
	taken  map[uint64]*Event
	lastID uint64
}

// RunProgram starts a dedicated server whose events of the given kinds go to the caller.
func RunProgram(process *core.Process, settings config.Config, kinds EventKind) (*Program, error) {
	if kinds&^(UpdateEvent|CommandEvent) != 0 {
		return nil, status.Errorf(status.Argument, "%d is not a mask of kinds of event", kinds)
	}
	p := &Program{kinds: kinds, queue: fifo.NewBlocking[*Event](), taken: map[uint64]*Event{}}
	node, err := process.RunServer(settings, func(node *core.Node) { p.Node, core.ServiceOf[*Server](node).program = node, p })
	if err != nil {
		return nil, err
	}
	node.Done.Watch(p.queue.Close)
	return p, nil
}

func (p *Program) takesUpdates() bool { return p != nil && p.kinds&UpdateEvent != 0 }

func (p *Program) offerUpdate(u *update) {
	s := u.shard
	offset, _ := s.grid.Span(s.part.First + u.index)
	event := &Event{Kind: UpdateEvent, Sender: config.Unset, Key: s.name, Offset: offset, DType: s.dtype.Accumulator(), group: s.group, update: u}
	if u.round == nil {
		event.Sender = s.group.Members[u.sender.member]
	}
	p.queue.Push(event)
}

func (g *group) command(sender int, frame *wire.Frame) {
	if p := g.server.program; p != nil && p.kinds&CommandEvent != 0 {
		p.queue.Push(&Event{Kind: CommandEvent, Sender: g.Members[sender], Head: int32(frame.Key),
			Body: slices.Clone(frame.Payload), group: g, request: frame.Header})
		return
	}
	g.refuse(sender, frame.Header, "it has no command handler; start it from a server program that sets one")
}

var errStopped = status.Errorf(status.Cancelled, "the server has stopped")

// Next passes an event to deliver, under the lock, where no Close can unmap it. It returns false if timeout passes first.
func (p *Program) Next(timeout time.Duration, deliver func(*Event)) (delivered bool, err error) {
	for !delivered && err == nil {
		queued, found := p.queue.Pop(timeout)
		if !found {
			if p.queue.Closed() {
				return false, errStopped
			}
			return false, nil
		}
		p.Node.Engine.Do(func() {
			var event *Event
			if event, err = p.take(queued); event != nil {
				deliver(event)
				delivered = true
			}
		})
	}
	return delivered, err
}

// take returns neither an event nor an error for one that nobody waits for any more.
func (p *Program) take(event *Event) (*Event, error) {
	if p.Node.Engine.Closed() {
		return nil, errStopped
	}
	u := event.update
	if u != nil && u.shard.freed() {
		u.Finish()
		return nil, nil
	}
	var failure error
	lend := func(data []byte) []byte {
		copied, err := p.pool.Copy(data)
		if err != nil {
			failure = err
			return nil
		}
		event.lent = append(event.lent, copied)
		return copied.Data
	}
	if u != nil {
		event.span = u.beginSpan("updater")
		event.Gradient, event.Value = lend(u.gradient.Data), lend(u.weights.Data)
	} else {
		event.Body = lend(event.Body)
	}
	if event.Spare = lend(make([]byte, SpareBytes)); failure != nil {
		event.release()
		if event.group.fail(failure); u != nil {
			u.abort()
		}
		return nil, nil
	}
	p.lastID++
	event.ID, event.CustomerID, p.taken[p.lastID] = p.lastID, event.group.CustomerID, event
	return event, nil
}

func (e *Event) release() {
	for _, lent := range e.lent {
		lent.Release()
	}
}

// Answer ends an event. failure is nil if it succeeded.
func (p *Program) Answer(id uint64, reply []byte, failure *string) (err error) {
	if len(reply) > wire.MaxPayloadBytes {
		return status.Errorf(status.Argument, "a reply has %d bytes; the limit is %d", len(reply), wire.MaxPayloadBytes)
	}
	p.Node.Engine.Do(func() {
		event := p.taken[id]
		if event == nil {
			err = status.Errorf(status.Argument, "%d is not the ID of an event that awaits its answer", id)
			return
		}
		delete(p.taken, id)
		if !p.Node.Engine.Closed() {
			event.answer(reply, failure)
		}
		event.release()
	})
	return err
}

func (e *Event) answer(reply []byte, failure *string) {
	e.span.End(nil)
	g, u := e.group, e.update
	switch {
	case u == nil && failure != nil:
		g.refuse(g.positions[e.Sender], e.request, *failure)
	case u == nil:
		g.reply(g.positions[e.Sender], e.request, nil, reply)
	case failure != nil:
		u.shard.fail(status.Errorf(status.PeerLost, "its updater failed: %s", *failure))
		u.abort()
	default:
		copy(u.gradient.Data, e.Value)
		u.narrow()
		u.Finish()
	}
}

// Rank is the server's, once the job has formed.
func (p *Program) Rank() (rank int, known bool) {
	p.Node.Engine.Do(func() {
		if roster := p.Node.Roster; roster != nil {
			rank, known = p.Node.ID-roster.Workers, true
		}
	})
	return rank, known
}

// Close stops the server, frees every event, and returns the job's outcome.
func (p *Program) Close() error {
	p.Node.Done.Cancel()
	p.Node.Engine.Do(func() {
		clear(p.taken)
		p.pool.Close()
	})
	return p.Node.Done.Result()
}
