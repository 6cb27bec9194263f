package shard

import (
	"fmt"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/shard/rounds"
)

// Group is what the shards of one store on one loop share. The shell changes it between steps.
type Group struct {
	protocol.GroupSpec
	// Server names the node in messages.
	Server string
	// Programmed is set if the server's program takes the updates that have no optimizer.
	Programmed bool
	*Workspace
	// Epoch is that of a replicated group's map, and Resumed has the sessions that went on into it.
	Epoch   uint32
	Resumed map[protocol.Session]bool

	Membership *rounds.Membership
	// Incarnations are those of the members' latest processes.
	Incarnations []int
	// Departures says why each member has left a group that is not elastic. It has no entry for the others.
	Departures map[int]error
}

// NewGroup has every member present.
func NewGroup(spec protocol.GroupSpec, pool *buffer.Pool) *Group {
	return &Group{
		GroupSpec: spec, Workspace: NewWorkspace(pool),
		Membership: rounds.NewMembership(len(spec.Members)), Incarnations: make([]int, len(spec.Members)), Departures: map[int]error{},
	}
}

// scope is what the components of one shard share: its place, its members, its stored state, and the step in progress.
type scope struct {
	group *Group
	contents
	// copy is nil unless the group is replicated. It then owns the contents.
	copy *Copy
	// members has each member's present process. An earlier one lives on while updates name it.
	members []*member

	now     int64
	effects *Effects
	failed  bool
}

func (s *scope) replicated() bool { return s.copy != nil }

func (s *scope) send(to int, message protocol.Message) {
	s.effects.Sends = append(s.effects.Sends, Send{To: to, Message: message})
}

// tell sends nothing to a process that has been replaced.
func (s *scope) tell(to *member, message protocol.Message) {
	if s.members[to.position] == to {
		s.send(to.position, message)
	}
}

func (s *scope) sendToPart(to int, message protocol.Message) {
	s.effects.Sends = append(s.effects.Sends, Send{To: to, ToPart: true, Message: message})
}

// check fails the shard unless err is nil, and reports whether it is.
func (s *scope) check(err error) bool {
	if err != nil && !s.failed {
		s.failed = true
		s.effects.Failure = fmt.Errorf("key %s: %w", s.layout.Name, err)
	}
	return err == nil
}

// node is a member's node ID, which is its rank in messages.
func (s *scope) node(member int) int { return s.group.Members[member] }

// nodesWhere lists the members that have not left, and for which holds is true.
func (s *scope) nodesWhere(holds func(member int) bool) (nodes []int) {
	for member, node := range s.group.Members {
		if holds(member) && s.group.Departures[member] == nil {
			nodes = append(nodes, node)
		}
	}
	return nodes
}
