package kvstore

import (
	"cmp"
	"maps"
	"slices"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/engine"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// AllServers addresses a command to every server.
const AllServers = -1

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

// Command is a request to server programs.
type Command struct {
	query
	replies map[int][]byte // by server
}

// SendCommand copies body. server is a dedicated server's rank, or AllServers.
func (s *Store) SendCommand(server int, head int32, body []byte) (*Command, error) {
	command := &Command{replies: map[int][]byte{}}
	return command, s.locked(func() error {
		switch count := s.Node.Config.NumServers; {
		case count == 0:
			return status.Errorf(status.Argument, "commands go to dedicated servers, and this job has none; start it with num_servers of 1 or more")
		case server < AllServers || server >= count:
			return status.Errorf(status.Argument, "there is no server %d; the job has servers 0 to %d", server, count-1)
		case len(body) > wire.MaxPayloadBytes:
			return status.Errorf(status.Argument, "a command has %d bytes; the limit is %d", len(body), wire.MaxPayloadBytes)
		}
		if err := s.checkKeyed(); err != nil {
			return err
		}
		s.beginQuery(&command.query, "a command", func(from *engine.Peer, _ *wire.Reader, frame *wire.Frame) error {
			command.replies[slices.Index(s.Servers, from.ID)] = slices.Clone(frame.Payload)
			return nil
		})
		for position := range s.Servers {
			if server == AllServers || server == position {
				command.ask(s.server(position), &wire.Frame{Header: s.header(protocol.Command, uint32(head)), Payload: body})
			}
		}
		return nil
	})
}

// Reply is a server's answer to a command that has succeeded.
func (c *Command) Reply(server int) ([]byte, error) {
	if !c.Completed() || c.Result() != nil {
		return nil, status.Errorf(status.Argument, "the command has not succeeded, so it has no reply")
	}
	reply, found := c.replies[server]
	if !found {
		return nil, status.Errorf(status.Argument, "the command did not go to server %d", server)
	}
	return reply, nil
}
