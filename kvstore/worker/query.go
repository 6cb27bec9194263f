package worker

import (
	"cmp"
	"maps"
	"slices"

	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// query is a request whose messages each get a reply.
type query struct {
	node.Request
	store *Store
	name  string
	take  replyTaker
	// Its messages have consecutive tickets, from first. owed has the node that owes each its reply.
	first   uint64
	owed    map[uint64]int
	failure error
}

// replyTaker gets each reply that is not a refusal, with its message's position. An error means that the server broke the protocol.
type replyTaker func(request int, reply protocol.Message) error

// beginQuery takes a nil replyTaker to ignore the replies. The query must ask at least once, before the lock is released.
func (s *Store) beginQuery(name string, take replyTaker) *query {
	q := new(query)
	q.begin(s, name, take)
	return q
}

func (q *query) begin(s *Store, name string, take replyTaker) {
	*q = query{store: s, name: name, take: take, first: s.tickets + 1, owed: map[uint64]int{}}
	s.Begin(&q.Request, q)
}

// expect returns the ticket of the query's next message, which is for the given node.
func (q *query) expect(node int) uint64 {
	ticket := q.store.newTicket()
	q.store.queries[ticket] = q
	q.owed[ticket] = node
	return ticket
}

func (q *query) askPart(part *channel, message protocol.Message) {
	part.request(q.expect(part.peer.ID), message)
}

func (q *query) takeReply(ticket uint64, reply protocol.Message) error {
	if done, is := reply.(*protocol.Done); is && done.Refusal != nil {
		q.failure = cmp.Or(q.failure, done.Refusal)
	} else if q.take != nil {
		if err := q.take(int(ticket-q.first), reply); err != nil {
			return err
		}
	}
	if page, is := reply.(*protocol.Page); is && page.More {
		return nil
	}
	delete(q.owed, ticket)
	delete(q.store.queries, ticket)
	if len(q.owed) == 0 {
		q.Complete(q.failure)
	}
	return nil
}

func (q *query) Describe() string { return q.name }

func (q *query) Awaited() []int { return slices.Compact(slices.Sorted(maps.Values(q.owed))) }

func (q *query) Withdraw() bool {
	for ticket := range q.owed {
		delete(q.store.queries, ticket)
	}
	return true
}
