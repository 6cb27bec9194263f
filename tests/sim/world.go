// Package sim runs whole jobs on one goroutine, with a seeded clock and network. The scheduler (package cluster) and
// the rounds (package round) are the real ones. Around them are models of the code that drives them over sockets.
package sim

import (
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"sort"
)

// Times are in ticks. They keep the order of the real ones, but are closer to a message's delay, to make races common.
const (
	lossGrace   = 30
	verdictWait = 90
	peerTimeout = 200
	joinTimeout = 1500
	// mostEvents is far more than any job needs.
	mostEvents = 1_000_000
)

// Tally counts what happened, by name.
type Tally map[string]int

// violation is the panic that ends a run.
type violation string

type event struct {
	at int
	do func()
}

type world struct {
	*rand.Rand
	job
	now        int
	agenda     []event // latest first
	delivered  int
	faultsAt   []int // counts of delivered messages
	links      []*link
	processes  []*process
	scheduler  *scheduler
	servers    []*server
	workers    []*worker
	restarts   int // that remain
	evidence   evidence
	tally      Tally
	transcript io.Writer
}

// Run simulates the job that a seed stands for, and returns the first promise that it breaks. transcript may be nil.
func Run(seed uint64, tally Tally, transcript io.Writer) (err error) {
	w := &world{Rand: rand.New(rand.NewPCG(seed, 0)), tally: tally, transcript: transcript}
	defer func() {
		if broken := recover(); broken != nil {
			err = fmt.Errorf("at tick %d: %v", w.now, broken)
		}
	}()
	w.planJob()
	w.planFaults()
	w.startScheduler()
	for rank := range w.size.Servers {
		w.startServer(rank)
	}
	ranked := !w.oneIn(4)
	for rank := range w.size.Workers {
		if !ranked {
			rank = -1
		}
		w.startWorker(rank)
	}
	for events := 0; len(w.agenda) > 0; events++ {
		w.require(events < mostEvents, "the job never comes to rest")
		next := w.agenda[len(w.agenda)-1]
		w.now, w.agenda = next.at, w.agenda[:len(w.agenda)-1]
		next.do()
	}
	w.checkEnd()
	return nil
}

func (w *world) oneIn(n int) bool { return w.IntN(n) == 0 }

func (w *world) between(least, most int) int { return least + w.IntN(most-least+1) }

func (w *world) schedule(delay int, do func()) {
	at := w.now + delay
	index := sort.Search(len(w.agenda), func(i int) bool { return w.agenda[i].at <= at })
	w.agenda = slices.Insert(w.agenda, index, event{at, do})
}

func (w *world) log(format string, arguments ...any) {
	if w.transcript != nil {
		_, _ = fmt.Fprintf(w.transcript, "%5d  %s\n", w.now, fmt.Sprintf(format, arguments...))
	}
}

func (w *world) require(holds bool, format string, arguments ...any) {
	if !holds {
		panic(violation(fmt.Sprintf(format, arguments...)))
	}
}
