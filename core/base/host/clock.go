package host

import "time"

var started = time.Now()

// Now is time.Now for measuring durations, at half the cost. It reads only the monotonic clock.
func Now() time.Time { return started.Add(time.Since(started)) }
