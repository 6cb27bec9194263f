// Package sim runs whole jobs on one goroutine, with a seeded clock and network. The nodes, their loops, the scheduler,
// the workers' stores and the servers are the product's own code. Only the clock, the links, the connections to the
// scheduler, the compute pool and the source of memory are the simulator's, so a seed always stands for the same run.
//
// The checks of values see only what a user could: the calls that workers make, and the values and errors that they get.
package sim

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"runtime/debug"
	"time"
)

const (
	// peerTimeout is short, so that outages overlap the nodes' own timers.
	peerTimeout = 2 * time.Second
	// mostEvents is far more than any job needs.
	mostEvents = 300_000
)

// Tally counts what happened, by name.
type Tally map[string]int

// Options narrow a run, and say where its results go. The zero value runs any job with any fault.
type Options struct {
	// Only lists traits that the job must have, or with a leading "!" must lack.
	Only []string
	// Faults lists the kinds of fault that may strike. Nil allows all.
	Faults     []string
	Tally      Tally
	Transcript io.Writer
}

// ErrSkipped says that a seed's job does not have the traits that were asked for.
var ErrSkipped = errors.New("the job lacks the traits that were asked for")

type world struct {
	*rand.Rand
	seed uint64
	job
	agenda
	// events counts those that have run. It orders calls more finely than the clock does.
	events int

	control   controlPlane
	processes []*process
	workers   []*trainer
	paths     []*path
	faults    faults
	copies    copies
	doomed    bool   // it may have lost every copy of some state, or the scheduler
	folder    string // of its checkpoints, once it has any

	publications []*publication

	violation  error
	tally      Tally
	transcript io.Writer
}

// Run simulates the job that a seed stands for, and returns the first promise that it breaks.
func Run(seed uint64, options Options) error {
	w := newWorld(seed, options)
	if !w.hasTraits(options.Only) {
		return ErrSkipped
	}
	if err := w.run(); err != nil || !w.needsTwin() {
		return err
	}
	w.log("the same job again, undisturbed")
	twin := newWorld(seed, Options{Faults: []string{}, Transcript: options.Transcript})
	twin.voted = false
	if err := twin.run(); err != nil {
		return fmt.Errorf("undisturbed, %w", err)
	}
	w.compareWith(twin)
	return w.violation
}

func newWorld(seed uint64, options Options) *world {
	w := &world{Rand: rand.New(rand.NewPCG(seed, 0)), seed: seed, tally: options.Tally, transcript: options.Transcript}
	if w.tally == nil {
		w.tally = Tally{}
	}
	w.faults = faults{world: w, allowed: options.Faults}
	w.copies = copies{world: w}
	w.planJob()
	return w
}

func (w *world) run() (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true)) // for a read of memory that has been unmapped
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("at %v: %v\n%s", w.now, value, debug.Stack())
		}
		if w.folder != "" {
			err = errors.Join(err, os.RemoveAll(w.folder))
		}
	}()
	w.startJob()
	for w.violation == nil && (w.busy() || w.stir()) {
		w.events++
		if w.events == mostEvents {
			w.fail("the job never comes to rest")
		}
		if w.busy() {
			w.next()()
		}
	}
	w.checkOutcome()
	for _, k := range w.keys {
		k.checkReads()
	}
	w.log("the run is over")
	for _, p := range w.processes {
		p.exit()
	}
	return w.violation
}

// stir is called when nothing else can happen, and reports whether it has found something that can.
func (w *world) stir() bool {
	for _, p := range w.processes {
		if !p.frozen {
			p.run(func() {}) // a frame drives only the loop that it is for
		}
	}
	if w.busy() {
		return true
	}
	w.copies.checkAtRest()
	w.checkPublishedAtRest()
	if !w.faults.strikeAtRest() && !w.wakeIdleWorker() {
		return false
	}
	w.control.wake()
	return true
}

func (w *world) oneIn(n int) bool { return w.IntN(n) == 0 }

func (w *world) between(least, most int) int { return least + w.IntN(most-least+1) }

func (w *world) upTo(longest time.Duration) time.Duration {
	return time.Duration(w.Int64N(int64(longest/time.Microsecond))) * time.Microsecond
}

func pick[T any](w *world, among ...T) T { return among[w.IntN(len(among))] }

func (w *world) log(format string, arguments ...any) {
	if w.transcript != nil {
		_, _ = fmt.Fprintf(w.transcript, "%9.3f  %s\n", w.now.Seconds()*1000, fmt.Sprintf(format, arguments...))
	}
}

// note logs something that the tests count.
func (w *world) note(who fmt.Stringer, what string) {
	w.tally[what]++
	w.log("%v: %s", who, what)
}

// require does not panic, since a loop would take that for its node's failure.
func (w *world) require(holds bool, format string, arguments ...any) {
	if !holds {
		w.fail(format, arguments...)
	}
}

func (w *world) fail(format string, arguments ...any) {
	if w.violation == nil {
		w.violation = fmt.Errorf("at %v: %s", w.now, fmt.Sprintf(format, arguments...))
		w.log("VIOLATION %v", w.violation)
	}
}
