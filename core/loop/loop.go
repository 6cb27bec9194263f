// Package loop moves frames for one thread of a node. A Loop owns its links, its send queues, its memory pool, and
// the lock that guards them and the protocol state of its handlers. Loops share nothing, and talk only through links.
//
// Handing work to another thread costs more than a small all-reduce does, so Do sends on the caller's thread, and
// Wait polls the links on the caller's thread. Whoever polls is the loop's driver. A background goroutine drives
// while no caller does. Neither it nor the poller exists until Start or the first link.
//
// Invariants:
//   - There is at most one driver, and handlers, sources, hooks and deferred work all run under the lock.
//   - Frames posted to a peer arrive in order, and their queue has a bound.
//   - Once a peer is broken, no frame from it is handled, and frames for it are dropped.
//   - A handler takes no other loop's lock, because that loop may be waiting for the frame that it has lent.
package loop

import (
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/base/host"
	"github.com/gradwire/gradwire/core/base/status"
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

// Hooks tell the loop's owner what it must act on. They run under the lock.
type Hooks struct {
	// Connect is called once for a peer that has frames waiting and no link. It leads to Attach or Break.
	Connect func(*Peer)
	// Broken reports that a peer's link failed. Frames for that peer are dropped from then on.
	Broken func(*Peer, error)
	// Failed reports a panic.
	Failed func(error)
	// Compute is for a simulator. If it is set, the loop has no goroutine and no poller: its owner calls Step,
	// and is given each job to run and finish.
	Compute func(Job)
}

// Loop's methods need its lock, which Do and handlers hold, unless they say otherwise.
type Loop struct {
	// Node is the ID of its node, and Index its place among that node's loops. They are set before it has a link.
	Node, Index int
	// Pool is the memory of the loop's handlers.
	Pool buffer.Pool
	// BytesSent and BytesReceived count frames to and from other nodes.
	BytesSent, BytesReceived uint64
	// Spin allows busy-waiting. It helps only while every loop of the host has a core to itself.
	Spin bool
	// MaxPostedBytes bounds the posted frames that wait for one peer. Going past it breaks the peer with ErrStalled.
	MaxPostedBytes int

	mutex      sync.Mutex
	contenders atomic.Int32 // threads waiting for mutex, which a driver lets in between steps
	returning  atomic.Int32 // drivers that wait to have it back
	turn       sync.Mutex   // is held by the caller of DoInTurn
	hooks      Hooks
	handlers   [wire.ServiceCount]Handler
	peers      map[peerKey]*Peer
	banned     map[int]error // by node ID
	linked     []*Peer
	tasks      []Task
	unpolled   int   // links whose frames only the poller can find
	handling   *Peer // whose frame a handler has now
	deferred   fifo.Queue[func()]
	streams    uint64 // ever created, which orders those of equal priority
	closed     bool

	incoming, outgoing wire.Frame // kept here so that passing them to interfaces allocates nothing

	poller *poller // nil until Start
	driving
	computing
}

// New makes a loop. It needs no lock.
func New(index int, hooks Hooks) *Loop {
	l := &Loop{Index: index, MaxPostedBytes: wire.MaxBacklogBytes, hooks: hooks, peers: map[peerKey]*Peer{}, banned: map[int]error{}}
	l.handlers[wire.ServiceLoop] = handleFence
	return l
}

// Start opens the poller and starts the background goroutine, unless that has been done.
func (l *Loop) Start() (err error) {
	if l.poller != nil || l.simulated() {
		return nil
	}
	if l.poller, err = newPoller(); err != nil {
		return err
	}
	if l.Index > 0 {
		host.AllowThreads(2 * (l.Index + 1)) // each loop so far, and a goroutine of its compute pool
	}
	l.resume = make(chan struct{}, 1)
	l.stopped = make(chan struct{})
	status.Go(func(err error) { l.Do(func() { l.hooks.Failed(err) }) }, l.driveInBackground)
	return nil
}

func (l *Loop) simulated() bool { return l.hooks.Compute != nil }

// Step drives a simulated loop once, and reports whether it has more to do. It takes the lock itself.
func (l *Loop) Step() bool {
	l.lock()
	defer l.mutex.Unlock()
	if l.closed {
		return false
	}
	l.guarded(l.step)
	return !l.arm()
}

// Handle routes a service's frames to handler.
func (l *Loop) Handle(service wire.Service, handler Handler) { l.handlers[service] = handler }

func (l *Loop) lock() {
	if !l.mutex.TryLock() {
		l.contenders.Add(1)
		l.mutex.Lock()
		l.contenders.Add(-1)
	}
}

// relock is lock for a driver, which no caller of DoInTurn overtakes.
func (l *Loop) relock() {
	if !l.mutex.TryLock() {
		l.returning.Add(1)
		l.mutex.Lock()
		l.returning.Add(-1)
	}
}

// DoInTurn is Do for work that must not crowd out the loop's own. However many call it, the driver takes a step between any two.
func (l *Loop) DoInTurn(work func()) {
	const mostYields = 64
	l.turn.Lock()
	defer l.turn.Unlock()
	for yields := 0; l.returning.Load() > 0 || l.contenders.Load() > 0 && yields < mostYields; yields++ {
		runtime.Gosched()
		yieldThread()
	}
	l.Do(work)
}

// Do takes the lock, runs work, and starts sending whatever it queued.
func (l *Loop) Do(work func()) {
	l.lock()
	defer l.mutex.Unlock()
	work()
	if l.closed {
		l.runDeferred()
		return
	}
	if l.holdBack() {
		return
	}
	// Without a driver, nobody else would run what sending defers.
	for l.guarded(l.send) && l.poller == nil && l.deferred.Len() > 0 {
	}
	// A sleeper's links were armed for the state that it left, which work may have changed.
	if l.sleepers > 0 && !l.arm() {
		l.poller.interrupt()
	}
}

// Defer runs work soon, under the lock, when no frame is on loan and no Source is being asked.
func (l *Loop) Defer(work func()) { l.deferred.Push(work) }

func (l *Loop) runDeferred() bool {
	ran := l.deferred.Len() > 0
	for l.deferred.Len() > 0 {
		l.deferred.Pop()()
	}
	return ran
}

// Reclaim makes every link give back the payloads that it has borrowed. Call it through Defer.
func (l *Loop) Reclaim() {
	for _, peer := range l.linked {
		peer.link.Reclaim()
	}
}

// guarded turns a panic into a failed node. Otherwise, one on a driver's thread would leave the lock held.
func (l *Loop) guarded(work func() bool) (progressed bool) {
	defer func() {
		if value := recover(); value != nil {
			l.hooks.Failed(status.Recovered(value))
			if peer := l.handling; peer != nil { // its sender may be waiting for the loan to end
				l.handling = nil
				peer.link.Consume()
			}
			progressed = true
		}
	}()
	return work()
}

// step receives and sends a bounded amount, and reports whether anything happened.
func (l *Loop) step() bool {
	if l.unpolled > 0 {
		l.poller.collect(l.peers)
	}
	progressed := false
	for _, peer := range l.linked {
		progressed = l.receive(peer) || progressed
	}
	progressed = l.stepTasks() || progressed
	return l.send() || progressed
}

func (l *Loop) receive(peer *Peer) bool {
	frame := &l.incoming
	frames, bytes := 0, 0
	for ; frames < stepFrames && bytes < stepBytes && peer.failure == nil; frames++ {
		arrived, err := peer.link.Receive(frame)
		if arrived {
			bytes += wire.HeaderBytes + len(frame.Meta) + len(frame.Payload)
			l.handling = peer
			err = l.Dispatch(peer, frame)
			l.handling = nil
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
		l.BytesReceived += uint64(bytes)
	}
	return frames > 0
}

// Dispatch gives a frame from peer to its handler.
func (l *Loop) Dispatch(peer *Peer, frame *wire.Frame) error {
	if frame.Service >= wire.ServiceCount || l.handlers[frame.Service] == nil {
		return wire.Malformed("a frame is for service %d, which this node does not run", frame.Service)
	}
	return l.handlers[frame.Service](peer, frame)
}

func (l *Loop) send() bool {
	progressed := l.runDeferred()
	for _, peer := range l.linked {
		progressed = peer.pump() || progressed
		peer.flush()
	}
	l.together = false
	return progressed
}

// arm prepares every link for a sleep, and returns false if there is work to do instead.
func (l *Loop) arm() bool {
	if l.deferred.Len() > 0 {
		return false
	}
	for _, peer := range l.linked {
		if !peer.link.Arm(peer.hasWork()) {
			return false
		}
	}
	for _, task := range l.tasks {
		if !task.Idle() && !task.Arm() {
			return false
		}
	}
	return true
}

func (l *Loop) disarm() {
	for _, peer := range l.linked {
		peer.link.Disarm()
	}
	for _, task := range l.tasks {
		task.Disarm()
	}
}

// Links yields each of the loop's links to another node, with that node's ID.
func (l *Loop) Links(yield func(node int, link transport.Link) bool) {
	for _, peer := range l.linked {
		if peer.remote && !yield(peer.ID, peer.link) {
			return
		}
	}
}

// Closed reports whether Close has been called, after which the pool must not be touched.
func (l *Loop) Closed() bool { return l.closed }

// Close ends the background goroutine and frees the links and the pool. It takes the lock itself.
// Afterwards Do still runs its work, and nothing is sent.
func (l *Loop) Close() {
	l.lock()
	l.closed = true
	l.Wake()
	for l.sleepers > 0 || l.workers > 0 {
		if l.sleepers > 0 {
			l.poller.interrupt()
		}
		l.mutex.Unlock()
		yieldThread()
		l.lock()
	}
	for _, peer := range l.sortedPeers() {
		peer.Break(transport.ErrClosed)
	}
	l.runDeferred()
	l.Pool.Close()
	if l.poller == nil {
		l.mutex.Unlock()
		return
	}
	l.poller.close()
	l.mutex.Unlock()
	<-l.stopped
}
