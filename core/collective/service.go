package collective

import (
	"github.com/gradwire/gradwire/core/collective/local"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/wire"
)

// Service is a node's collectives.
type Service struct {
	// MaxBacklogBytes bounds what each group holds for one node that is ahead of this one.
	MaxBacklogBytes int

	node   *node.Node
	groups map[uint64]*Group
	memory *local.Memory  // nil until a group shares a host
	others []*laneService // of loop 1 and on
}

// Install adds the service to a node.
func Install(node *node.Node) {
	service := &Service{MaxBacklogBytes: wire.MaxBacklogBytes, node: node, groups: map[uint64]*Group{}}
	node.Serve(service)
	node.Loop.Handle(wire.ServiceCollective, service.handle)
}

func (s *Service) group(id uint64) *Group {
	group := s.groups[id]
	if group == nil {
		group = &Group{
			node: s.node, lane: s.newLane(s.node.Site, id), matchers: map[string]*matcher{}, agreed: map[*operation]struct{}{},
			messages: messages{sends: map[uint64]*Message{}, moving: map[messageKey]*Message{}},
		}
		group.failed = group.fail
		s.groups[id] = group
	}
	return group
}

func (s *Service) handle(from *loop.Peer, frame *wire.Frame) error {
	// A late frame would make the group again, and no second Dissolved would come to free it.
	if s.node.IsDissolved(frame.Group) {
		return nil
	}
	return s.group(frame.Group).handle(from, frame)
}

// Departed implements node.Service.
func (s *Service) Departed(id uint64) {
	for groupID, g := range s.groups {
		if (id != node.AllGroups && id != groupID) || g.customer == nil || g.abandoned {
			continue
		}
		if g.host != nil {
			g.host.takeSlots() // A departure follows all of a member's frames, but its slots may be unread.
		}
		g.departures.stale = true
		g.checkCalls()
	}
}

// Dissolved implements node.Service.
func (s *Service) Dissolved(id uint64) {
	if g := s.groups[id]; g != nil {
		// A member that was declared lost may be alive, and in the middle of a read.
		g.dissolve(s.node.HasLostPeers())
	}
}

// Trim implements node.MemoryHolder.
func (s *Service) Trim() {
	if s.memory != nil {
		s.memory.Trim()
	}
}

// Close implements node.MemoryHolder.
func (s *Service) Close() {
	for _, g := range s.groups {
		g.dissolve(true)
	}
	if s.memory != nil {
		s.memory.Close()
	}
}
