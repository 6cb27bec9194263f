package status

import "runtime/debug"

// Recovered turns a recovered panic into an Internal error that carries the stack.
func Recovered(value any) error {
	return Errorf(Internal, "internal error, please report it: %v\n%s", value, debug.Stack())
}

// Go runs work on a new goroutine. A panic would end the host process, so it goes to failed instead.
// Every goroutine of the library starts here, but for the compute pool's, which may not allocate.
func Go(failed func(error), work func()) {
	go func() {
		defer func() {
			if value := recover(); value != nil {
				failed(Recovered(value))
			}
		}()
		work()
	}()
}
