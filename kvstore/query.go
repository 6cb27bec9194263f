package kvstore

import (
	"cmp"
	"maps"
	"slices"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/engine"
	"github.com/gradwire/gradwire/core/wire"
)

// query is a request whose frames each get one reply.
type query struct {
	core.Request
	store   *Store
	name    string
	ticket  uint64
	owed    map[int]int // replies, by node ID
	take    replyTaker
	failure error
}

// replyTaker gets each reply that is not a refusal. An error means that the server broke the protocol.
type replyTaker func(from *engine.Peer, fields *wire.Reader, frame *wire.Frame) error

func (s *Store) beginQuery(q *query, name string, take replyTaker) *query {
	s.tickets++
	q.store, q.name, q.ticket, q.owed, q.take = s, name, s.tickets, map[int]int{}, take
	s.queries[q.ticket] = q
	s.Begin(&q.Request, q)
	return q
}

func (q *query) ask(server *engine.Peer, frame *wire.Frame) {
	frame.Ticket = q.ticket
	q.owed[server.ID]++
	server.Post(frame)
}

func (q *query) takeReply(from *engine.Peer, frame *wire.Frame) error {
	fields := wire.Read(frame.Meta)
	if q.owed[from.ID] == 0 {
		return wire.Malformed("%s got a reply too many", q.name)
	}
	if refusal := fields.Failure(); refusal != nil {
		q.failure = cmp.Or(q.failure, refusal)
	} else if err := cmp.Or(q.take(from, &fields, frame), fields.Err()); err != nil {
		return err
	}
	if q.owed[from.ID]--; q.owed[from.ID] == 0 {
		delete(q.owed, from.ID)
	}
	if len(q.owed) == 0 {
		delete(q.store.queries, q.ticket)
		q.Complete(q.failure)
	}
	return nil
}

func (q *query) Describe() string { return q.name }

func (q *query) Awaited() []int { return slices.Sorted(maps.Keys(q.owed)) }

func (q *query) Withdraw() bool {
	delete(q.store.queries, q.ticket)
	return true
}
