package worker

import (
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/server"
)

// links is a store's way to the loops that serve its partitions. It has no routes until the store first needs a server.
type links struct {
	customer *node.Customer
	spec     protocol.GroupSpec
	routes   server.Routes
	// greeting goes to each loop before anything else.
	greeting protocol.Message
	greeted  map[scheduler.Copy]*loop.Peer
	loops    []*loop.Peer // every primary's, once they are needed
	// A channel's frame is encoded while other messages are posted, so each has its own encoder.
	posts, streams protocol.Encoder
}

func (l *links) routed() bool { return l.greeted != nil }

// route forgets the earlier routes, if there were any.
func (l *links) route(routes server.Routes, greeting protocol.Message) {
	l.routes, l.greeting = routes, greeting
	l.greeted = map[scheduler.Copy]*loop.Peer{}
	l.loops = nil
}

func (l *links) greet() protocol.Greet {
	self := l.customer.Node
	return protocol.Greet{GroupSpec: l.spec, Incarnation: self.Roster.Contacts[self.ID].Incarnation}
}

// peer returns a loop's peer, having greeted it.
func (l *links) peer(at scheduler.Copy) *loop.Peer {
	if l.greeted[at] == nil {
		l.greeted[at] = l.customer.Node.Loop.PeerAt(at.Node, at.Loop)
		l.post(l.greeted[at], protocol.Address{}, l.greeting)
	}
	return l.greeted[at]
}

func (l *links) primary(partition int) *loop.Peer { return l.peer(l.routes.Primaries[partition]) }

func (l *links) everyLoop() []*loop.Peer {
	if l.loops == nil {
		for _, primary := range l.routes.Loops() {
			l.loops = append(l.loops, l.peer(primary))
		}
	}
	return l.loops
}

func (l *links) encode(with *protocol.Encoder, frame *wire.Frame, address protocol.Address, message protocol.Message) {
	address.Group, address.Epoch = l.customer.Group, l.routes.Epoch
	with.Encode(frame, wire.ServiceKeyServer, address, message)
}

// post sends a copy of the message, ahead of all that the channels have queued.
func (l *links) post(to *loop.Peer, address protocol.Address, message protocol.Message) {
	var frame wire.Frame
	l.encode(&l.posts, &frame, address, message)
	to.Post(&frame)
}

func (l *links) postToEveryLoop(address protocol.Address, message protocol.Message) {
	for _, peer := range l.everyLoop() {
		l.post(peer, address, message)
	}
}

// connect gives the links their first routes, unless they have some. The job must have formed.
func (s *Store) connect() {
	switch {
	case s.links.routed():
	case s.Replicated():
		s.beginEpoch()
	default:
		s.links.route(server.StaticRoutes(s.Node.Site, s.Servers), new(s.links.greet()))
	}
}

// servers lists the nodes that hold the store's keys now.
func (s *Store) servers() []int {
	if s.recovery.servers != nil {
		return s.recovery.servers
	}
	return s.Servers
}

func (s *Store) newTicket() uint64 {
	s.tickets++
	return s.tickets
}

// tellDirectory calls then, unless that is nil, once the directory is sure to take the message.
func (s *Store) tellDirectory(message protocol.Message, then func()) {
	s.connect()
	if s.Replicated() {
		s.keepRequest(nil, s.newTicket(), message, then)
		return
	}
	s.links.post(s.links.primary(protocol.DirectoryPartition), protocol.Address{}, message)
	if then != nil {
		then()
	}
}

// endStep tells every loop, now or at the end of a replay.
func (s *Store) endStep(step uint32) {
	s.connect()
	s.EndedSteps = step
	if s.recovery.phase == live {
		s.links.postToEveryLoop(protocol.Address{}, &protocol.EndStep{Step: step})
	}
}
