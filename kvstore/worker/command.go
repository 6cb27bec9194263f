package worker

import (
	"slices"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// AllServers addresses a command to every server.
const AllServers = -1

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
		if s.Replicated() {
			return status.Errorf(status.Argument, "the servers refused command %d: those of a replicated store have no command handler; "+
				"start them from a server program that sets one, and leave GRADWIRE_REPLICAS unset", head)
		}
		s.connect()
		var asked []int
		command.begin(s, "a command", func(request int, reply protocol.Message) error {
			if done, answered := reply.(*protocol.Done); answered {
				command.replies[asked[request]] = slices.Clone(done.Data)
			}
			return nil
		})
		for position, node := range s.Servers {
			if server == AllServers || server == position {
				asked = append(asked, position)
				address := protocol.Address{Ticket: command.expect(node)}
				s.links.post(s.links.peer(scheduler.Copy{Node: node}), address, &protocol.Command{Head: head, Data: body})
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
