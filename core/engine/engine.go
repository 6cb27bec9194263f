// Package engine moves a node's frames: it owns the links, the send queues, and the lock that
// guards all of the node's protocol state.
//
// Handing work to another thread costs more than a small all-reduce does, so the engine has no thread
// of its own on the fast path. Do sends on the caller's thread, and Wait polls the links on the
// caller's thread. A background goroutine drives only while no caller does.
package engine

import (
	"sync"
	"sync/atomic"

	"github.com/gradwire/gradwire/core/buffer"
	"github.com/gradwire/gradwire/core/fifo"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

// A step takes about this much from a link, and gives it about this much, before it turns to the next.
// That bounds how long the lock is held.
const (
	stepFrames = 64
	stepBytes  = wire.MaxPayloadBytes
)

// Handler takes one frame, which is lent for the call alone. It must not block.
// An error means that the peer broke the protocol.
type Handler func(from *Peer, frame *wire.Frame) error

// Hooks tell the engine's owner what it must act on. They run under the lock.
type Hooks struct {
	// Connect is called once for a peer that has frames waiting and no link. It leads to Attach or Break.
	Connect func(*Peer)
	// Broken reports that a peer's link failed. Frames for that peer are dropped from then on.
	Broken func(*Peer, error)
	// Failed reports a panic.
	Failed func(error)
}

// Engine's methods need its lock, which Do and handlers hold, unless they say otherwise.
type Engine struct {
	// Pool is the memory of this node's services.
	Pool buffer.Pool
	// BytesSent and BytesReceived count frames to and from other nodes.
	BytesSent, BytesReceived uint64
	// Spin allows busy-waiting. It helps only while every node of the host has a core to itself.
	Spin bool

	mutex      sync.Mutex
	contenders atomic.Int32 // threads waiting for mutex, which a driver lets in between steps
	hooks      Hooks
	handlers   [wire.ServiceCount]Handler
	peers      map[int]*Peer
	linked     []*Peer
	unpolled   int // links whose frames only the poller can find
	deferred   fifo.Queue[func()]
	streams    uint64 // ever created, which orders those of equal priority
	closed     bool

	incoming, outgoing wire.Frame // kept here so that passing them to interfaces allocates nothing

	poller *poller
	driving
	computing
}

// New starts an engine. It needs no lock.
func New(hooks Hooks) (*Engine, error) {
	poller, err := newPoller()
	if err != nil {
		return nil, err
	}
	e := &Engine{hooks: hooks, peers: map[int]*Peer{}, poller: poller}
	e.resume, e.stopped = make(chan struct{}, 1), make(chan struct{})
	e.handlers[wire.ServiceEngine] = handleFence
	status.Go(func(err error) { e.Do(func() { hooks.Failed(err) }) }, e.driveInBackground)
	return e, nil
}

// Handle routes a service's frames to handler.
func (e *Engine) Handle(service wire.Service, handler Handler) { e.handlers[service] = handler }

func (e *Engine) lock() {
	if !e.mutex.TryLock() {
		e.contenders.Add(1)
		e.mutex.Lock()
		e.contenders.Add(-1)
	}
}

// Do takes the lock, runs work, and starts sending whatever it queued.
func (e *Engine) Do(work func()) {
	e.lock()
	defer e.mutex.Unlock()
	work()
	if e.closed {
		e.runDeferred()
		return
	}
	if e.holdBack() {
		return
	}
	e.guarded(e.send)
	// A sleeper's links were armed for the state that it left, which work may have changed.
	if e.sleepers > 0 && !e.arm() {
		e.poller.interrupt()
	}
}

// Defer runs work soon, under the lock, when no frame is on loan and no Source is being asked.
func (e *Engine) Defer(work func()) { e.deferred.Push(work) }

func (e *Engine) runDeferred() bool {
	ran := e.deferred.Len() > 0
	for e.deferred.Len() > 0 {
		e.deferred.Pop()()
	}
	return ran
}

// Reclaim makes every link give back the payloads that it has borrowed. Call it through Defer.
func (e *Engine) Reclaim() {
	for _, peer := range e.linked {
		peer.link.Reclaim()
	}
}

// guarded turns a panic into a failed node. Otherwise, one on a driver's thread would leave the lock held.
func (e *Engine) guarded(work func() bool) (progressed bool) {
	defer func() {
		if value := recover(); value != nil {
			e.hooks.Failed(status.Recovered(value))
			progressed = true
		}
	}()
	return work()
}

// step receives and sends a bounded amount, and reports whether anything happened.
func (e *Engine) step() bool {
	if e.unpolled > 0 {
		e.poller.collect(e.peers)
	}
	progressed := false
	for _, peer := range e.linked {
		progressed = e.receive(peer) || progressed
	}
	return e.send() || progressed
}

func (e *Engine) receive(peer *Peer) bool {
	frame := &e.incoming
	frames, bytes := 0, 0
	for ; frames < stepFrames && bytes < stepBytes && peer.failure == nil; frames++ {
		arrived, err := peer.link.Receive(frame)
		if arrived {
			bytes += wire.HeaderBytes + len(frame.Meta) + len(frame.Payload)
			err = e.Dispatch(peer, frame)
			peer.link.Consume()
		}
		if err != nil {
			peer.Break(err)
		}
		if !arrived {
			break
		}
		if len(frame.Payload) >= promptBytes {
			peer.pump() // while the answer to this chunk is still in cache
		}
	}
	*frame = wire.Frame{}
	if peer.remote {
		e.BytesReceived += uint64(bytes)
	}
	return frames > 0
}

// Dispatch gives a frame from peer to its handler.
func (e *Engine) Dispatch(peer *Peer, frame *wire.Frame) error {
	if frame.Service >= wire.ServiceCount || e.handlers[frame.Service] == nil {
		return wire.Malformed("a frame is for service %d, which this node does not run", frame.Service)
	}
	return e.handlers[frame.Service](peer, frame)
}

func (e *Engine) send() bool {
	progressed := e.runDeferred()
	for _, peer := range e.linked {
		progressed = peer.pump() || progressed
		peer.flush()
	}
	return progressed
}

// arm prepares every link for a sleep, and returns false if there is work to do instead.
func (e *Engine) arm() bool {
	if e.deferred.Len() > 0 {
		return false
	}
	for _, peer := range e.linked {
		if !peer.link.Arm(peer.hasWork()) {
			return false
		}
	}
	return true
}

func (e *Engine) disarm() {
	for _, peer := range e.linked {
		peer.link.Disarm()
	}
}

// Links maps each linked peer but the node itself to its transport's name.
func (e *Engine) Links() map[int]string {
	names := map[int]string{}
	for _, peer := range e.linked {
		if peer.remote {
			names[peer.ID] = peer.link.Name()
		}
	}
	return names
}

// Closed reports whether Close has been called, after which the pool must not be touched.
func (e *Engine) Closed() bool { return e.closed }

// Close ends the background goroutine and frees the links and the pool. It takes the lock itself.
// Afterwards Do still runs its work, and nothing is sent.
func (e *Engine) Close() {
	e.lock()
	e.closed = true
	e.Wake()
	for e.sleepers > 0 || e.workers > 0 {
		e.poller.interrupt()
		e.mutex.Unlock()
		yieldThread()
		e.lock()
	}
	for _, peer := range e.peers {
		peer.Break(transport.ErrClosed)
	}
	e.runDeferred()
	e.Pool.Close()
	e.poller.close()
	e.mutex.Unlock()
	<-e.stopped
}
