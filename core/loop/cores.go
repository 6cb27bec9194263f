package loop

import (
	"runtime"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/transport"
)

const (
	// A yield that takes this long has let another thread run.
	contestedYield = 2 * time.Microsecond
	// moveInterval bounds what is wasted where no core is free to move to.
	moveInterval = 2 * time.Millisecond
	// A yield that takes this long went to a thread that computes, and a sleeper would have been woken sooner.
	lostTurn, lostTurnPause = 2 * time.Millisecond, 50 * time.Millisecond
)

// The kernel likes to wake a thread on its waker's core, and takes milliseconds to part two that then poll.
// Meanwhile each waits out the other's spin. So a driver that finds a peer on its core moves off it.

// offerCore yields, as a driver does once it has polled in vain for a while. It lets go of the lock meanwhile.
func (l *Loop) offerCore(now time.Time) {
	core := currentCore()
	l.announceCore(core)
	l.mutex.Unlock()
	yieldThread()
	l.mutex.Lock()
	if l.closed || time.Since(now) < contestedYield || now.Sub(l.lastMove) < moveInterval {
		return
	}
	var taken unix.CPUSet
	for _, peer := range l.linked {
		if neighbor, ok := peer.link.(transport.Neighbor); ok && neighbor.PeerCore() != transport.NoCore {
			taken.Set(neighbor.PeerCore())
		}
	}
	if core != transport.NoCore && taken.IsSet(core) {
		l.announceCore(transport.NoCore) // or the peer would move too
		l.lastMove = now
		moveOff(&taken)
	}
}

// takeTurns is for a host with more nodes than cores. Those that wait for each other hand the core on by yielding,
// which costs far less than a sleep and a wake-up. It returns false, having kept the lock, when it is better to sleep.
func (l *Loop) takeTurns(now, idleSince time.Time) bool {
	if l.Spin || l.workers > 0 || now.Sub(idleSince) > callerSpin || now.Sub(l.lastLostTurn) < lostTurnPause {
		return false
	}
	l.mutex.Unlock()
	yieldThread()
	l.mutex.Lock()
	if time.Since(now) > lostTurn {
		l.lastLostTurn = now
	}
	l.admitContenders()
	return true
}

func (l *Loop) announceCore(core int) {
	for _, peer := range l.linked {
		if neighbor, ok := peer.link.(transport.Neighbor); ok {
			neighbor.SetCore(core)
		}
	}
}

func currentCore() int {
	var core uint32
	if _, _, errno := unix.RawSyscall(unix.SYS_GETCPU, uintptr(unsafe.Pointer(&core)), 0, 0); errno != 0 {
		return transport.NoCore
	}
	return int(core)
}

// moveOff has the kernel move this thread to another of the cores that it may use, and leaves its affinity as it was.
func moveOff(taken *unix.CPUSet) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var allowed unix.CPUSet
	if unix.SchedGetaffinity(0, &allowed) != nil {
		return
	}
	free := allowed
	for word := range free {
		free[word] &^= taken[word]
	}
	if free.Count() > 0 && unix.SchedSetaffinity(0, &free) == nil {
		_ = unix.SchedSetaffinity(0, &allowed)
	}
}

func yieldThread() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }
