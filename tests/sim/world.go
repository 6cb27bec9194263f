// Package sim runs whole jobs on one goroutine, with a seeded clock and network. The nodes, their loops, the scheduler,
// the workers' stores and the servers are the product's own code. Only the clock, the links, the connections to the
// scheduler and the compute pool are the simulator's, so a seed always stands for the same run.
//
// The checks see only what a user could: the calls that workers make, and the values and errors that they get.
package sim

import (
	"fmt"
	"io"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"sort"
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

type event struct {
	at time.Duration
	do func()
}

type world struct {
	*rand.Rand
	job
	now    time.Duration
	agenda []event // latest first
	// events counts those that have run. It orders calls more finely than the clock does.
	events int

	scheduler *schedulerService
	processes []*process
	workers   []*trainer
	paths     []*path
	triggers  []trigger
	restarts  int  // that remain
	doomed    bool // it has lost a server or the scheduler

	violation  error
	tally      Tally
	transcript io.Writer
}

// Run simulates the job that a seed stands for, and returns the first promise that it breaks. transcript may be nil.
func Run(seed uint64, tally Tally, transcript io.Writer) (err error) {
	w := &world{Rand: rand.New(rand.NewPCG(seed, 0)), tally: tally, transcript: transcript}
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true)) // for a read of a buffer that has been unmapped
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("at %v: %v\n%s", w.now, value, debug.Stack())
		}
	}()
	w.planJob()
	w.startJob()
	for w.violation == nil && (len(w.agenda) > 0 || w.wakeIdleWorker()) {
		next := w.agenda[len(w.agenda)-1]
		w.agenda = w.agenda[:len(w.agenda)-1]
		w.now = next.at
		w.events++
		w.require(w.events < mostEvents, "the job never comes to rest")
		next.do()
	}
	w.checkOutcome()
	for _, k := range w.keys {
		k.checkReads()
	}
	for _, p := range w.processes {
		p.exit()
	}
	return w.violation
}

func (w *world) oneIn(n int) bool { return w.IntN(n) == 0 }

func (w *world) between(least, most int) int { return least + w.IntN(most-least+1) }

func (w *world) upTo(longest time.Duration) time.Duration {
	return time.Duration(w.Int64N(int64(longest/time.Microsecond))) * time.Microsecond
}

func pick[T any](w *world, among ...T) T { return among[w.IntN(len(among))] }

func (w *world) schedule(delay time.Duration, do func()) {
	at := w.now + delay
	index := sort.Search(len(w.agenda), func(i int) bool { return w.agenda[i].at <= at })
	w.agenda = slices.Insert(w.agenda, index, event{at, do})
}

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
	}
}
