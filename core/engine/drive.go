package engine

import (
	"runtime"
	"sync/atomic"
	"time"
)

const (
	// A driver with nothing to do polls for this long before it sleeps. The background goroutine
	// competes with the application for cores, so it gives up sooner.
	callerSpin     = 300 * time.Microsecond
	backgroundSpin = 50 * time.Microsecond
	// After this much of a spin, each poll first offers the core to other threads.
	politeAfter = 20 * time.Microsecond
	// A caller that has just finished a wait usually begins another. For this long the background
	// goroutine leaves the links to it, unarmed, so that peers need not pay for a wake-up.
	lease = time.Millisecond
)

// Forever is a timeout that does not end.
const Forever time.Duration = -1

// driving says who polls the links: at most one caller of Wait, or else the background goroutine.
type driving struct {
	callerDrives bool
	waits        uint64 // that have driven
	lastWaitEnd  time.Time
	batchedAt    time.Time
	lastBatch    time.Time
	batching     bool
	lastMove     time.Time // to another core
	lastLostTurn time.Time // to a thread that kept the core
	passengers   int       // callers of Wait that sleep while another thread drives
	sleepers     int       // threads inside the poller
	parked       bool      // the background goroutine waits for the driving caller to leave
	resume       chan struct{}
	stopped      chan struct{}
}

// Event is something that a caller can Wait for. The zero value has not happened.
type Event struct {
	// Mutual, if set before any wait, says that the nodes which it needs are waiting for this one too.
	Mutual bool

	happened atomic.Bool
	signal   chan struct{} // made by the first passenger
}

// Happened needs no lock. What was written before Trigger is visible once it returns true.
func (v *Event) Happened() bool { return v.happened.Load() }

// Trigger makes the event happen, once.
func (e *Engine) Trigger(event *Event) {
	event.happened.Store(true)
	if event.signal != nil {
		close(event.signal)
	}
	if e.callerDrives && e.sleepers > 0 && !e.closed {
		e.poller.interrupt()
	}
}

// Wake ends the lease, for a caller that has queued work and will not wait for it.
func (e *Engine) Wake() {
	e.lastWaitEnd = time.Time{}
	if !e.callerDrives || e.closed {
		e.resumeBackground()
	}
}

func (e *Engine) resumeBackground() {
	select {
	case e.resume <- struct{}{}:
	default:
	}
}

// Wait blocks until event happens or timeout passes, and reports which. It takes the lock itself.
func (e *Engine) Wait(event *Event, timeout time.Duration) bool {
	if event.Happened() {
		return true
	}
	var deadline time.Time
	if timeout >= 0 {
		deadline = time.Now().Add(timeout)
	}
	e.lock()
	if !e.callerDrives && !e.closed {
		e.driveUntil(event, deadline)
		if !e.closed {
			e.mutex.Unlock()
			return event.Happened()
		}
	}
	e.ride(event, deadline)
	return event.Happened()
}

// ride sleeps while another thread drives. It is entered with the lock, and returns without it.
func (e *Engine) ride(event *Event, deadline time.Time) {
	if event.Happened() {
		e.mutex.Unlock()
		return
	}
	if event.signal == nil {
		event.signal = make(chan struct{})
	}
	e.passengers++
	e.mutex.Unlock()
	var expired <-chan time.Time
	if !deadline.IsZero() {
		expired = time.After(time.Until(deadline))
	}
	select {
	case <-event.signal:
	case <-expired:
	}
	e.lock()
	e.passengers--
	e.mutex.Unlock()
}

func (e *Engine) driveUntil(event *Event, deadline time.Time) {
	e.callerDrives = true
	e.waits++
	e.disarm()
	var idleSince time.Time
	now := time.Now()
	for !e.closed {
		progressed := e.guarded(e.step)
		if now = time.Now(); event.Happened() || (!deadline.IsZero() && now.After(deadline)) {
			break
		}
		if e.keepPolling(progressed, now, &idleSince, callerSpin) || event.Mutual && e.takeTurns(now, idleSince) {
			continue
		}
		timeout := Forever
		if !deadline.IsZero() {
			timeout = deadline.Sub(now)
		}
		if !event.Happened() && e.sleep(timeout) {
			e.awaken()
		}
	}
	e.callerDrives, e.lastWaitEnd = false, now
	switch {
	case e.closed:
	case e.sleepers > 0: // the background goroutine, on links that are no longer armed
		e.poller.interrupt()
	case e.passengers > 0:
		e.Wake()
	case e.parked:
		e.resumeBackground()
	}
}

// keepPolling lets other threads have the lock between steps. It returns false, without
// having let go, when the driver has been idle for long enough to sleep.
func (e *Engine) keepPolling(progressed bool, now time.Time, idleSince *time.Time, spin time.Duration) bool {
	if progressed || idleSince.IsZero() {
		*idleSince = now
	}
	idle := now.Sub(*idleSince)
	if !progressed && (!e.Spin || idle > spin || e.workers > 0) {
		return false
	}
	if idle > politeAfter {
		e.offerCore(now)
	}
	e.admitContenders()
	return true
}

func (e *Engine) admitContenders() {
	e.mutex.Unlock()
	for e.contenders.Load() > 0 {
		runtime.Gosched()
		yieldThread()
	}
	e.mutex.Lock()
}

// sleep waits, without the lock, for a link or an interruption. It returns false if the engine closed meanwhile.
func (e *Engine) sleep(timeout time.Duration) bool {
	if e.arm() {
		e.sleepers++
		e.mutex.Unlock()
		e.poller.wait(timeout)
		e.lock()
		e.sleepers--
	}
	return !e.closed
}

// awaken takes what ended a sleep. Only the driver may: the poller is level-triggered,
// so what a displaced sleeper leaves there still wakes the driver.
func (e *Engine) awaken() {
	e.disarm()
	e.poller.collect(e.peers)
}

func (e *Engine) driveInBackground() {
	defer close(e.stopped)
	timer := time.NewTimer(lease)
	defer timer.Stop()
	var idleSince time.Time
	var waitsSeen uint64
	e.lock()
	defer e.mutex.Unlock()
	for !e.closed {
		if e.callerDrives || (e.passengers == 0 && time.Since(e.lastWaitEnd) < lease) {
			// One long wait needs no watching: its caller resumes us when it leaves.
			e.parked, waitsSeen = e.callerDrives && e.waits == waitsSeen, e.waits
			e.standBy(timer)
			idleSince = time.Time{}
			continue
		}
		progressed := e.guarded(e.step)
		if !e.keepPolling(progressed, time.Now(), &idleSince, backgroundSpin) && e.sleep(Forever) && !e.callerDrives {
			e.awaken()
		}
	}
}

func (e *Engine) standBy(timer *time.Timer) {
	var expired <-chan time.Time
	if !e.parked {
		timer.Reset(lease)
		expired = timer.C
	}
	e.mutex.Unlock()
	select {
	case <-e.resume:
	case <-expired:
	}
	e.lock()
	e.parked = false
}
