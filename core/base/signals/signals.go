// Package signals lets the host program's signals through while one of its threads waits in the library.
//
// A thread has its signals blocked for as long as it runs Go, since a handler would overflow a goroutine's stack.
// Every wait that a host's thread can reach must therefore go through Wait, or Ctrl-C would not end the program.
package signals

import (
	"syscall"
	"time"
)

// longestDelay bounds how long a signal stays pending for a thread that waits.
const longestDelay = 50 * time.Millisecond

// Deliver runs the calling thread's pending handlers, if that thread is the host's. The C ABI sets it at start-up.
var Deliver = func() {}

// Wait calls wait with short time limits until it returns true, and delivers signals between the calls.
// It returns false once timeout has passed. A negative timeout has no limit.
func Wait(timeout time.Duration, wait func(time.Duration) bool) bool {
	if timeout >= 0 && timeout <= longestDelay {
		return wait(timeout)
	}
	var start time.Time
	if timeout >= 0 {
		start = time.Now()
	}
	for next := longestDelay; !wait(next); {
		if timeout >= 0 {
			next = min(longestDelay, timeout-time.Since(start))
		}
		if next <= 0 {
			return false
		}
		Deliver()
	}
	return true
}

// Await waits for done to be closed, like Wait.
func Await(done <-chan struct{}, timeout time.Duration) bool {
	return Wait(timeout, func(limit time.Duration) bool {
		if limit > 0 {
			select {
			case <-done:
			case <-time.After(limit):
			}
		}
		select {
		case <-done:
			return true
		default:
			return false
		}
	})
}

// Stderr writes to standard error. os.Stderr would kill the process on a broken pipe, even if the host ignores SIGPIPE.
type Stderr struct{}

func (Stderr) Write(text []byte) (int, error) {
	written := 0
	for written < len(text) {
		count, err := syscall.Write(syscall.Stderr, text[written:])
		if err != nil {
			return written, err
		}
		written += count
	}
	return written, nil
}
