package loop

import (
	"container/heap"
	"errors"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/arena"
	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

// A payload of promptBytes is worth acting on at once. Smaller ones are batched.
const promptBytes = 32 << 10

// ErrStalled breaks a peer whose posted frames have passed Loop.MaxPostedBytes.
var ErrStalled = errors.New("it has stopped reading")

// peerKey packs a node's ID and a loop's index. It is also the tag of a link's descriptor in the poller.
type peerKey int32

const indexBits = 6 // for up to 64 loops

// Peer is one loop of some node, which may be this loop itself, with the frames that wait for the link to it.
type Peer struct {
	// ID is its node's, and Loop its index there.
	ID, Loop int

	owner      *Loop
	link       transport.Link
	remote     bool // it is linked, and on another node
	connecting bool
	failure    error

	posted  fifo.Queue[wire.Waiting]
	backlog wire.Backlog // of posted
	streams streamHeap
	fences  fifo.Queue[func()]
}

func keyOf(node, index int) peerKey { return peerKey(node<<indexBits | index) }

// Peer returns loop 0 of a node.
func (l *Loop) Peer(node int) *Peer { return l.PeerAt(node, 0) }

// PeerAt returns a loop of a node. The link to it opens when it is first sent to.
func (l *Loop) PeerAt(node, index int) *Peer {
	peer := l.peers[keyOf(node, index)]
	if peer == nil {
		peer = &Peer{ID: node, Loop: index, owner: l, failure: l.banned[node]}
		l.peers[keyOf(node, index)] = peer
	}
	return peer
}

// sortedPeers has a fixed order, so that a simulation repeats.
func (l *Loop) sortedPeers() []*Peer {
	return slices.SortedFunc(maps.Values(l.peers), func(a, b *Peer) int { return int(keyOf(a.ID, a.Loop) - keyOf(b.ID, b.Loop)) })
}

// Ban breaks every loop of a node, whether or not it has been contacted yet.
func (l *Loop) Ban(node int, cause error) {
	l.banned[node] = cause
	for index := range 1 << indexBits {
		if peer := l.peers[keyOf(node, index)]; peer != nil {
			peer.Break(cause)
		}
	}
}

// Banned is the cause of a node's ban, or nil.
func (l *Loop) Banned(node int) error { return l.banned[node] }

// Renew gives a banned node's ID to a new process. The old one's Peers stay broken.
func (l *Loop) Renew(node int) {
	delete(l.banned, node)
	maps.DeleteFunc(l.peers, func(_ peerKey, peer *Peer) bool { return peer.ID == node })
}

// Post copies a small frame and queues it. Posted frames go in order, ahead of every stream.
func (p *Peer) Post(frame *wire.Frame) {
	if p.failure != nil {
		return
	}
	p.posted.Push(p.backlog.Hold(frame))
	if limit := p.owner.MaxPostedBytes; p.backlog.Bytes > limit {
		p.Break(fmt.Errorf("%w, and more than the limit of %d bytes wait for it", ErrStalled, limit))
	}
	p.Connect()
}

// Send is Post without the copy, if the link can take the frame now. It must not be called from a Lender or a Source.
func (p *Peer) Send(frame *wire.Frame) {
	if !p.remote || p.link == nil || p.failure != nil || p.posted.Len() > 0 || !p.link.Ready() {
		p.Post(frame)
		return
	}
	p.owner.BytesSent += uint64(wire.HeaderBytes + len(frame.Meta) + len(frame.Payload))
	p.owner.outgoing = *frame
	p.link.Send(&p.owner.outgoing, nil)
	p.owner.outgoing = wire.Frame{}
}

// Connect asks for a link, if there is none yet.
func (p *Peer) Connect() {
	if p.link == nil && !p.connecting && p.failure == nil && !p.owner.closed {
		p.connecting = true
		p.owner.hooks.Connect(p)
	}
}

// Attach takes ownership of the peer's link.
func (p *Peer) Attach(link transport.Link) {
	l := p.owner
	if p.link != nil || p.failure != nil || l.closed {
		link.Close()
		return
	}
	if err := l.Start(); err != nil {
		link.Close()
		p.Break(err)
		return
	}
	p.link = link
	p.remote = p.ID != l.Node
	l.linked = append(l.linked, p)
	if !link.Polled() {
		l.unpolled++
	}
	if err := p.watch(unix.EPOLL_CTL_ADD); err != nil {
		p.Break(err)
	}
}

// watch adds the link's descriptor to the poller, or removes it.
func (p *Peer) watch(operation int) error {
	if p.link.Descriptor() < 0 {
		return nil
	}
	return p.owner.poller.control(operation, p.link.Descriptor(), keyOf(p.ID, p.Loop))
}

// Broken reports whether frames for the peer are dropped.
func (p *Peer) Broken() bool { return p.failure != nil }

// Break gives up on the peer: its link closes, its queues empty, and its fences pass.
func (p *Peer) Break(cause error) {
	if p.failure != nil {
		return
	}
	p.failure = cause
	l := p.owner
	l.Defer(func() {
		p.detach()
		for p.posted.Len() > 0 {
			frame := p.posted.Pop()
			frame.Drop()
		}
		p.streams = nil
		for p.fences.Len() > 0 {
			p.fences.Pop()()
		}
		if !l.closed {
			l.hooks.Broken(p, cause)
		}
	})
}

func (p *Peer) detach() {
	link, l := p.link, p.owner
	if link == nil {
		return
	}
	// Closing is not enough while a child that is about to exec still holds a copy.
	_ = p.watch(unix.EPOLL_CTL_DEL)
	p.link = nil
	l.linked = slices.DeleteFunc(l.linked, func(other *Peer) bool { return other == p })
	if !link.Polled() {
		l.unpolled--
	}
	link.Close()
}

func (p *Peer) hasWork() bool { return p.posted.Len() > 0 || len(p.streams) > 0 }

// pump moves frames to the link, most urgent first, while it has credit.
func (p *Peer) pump() bool {
	frames, bytes := 0, 0
	frame := &p.owner.outgoing
	for (frames < stepFrames || p.owner.together) && bytes < stepBytes && p.failure == nil && p.hasWork() && p.link.Ready() {
		var held wire.Waiting
		var lender transport.Lender
		if p.posted.Len() > 0 {
			held = p.posted.Pop()
			*frame = held.Frame
		} else {
			var ready bool
			stream := p.streams[0]
			if lender, ready = stream.source.Next(frame); !ready {
				heap.Remove(&p.streams, stream.position)
				continue
			}
		}
		frames++
		bytes += wire.HeaderBytes + len(frame.Meta) + len(frame.Payload)
		p.link.Send(frame, lender)
		held.Drop()
		*frame = wire.Frame{}
	}
	if p.remote {
		p.owner.BytesSent += uint64(bytes)
	}
	return frames > 0
}

func (p *Peer) flush() {
	if p.failure != nil {
		return
	}
	if err := p.link.Flush(); err != nil {
		p.Break(err)
	}
}

// WindowBytes is the link's window, or 0 until there is a link.
func (p *Peer) WindowBytes() int {
	if p.link == nil {
		return 0
	}
	return p.link.WindowBytes()
}

// View is the peer's memory, or nil unless it is linked through shared memory. What the view has resolved is unmapped
// when the link closes, unless the caller has retained it.
func (p *Peer) View() *arena.View {
	if neighbor, ok := p.link.(transport.Neighbor); ok && p.failure == nil {
		return neighbor.View()
	}
	return nil
}

// Near reports whether the link is polled, as shared memory is.
func (p *Peer) Near() bool { return p.link != nil && p.link.Polled() }
