package replica

import (
	"math"

	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

// OnLoop makes a log that uses a loop's pool and links. Its frames overtake every other stream, since answers wait for them.
func OnLoop(l *loop.Loop, group uint64, state State) *Log {
	network := &loopNetwork{loop: l, links: map[Place]*link{}}
	network.log = New(group, Place{Node: l.Node, Loop: l.Index}, &l.Pool, network, state)
	return network.log
}

type loopNetwork struct {
	loop  *loop.Loop
	log   *Log
	links map[Place]*link
}

type link struct {
	log    *Log
	to     Place
	peer   *loop.Peer
	stream loop.Stream
}

// Next implements loop.Source.
func (k *link) Next(frame *wire.Frame) (transport.Lender, bool) { return k.log.Next(k.to, frame) }

func (n *loopNetwork) Wake(to Place) {
	k := n.links[to]
	if k == nil || k.peer.Broken() {
		// A new process may have taken the place.
		if peer := n.loop.PeerAt(to.Node, to.Loop); k == nil || peer != k.peer {
			k = &link{log: n.log, to: to, peer: peer}
			k.stream.Open(peer, k, math.MaxInt32)
			n.links[to] = k
		}
	}
	k.stream.Wake()
}

func (n *loopNetwork) WindowBytes(to Place) int { return n.links[to].peer.WindowBytes() }

func (n *loopNetwork) Defer(work func()) { n.loop.Defer(work) }
