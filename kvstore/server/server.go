// Package server holds keys' values, sums what workers push, and answers their pulls.
// Every node runs one. It learns of a group from the first member that greets it.
package server

import (
	"slices"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/engine"
	"github.com/gradwire/gradwire/core/fifo"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/round"
)

// Server is a node's share of every group's keys. The engine's lock guards it.
type Server struct {
	node         *core.Node
	groups       map[uint64]*group
	program      *Program // nil unless a server program started this node
	spareUpdates fifo.Spares[update]
	rowWork      rowWork
	denseBytes   int
	closedRounds uint64
}

// StoredBytes is the size of the values that it holds.
func (s *Server) StoredBytes() int {
	bytes := s.denseBytes
	for _, g := range s.groups {
		for _, shard := range g.tables {
			bytes += int(shard.table.Stats().Rows) * shard.wideRowBytes()
		}
	}
	return bytes
}

// Close implements core.Closer. Tables are the only memory that the engine's pool does not own.
func (s *Server) Close() {
	for _, g := range s.groups {
		for _, shard := range g.tables {
			shard.table.Free()
		}
	}
	clear(s.groups)
}

// Install adds a server to a node.
func Install(node *core.Node) {
	server := &Server{node: node, groups: map[uint64]*group{}}
	node.Serve(server)
	node.Engine.Handle(wire.ServiceKeyServer, server.handle)
}

func (s *Server) handle(from *engine.Peer, frame *wire.Frame) error {
	if frame.Kind == protocol.Greet {
		return s.greet(from, frame)
	}
	g := s.groups[frame.Group]
	if g == nil || g.failure != nil {
		return nil // the last frames of a worker that was lost, or has yet to hear of the failure
	}
	sender, isMember := g.positions[from.ID]
	if isMember && g.members[sender].gone {
		return nil
	}
	if !isMember || g.members[sender].peer == nil {
		return wire.Malformed("a store's frame came from outside its group")
	}
	switch frame.Kind {
	case protocol.Declare, protocol.Commit:
		return g.directory.handle(g, sender, frame)
	case protocol.Create:
		return g.create(frame)
	case protocol.EndStep:
		g.endStep(sender, frame.Step)
		return nil
	case protocol.Reserve, protocol.Admit:
		return g.handleJoin(sender, frame)
	case protocol.Command:
		g.command(sender, frame)
		return nil
	}
	shard := g.shards[frame.Key]
	if shard == nil || !shard.created() {
		if frame.Kind == protocol.Inquire {
			return nil // it overtook the key's first value
		}
		return wire.Malformed("a frame is for key %d, which is not here", frame.Key)
	}
	return shard.handle(sender, frame)
}

func (s *Server) greet(from *engine.Peer, frame *wire.Frame) error {
	greeting, err := protocol.ReadGreeting(frame.Meta)
	if err != nil {
		return err
	}
	if !slices.Contains(greeting.Members, from.ID) || !slices.Contains(greeting.Servers, s.node.ID) {
		return wire.Malformed("a greeting leaves out its sender or its receiver")
	}
	g := s.groups[frame.Group]
	if g == nil {
		g = s.newGroup(frame.Group, greeting)
	}
	if position, isMember := g.positions[from.ID]; isMember && greeting.Async != g.Async && s.node.IsReplacement(from.ID) {
		g.members[position].gone = true // the scheduler is refusing it
		return nil
	}
	if greeting.Async != g.Async {
		g.fail(status.Errorf(status.Mismatch, "workers disagree on whether store %d is dist_sync or dist_async; create it alike on every member", g.CustomerID))
	}
	position, isMember := g.positions[from.ID]
	if !isMember {
		return wire.Malformed("two greetings list different members")
	}
	greeter := &g.members[position]
	if greeter.gone && s.node.Vacated(g.id, from.ID) {
		return nil
	}
	greeter.peer, greeter.gone = from, false
	for i := range greeter.owed {
		from.Post(&greeter.owed[i].Frame)
	}
	if greeter.dropOwed(); g.failure != nil {
		g.postFailure(position, g.header(protocol.Failure, 0), g.failure)
	}
	return nil
}

func (s *Server) newGroup(id uint64, greeting protocol.Greeting) *group {
	count := len(greeting.Members)
	g := &group{
		Greeting: greeting, server: s, id: id, members: make([]member, count), positions: map[int]int{},
		roll: round.NewRoll(count), shards: map[uint32]*shard{}, settings: decoded[optim.Settings]{}, codecs: decoded[compress.Settings]{},
		directory: newDirectory(len(greeting.Servers)),
	}
	for position, node := range greeting.Members {
		if g.positions[node] = position; g.Elastic && s.node.IsReplacement(node) {
			g.roll.Drop(position)
		}
	}
	s.groups[id] = g
	g.findDeparted()
	return g
}

// Departed implements core.Service.
func (s *Server) Departed(id uint64) {
	for _, g := range s.groups {
		if (id == core.AllGroups || id == g.id) && g.findDeparted() {
			for _, shard := range g.shards {
				for _, member := range g.departed {
					shard.clients[member].retire()
				}
			}
			g.advanceAll()
		}
	}
}

// Dissolved implements core.Service.
func (s *Server) Dissolved(id uint64) {
	if g := s.groups[id]; g != nil {
		for _, shard := range g.shards {
			shard.free()
		}
		delete(s.groups, id)
	}
}
