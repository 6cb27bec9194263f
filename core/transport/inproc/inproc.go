// Package inproc links two loops of one process. The receiver reads a lent payload where it lies, with no copy.
//
// Each end belongs to one loop. A lender is released only by a method of the end that it was given to, and so on
// its own loop. The two ends share a mutex, which is never held while a frame is being handled.
package inproc

import (
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/base/forkguard"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

// A frame takes its payload and frameBytes from the window. A short queue lets a more urgent frame overtake soon.
const (
	windowBytes = 4 * wire.MaxPayloadBytes
	frameBytes  = 4 << 10
)

// The events that one end causes, and that the other may be waiting for.
const (
	frameArrived = 1 << iota
	roomFreed
	loanEnded
)

type entry struct {
	held     wire.Held
	borrowed []byte
	lender   transport.Lender
}

// end is one end of a link.
type end struct {
	peer   *end
	bell   int                // an eventfd that the peer rings
	caused uint32             // events since the last Flush
	spare  []transport.Lender // for spent

	// These let a loop poll without the mutex.
	inboxBytes atomic.Int64
	hasSpent   atomic.Bool
	awaits     atomic.Uint32 // events that should ring the bell
	closed     atomic.Bool

	changed *sync.Cond // its mutex guards the rest, at both ends
	inbox   fifo.Queue[entry]
	reading bool               // the inbox's first frame is on loan
	spent   []transport.Lender // this end's, whose frames the peer has consumed
}

// Pair returns the two ends of a new link.
func Pair() (a, b transport.Link, err error) {
	changed := sync.NewCond(new(sync.Mutex))
	first, second := &end{changed: changed}, &end{changed: changed}
	first.peer, second.peer = second, first
	if first.bell, err = newBell(); err != nil {
		return nil, nil, err
	}
	if second.bell, err = newBell(); err != nil {
		forkguard.Close(first.bell)
		return nil, nil, err
	}
	return first, second, nil
}

func newBell() (int, error) {
	bell, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err == nil {
		forkguard.Add(bell)
	}
	return bell, err
}

func (e *end) Ready() bool { return e.peer.inboxBytes.Load() < windowBytes }

func (e *end) Send(frame *wire.Frame, lender transport.Lender) {
	var sent entry
	if lender == nil {
		sent.held = wire.Hold(frame)
	} else {
		sent = entry{wire.Hold(&wire.Frame{Header: frame.Header, Meta: frame.Meta}), frame.Payload, lender}
	}
	e.changed.L.Lock()
	defer e.changed.L.Unlock()
	e.peer.inbox.Push(sent)
	e.peer.inboxBytes.Add(int64(frameBytes + len(frame.Payload)))
	e.caused |= frameArrived
}

var one = [8]byte{1}

func (e *end) Flush() error {
	if e.peer.awaits.Load()&e.caused != 0 {
		e.changed.L.Lock() // so that the peer cannot close its bell meanwhile
		if e.peer.awaits.Swap(0) != 0 && !e.peer.closed.Load() {
			_, _ = unix.Write(e.peer.bell, one[:])
		}
		e.changed.L.Unlock()
	}
	e.caused = 0
	e.releaseSpent()
	return nil
}

func (e *end) releaseSpent() {
	if !e.hasSpent.Load() {
		return
	}
	e.changed.L.Lock()
	e.hasSpent.Store(false)
	e.spent, e.spare = e.spare[:0], e.spent
	e.changed.L.Unlock()
	for _, lender := range e.spare {
		lender.Release()
	}
	clear(e.spare)
}

func (e *end) Receive(frame *wire.Frame) (bool, error) {
	// A peer sends nothing after it has closed, so that is read first.
	if closed := e.peer.closed.Load(); e.inboxBytes.Load() == 0 {
		if closed {
			return false, transport.ErrClosed
		}
		return false, nil
	}
	e.changed.L.Lock()
	defer e.changed.L.Unlock()
	first := e.inbox.At(0)
	*frame = first.held.Frame
	if first.borrowed != nil {
		frame.Payload = first.borrowed
	}
	if len(frame.Meta) > wire.MaxMetaBytes || len(frame.Payload) > wire.MaxPayloadBytes {
		return false, wire.Malformed("a frame has %d bytes of fields and %d of data", len(frame.Meta), len(frame.Payload))
	}
	e.reading = true
	return true, nil
}

func (e *end) Consume() {
	e.changed.L.Lock()
	defer e.changed.L.Unlock()
	e.dropFirst()
}

func (e *end) dropFirst() {
	first := e.inbox.Pop()
	e.inboxBytes.Add(-int64(frameBytes + len(first.held.Payload) + len(first.borrowed)))
	first.held.Drop()
	e.reading = false
	e.caused |= roomFreed
	if first.lender != nil {
		e.peer.takeBack(first.lender)
		e.caused |= loanEnded
		e.changed.Broadcast()
	}
}

func (e *end) takeBack(lender transport.Lender) {
	e.spent = append(e.spent, lender)
	e.hasSpent.Store(true)
}

func (e *end) Reclaim() {
	e.changed.L.Lock()
	sent := &e.peer.inbox
	for i := range sent.Len() {
		if queued := sent.At(i); queued.lender != nil && (i > 0 || !e.peer.reading) {
			e.takeBack(queued.lender)
			queued.borrowed = slices.Clone(queued.borrowed)
			queued.lender = nil
		}
	}
	for e.peer.reading && sent.At(0).lender != nil {
		e.changed.Wait()
	}
	e.changed.L.Unlock()
	e.releaseSpent()
}

func (e *end) Arm(wantsRoom bool) bool {
	events := uint32(frameArrived | loanEnded)
	if wantsRoom {
		events |= roomFreed
	}
	// The peer changes the state and then reads awaits, and this end does the reverse, so one of them sees the other.
	e.awaits.Store(events)
	return e.inboxBytes.Load() == 0 && !e.hasSpent.Load() && !e.peer.closed.Load() && (!wantsRoom || !e.Ready())
}

func (e *end) Disarm() { e.awaits.Store(0) }

func (e *end) Notify() {
	var count [8]byte
	_, _ = unix.Read(e.bell, count[:])
}

func (e *end) Close() {
	e.changed.L.Lock()
	for e.inbox.Len() > 0 {
		e.dropFirst()
	}
	e.closed.Store(true)
	forkguard.Close(e.bell)
	e.changed.L.Unlock()
	e.Reclaim()
	e.caused |= frameArrived
	_ = e.Flush()
}

func (e *end) Descriptor() int  { return e.bell }
func (e *end) Polled() bool     { return true }
func (e *end) Name() string     { return "inproc" }
func (e *end) WindowBytes() int { return windowBytes }
