package loop

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/gradwire/gradwire/core/base/host"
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
	waits        uint64 // counts the calls of Wait that have driven
	lastWaitEnd  time.Time
	batchedAt    time.Time
	lastBatch    time.Time
	batching     bool
	together     bool
	lastMove     time.Time // when the driver last moved to another core
	lastLostTurn time.Time // when a yield last gave the core to a thread that kept it
	waiters      int       // callers of Wait that sleep while another thread drives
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
	signal   chan struct{} // made by the first caller that waits without driving
}

// Happened needs no lock. What was written before Trigger is visible once it returns true.
func (v *Event) Happened() bool { return v.happened.Load() }

// Trigger makes the event happen, once.
func (l *Loop) Trigger(event *Event) {
	event.happened.Store(true)
	if event.signal != nil {
		close(event.signal)
	}
	if l.callerDrives && l.sleepers > 0 && !l.closed {
		l.poller.interrupt()
	}
}

// Wake ends the lease, for a caller that has queued work and will not wait for it.
func (l *Loop) Wake() {
	l.lastWaitEnd = time.Time{}
	if !l.callerDrives || l.closed {
		l.resumeBackground()
	}
}

func (l *Loop) resumeBackground() {
	select {
	case l.resume <- struct{}{}:
	default:
	}
}

// Wait blocks until event happens or timeout passes, and reports which. It takes the lock itself.
func (l *Loop) Wait(event *Event, timeout time.Duration) bool {
	if event.Happened() {
		return true
	}
	var deadline time.Time
	if timeout >= 0 {
		deadline = host.Now().Add(timeout)
	}
	l.lock()
	if !l.callerDrives && !l.closed && l.poller != nil {
		l.driveUntil(event, deadline)
		if !l.closed {
			l.mutex.Unlock()
			return event.Happened()
		}
	}
	l.waitPassively(event, deadline)
	return event.Happened()
}

// waitPassively sleeps while another thread drives. It is entered with the lock, and returns without it.
func (l *Loop) waitPassively(event *Event, deadline time.Time) {
	if event.Happened() {
		l.mutex.Unlock()
		return
	}
	if event.signal == nil {
		event.signal = make(chan struct{})
	}
	l.waiters++
	l.mutex.Unlock()
	var expired <-chan time.Time
	if !deadline.IsZero() {
		expired = time.After(time.Until(deadline))
	}
	select {
	case <-event.signal:
	case <-expired:
	}
	l.lock()
	l.waiters--
	l.mutex.Unlock()
}

func (l *Loop) driveUntil(event *Event, deadline time.Time) {
	l.callerDrives = true
	l.waits++
	l.disarm()
	var now, idleSince time.Time
	for !l.closed {
		progressed := l.guarded(l.step)
		now = host.Now()
		if event.Happened() || (!deadline.IsZero() && now.After(deadline)) {
			break
		}
		if l.keepPolling(progressed, now, &idleSince, callerSpin) || event.Mutual && l.takeTurns(now, idleSince) {
			continue
		}
		timeout := Forever
		if !deadline.IsZero() {
			timeout = deadline.Sub(now)
		}
		if !event.Happened() && l.sleep(timeout) {
			l.awaken()
		}
	}
	l.callerDrives = false
	l.lastWaitEnd = now
	switch {
	case l.closed:
	case l.sleepers > 0: // the background goroutine, on links that are no longer armed
		l.poller.interrupt()
	case l.waiters > 0:
		l.Wake()
	case l.parked:
		l.resumeBackground()
	}
}

// keepPolling lets other threads have the lock between steps. It returns false, without
// having let go, when the driver has been idle for long enough to sleep.
func (l *Loop) keepPolling(progressed bool, now time.Time, idleSince *time.Time, spin time.Duration) bool {
	if progressed || idleSince.IsZero() {
		*idleSince = now
	}
	idle := now.Sub(*idleSince)
	if !progressed && (!l.Spin || idle > spin || l.workers > 0) {
		return false
	}
	if idle > politeAfter {
		l.offerCore(now)
	}
	l.admitContenders()
	return true
}

func (l *Loop) admitContenders() {
	l.mutex.Unlock()
	for l.contenders.Load() > 0 {
		runtime.Gosched()
		yieldThread()
	}
	l.relock()
}

// sleep waits, without the lock, for a link or an interruption. It returns false if the loop closed meanwhile.
func (l *Loop) sleep(timeout time.Duration) bool {
	if l.arm() {
		l.sleepers++
		l.mutex.Unlock()
		l.poller.wait(timeout)
		l.lock()
		l.sleepers--
	}
	return !l.closed
}

// awaken collects the events that ended a sleep. Only the driver may call it. The poller is level-triggered, so
// if a caller has taken over meanwhile, the events that the background goroutine leaves still wake that caller.
func (l *Loop) awaken() {
	l.disarm()
	l.poller.collect(l.peers)
}

func (l *Loop) driveInBackground() {
	defer close(l.stopped)
	timer := time.NewTimer(lease)
	defer timer.Stop()
	var idleSince time.Time
	var waitsSeen uint64
	l.lock()
	defer l.mutex.Unlock()
	for !l.closed {
		if l.callerDrives || (l.waiters == 0 && time.Since(l.lastWaitEnd) < lease) {
			// During one long wait this goroutine needs no timer, since the caller resumes it on leaving.
			l.parked = l.callerDrives && l.waits == waitsSeen
			waitsSeen = l.waits
			// Where the lease has only run out, nothing is about to arrive, and a spin would take a core from the caller.
			idleSince = time.Time{}
			if resumed := l.standBy(timer); !resumed {
				idleSince = l.lastWaitEnd
			}
			continue
		}
		progressed := l.guarded(l.step)
		if !l.keepPolling(progressed, host.Now(), &idleSince, backgroundSpin) && l.sleep(Forever) && !l.callerDrives {
			l.awaken()
		}
	}
}

func (l *Loop) standBy(timer *time.Timer) (resumed bool) {
	var expired <-chan time.Time
	if !l.parked {
		timer.Reset(lease)
		expired = timer.C
	}
	l.mutex.Unlock()
	select {
	case <-l.resume:
		resumed = true
	case <-expired:
	}
	l.lock()
	l.parked = false
	return resumed
}
