package worker

import (
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/server"
)

// links is a store's way to the loops that own its partitions. It must not be used before the job has formed.
type links struct {
	customer   *node.Customer
	spec       protocol.GroupSpec
	partitions placement.Map
	greeted    map[placement.Owner]*loop.Peer
	loops      []*loop.Peer // every owner's, once they are needed
	// A channel's frame is encoded while other messages are posted, so each has its own encoder.
	posts, streams protocol.Encoder
}

func (l *links) partitionMap() *placement.Map {
	if l.greeted == nil {
		l.greeted = map[placement.Owner]*loop.Peer{}
		l.partitions = server.PartitionMap(l.customer.Node.Site, l.spec.Servers)
	}
	return &l.partitions
}

// peer returns a loop's peer, having greeted it.
func (l *links) peer(owner placement.Owner) *loop.Peer {
	self := l.customer.Node
	l.partitionMap()
	if l.greeted[owner] == nil {
		l.greeted[owner] = self.Loop.PeerAt(l.spec.Servers[owner.Server], owner.Loop)
		l.post(l.greeted[owner], protocol.Address{}, &protocol.Greet{GroupSpec: l.spec, Incarnation: self.Roster.Contacts[self.ID].Incarnation})
	}
	return l.greeted[owner]
}

func (l *links) everyLoop() []*loop.Peer {
	if l.loops == nil {
		for _, owner := range l.partitionMap().Loops() {
			l.loops = append(l.loops, l.peer(owner))
		}
	}
	return l.loops
}

func (l *links) encode(with *protocol.Encoder, frame *wire.Frame, address protocol.Address, message protocol.Message) {
	address.Group, address.Epoch = l.customer.Group, l.partitions.Epoch
	with.Encode(frame, wire.ServiceKeyServer, address, message)
}

// post sends a copy of the message, ahead of all that the channels have queued.
func (l *links) post(to *loop.Peer, address protocol.Address, message protocol.Message) {
	var frame wire.Frame
	l.encode(&l.posts, &frame, address, message)
	to.Post(&frame)
}

func (l *links) postToDirectory(message protocol.Message) {
	l.post(l.peer(l.partitionMap().Owners[protocol.DirectoryPartition]), protocol.Address{}, message)
}

func (l *links) postToEveryLoop(message protocol.Message) {
	for _, peer := range l.everyLoop() {
		l.post(peer, protocol.Address{}, message)
	}
}
