package engine

import (
	"container/heap"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/fifo"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

// A payload of promptBytes is worth acting on at once. Smaller ones are batched.
const promptBytes = 32 << 10

// Peer is another node, or this one, with the frames that wait for its link.
type Peer struct {
	ID int

	engine     *Engine
	link       transport.Link
	remote     bool
	connecting bool
	wantsWrite bool
	failure    error

	posted  fifo.Queue[wire.Held]
	streams streamHeap
	fences  fifo.Queue[func()]
}

// Peer returns the peer with this ID. Its link opens when it is first sent to.
func (e *Engine) Peer(id int) *Peer {
	peer := e.peers[id]
	if peer == nil {
		peer = &Peer{ID: id, engine: e}
		e.peers[id] = peer
	}
	return peer
}

// Renew gives a broken peer's ID to a new one.
func (e *Engine) Renew(id int) { e.peers[id] = &Peer{ID: id, engine: e} }

// Post copies a small frame and queues it. Posted frames go in order, ahead of every stream.
func (p *Peer) Post(frame *wire.Frame) {
	if p.failure == nil {
		p.posted.Push(wire.Hold(frame))
		p.Connect()
	}
}

// Send is Post without the copy, if the link can take the frame now. It must not be called from a Lender or a Source.
func (p *Peer) Send(frame *wire.Frame) {
	if !p.remote || p.link == nil || p.failure != nil || p.posted.Len() > 0 || !p.link.Ready() {
		p.Post(frame)
		return
	}
	p.engine.BytesSent += uint64(wire.HeaderBytes + len(frame.Meta) + len(frame.Payload))
	p.engine.outgoing = *frame
	p.link.Send(&p.engine.outgoing, nil)
	p.engine.outgoing = wire.Frame{}
}

// Return answers the Returnable frame that a handler has been lent, in its own memory.
func (p *Peer) Return(frame *wire.Frame) {
	p.engine.BytesSent += uint64(wire.HeaderBytes + len(frame.Meta) + len(frame.Payload))
	p.link.(transport.Neighbor).Return(frame)
}

// Connect asks for a link, if there is none yet.
func (p *Peer) Connect() {
	if p.link == nil && !p.connecting && p.failure == nil && !p.engine.closed {
		p.connecting = true
		p.engine.hooks.Connect(p)
	}
}

// Attach takes ownership of the peer's link.
func (p *Peer) Attach(link transport.Link) {
	e := p.engine
	if p.link != nil || p.failure != nil || e.closed {
		link.Close()
		return
	}
	p.link, p.remote = link, link.Descriptor() >= 0
	e.linked = append(e.linked, p)
	if !link.Polled() {
		e.unpolled++
	}
	if p.remote {
		if err := e.poller.control(unix.EPOLL_CTL_ADD, link.Descriptor(), p.ID, false); err != nil {
			p.Break(err)
		}
	}
}

// Break gives up on the peer: its link closes, its queues empty, and its fences pass.
func (p *Peer) Break(cause error) {
	if p.failure != nil {
		return
	}
	p.failure = cause
	e := p.engine
	e.Defer(func() {
		p.detach()
		for p.posted.Len() > 0 {
			frame := p.posted.Pop()
			frame.Drop()
		}
		p.streams = nil
		for p.fences.Len() > 0 {
			p.fences.Pop()()
		}
		if !e.closed {
			e.hooks.Broken(p, cause)
		}
	})
}

func (p *Peer) detach() {
	link, e := p.link, p.engine
	if link == nil {
		return
	}
	p.link = nil
	e.linked = slices.DeleteFunc(e.linked, func(other *Peer) bool { return other == p })
	if !link.Polled() {
		e.unpolled--
	}
	if p.remote {
		// Closing is not enough while a child that is about to exec still holds a copy.
		_ = e.poller.control(unix.EPOLL_CTL_DEL, link.Descriptor(), p.ID, false)
	}
	link.Close()
}

func (p *Peer) hasWork() bool { return p.posted.Len() > 0 || len(p.streams) > 0 }

// pump moves frames to the link, most urgent first, while it has credit.
func (p *Peer) pump() bool {
	frames, bytes := 0, 0
	frame := &p.engine.outgoing
	for frames < stepFrames && bytes < stepBytes && p.failure == nil && p.hasWork() && p.link.Ready() {
		var held wire.Held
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
		p.engine.BytesSent += uint64(bytes)
	}
	return frames > 0
}

func (p *Peer) flush() {
	if p.failure != nil {
		return
	}
	err := p.link.Flush()
	if wantsWrite := p.link.WantsWrite(); err == nil && wantsWrite != p.wantsWrite {
		p.wantsWrite = wantsWrite
		err = p.engine.poller.control(unix.EPOLL_CTL_MOD, p.link.Descriptor(), p.ID, wantsWrite)
	}
	if err != nil {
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

// Near reports whether the link is polled, as shared memory is.
func (p *Peer) Near() bool { return p.link != nil && p.link.Polled() }
