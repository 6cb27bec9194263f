// Package server holds keys' values, sums what workers push, and answers their pulls.
// Every node runs one. It learns of a group from the first member that greets it.
package server

import (
	"fmt"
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

// group is one store's state on this server.
type group struct {
	protocol.Greeting
	server    *Server
	id        uint64
	members   []member
	positions map[int]int // of each member's node ID
	departed  []int       // members, unless the group is elastic
	roll      *round.Roll
	shards    map[uint32]*shard
	tables    []*shard
	active    []*shard // that the end of a step may let advance
	settings  decoded[optim.Settings]
	codecs    decoded[compress.Settings]
	directory directory
	failure   error
}

type member struct {
	peer *engine.Peer // nil until it has greeted this server
	// owed waits for the greeting: until then the member may have no store to take it.
	owed    []wire.Waiting
	backlog wire.Backlog
	// gone is set in an elastic group from a member's departure until its replacement's greeting.
	gone bool
}

func (m *member) dropOwed() {
	for i := range m.owed {
		m.owed[i].Drop()
	}
	m.owed = nil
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

func (g *group) create(frame *wire.Frame) error {
	if frame.Chunk == 0 && g.shards[frame.Key] == nil {
		layout, err := protocol.ReadLayout(frame.Meta, len(g.Servers))
		if err != nil {
			return err
		}
		for _, part := range layout.Parts {
			if g.Servers[part.Server] == g.server.node.ID {
				g.shards[frame.Key] = newShard(g, layout, part)
			}
		}
	}
	if shard := g.shards[frame.Key]; shard != nil {
		return shard.create(frame)
	}
	return wire.Malformed("key %d has no part on this server", frame.Key)
}

func (g *group) endStep(member int, ended uint32) {
	g.roll.End(member, ended)
	active := g.active
	g.active = nil
	for _, shard := range active {
		shard.active = false
		shard.advance()
	}
}

func (g *group) reply(to int, request wire.Header, fields wire.Fields, payload []byte) {
	frame := wire.Frame{Header: g.replyHeader(request), Meta: append(wire.Fields(nil).Failure(nil), fields...), Payload: payload}
	g.post(to, &frame)
}

func (g *group) refuse(to int, request wire.Header, reason string) {
	node := g.server.node
	g.postFailure(to, g.replyHeader(request), status.Errorf(status.Argument, "%s refused command %d: %s", node.Roster.Name(node.ID), int32(request.Key), reason))
}

func (g *group) replyHeader(request wire.Header) wire.Header {
	header := g.header(protocol.Reply, request.Key)
	header.Ticket, header.Chunk = request.Ticket, request.Chunk
	return header
}

func (g *group) header(kind uint8, key uint32) wire.Header {
	return wire.Header{Service: wire.ServiceKeyWorker, Kind: kind, Group: g.id, Key: key}
}

func (g *group) post(to int, frame *wire.Frame) {
	if receiver := &g.members[to]; receiver.peer != nil {
		receiver.peer.Post(frame)
	} else if g.roll.Present(to) {
		receiver.owed = append(receiver.owed, receiver.backlog.Hold(frame))
		if receiver.backlog.Bytes > wire.MaxBacklogBytes {
			receiver.dropOwed()
			g.fail(status.Errorf(status.Resource, "it holds more than the limit of %d bytes for rank %d, which has yet to use store %d; "+
				"make the same calls on every worker", wire.MaxBacklogBytes, g.Members[to], g.CustomerID))
		}
	}
}

func (g *group) postFailure(to int, header wire.Header, failure error) {
	g.post(to, &wire.Frame{Header: header, Meta: wire.Fields(nil).Failure(failure)})
}

// fail ends a group whose values this server can no longer vouch for.
func (g *group) fail(cause error) {
	if g.failure != nil {
		return
	}
	node := g.server.node
	g.failure = fmt.Errorf("the server on %s failed: %w", node.Roster.Describe(node.ID), cause)
	for member := range g.members {
		g.postFailure(member, g.header(protocol.Failure, 0), g.failure)
	}
}

// departure is nil unless the group is stranded without the member.
func (g *group) departure(member int) error {
	if g.Elastic {
		return nil
	}
	return g.server.node.Departure(g.id, g.Members[member])
}

func (g *group) findDeparted() (changed bool) {
	if g.Elastic {
		return g.dropVacated()
	}
	before := len(g.departed)
	g.departed = g.departed[:0]
	for member := range g.members {
		if g.departure(member) != nil {
			g.departed = append(g.departed, member)
		}
	}
	return len(g.departed) != before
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
