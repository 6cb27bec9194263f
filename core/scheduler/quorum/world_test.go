package quorum

import (
	"bytes"
	"container/heap"
	"fmt"
	"math/rand/v2"
	"slices"
)

// Times are in milliseconds.
const (
	tick         = 50
	electionTime = ElectionTicks * tick
	peerTimeout  = 6000
)

type event struct {
	at, order int
	do        func()
}

type events []event

func (e events) Len() int      { return len(e) }
func (e events) Swap(i, j int) { e[i], e[j] = e[j], e[i] }
func (e events) Less(i, j int) bool {
	return e[i].at < e[j].at || e[i].at == e[j].at && e[i].order < e[j].order
}
func (e *events) Push(item any) { *e = append(*e, item.(event)) }
func (e *events) Pop() any {
	last := (*e)[len(*e)-1]
	*e = (*e)[:len(*e)-1]
	return last
}

// world is one seeded run. Its network loses, repeats and reorders every kind of message.
type world struct {
	*rand.Rand
	now, scheduled int
	events         events
	slowest, loss  int // the longest delay, and the percentage that is lost or repeated

	job       job
	processes []*process
	bySession map[ID]*process
	cut       bool // during a partition
	// The latest partition, or loss of a majority, began at splitAt, when no log went beyond frontier.
	splitAt  int
	frontier uint64

	// history has the one body of each message to a session, and confirmed how many from it have taken effect.
	history   map[ID][][]byte
	confirmed map[ID]uint64
	// advanced has the sides that have added to those since the split.
	advanced map[bool]bool
	states   map[uint64][]byte // by the index of the last entry applied
	tally    map[string]int
}

type complaint string

func (w *world) require(holds bool, format string, arguments ...any) {
	if !holds {
		panic(complaint(fmt.Sprintf("at %d ms, ", w.now) + fmt.Sprintf(format, arguments...)))
	}
}

func (w *world) after(delay int, do func()) {
	w.scheduled++
	heap.Push(&w.events, event{w.now + delay, w.scheduled, do})
}

// runUntil reports whether done came to hold within the limit.
func (w *world) runUntil(limit int, done func() bool) bool {
	for deadline := w.now + limit; !done(); {
		if len(w.events) == 0 || w.events[0].at > deadline {
			w.now = deadline
			return false
		}
		next := heap.Pop(&w.events).(event)
		w.now = next.at
		next.do()
	}
	return true
}

func (w *world) wait(duration int) { w.runUntil(duration, func() bool { return false }) }

func (w *world) reaches(from, to *process) bool { return !w.cut || from.side == to.side }

func (w *world) send(from, to *process, arrive func()) {
	copies := 1
	if w.IntN(100) < w.loss {
		copies = 2 * w.IntN(2)
	}
	for range copies {
		w.after(w.IntN(w.slowest+1), func() {
			if w.reaches(from, to) {
				to.run(arrive)
			}
		})
	}
}

func (w *world) living() []*process {
	return slices.DeleteFunc(slices.Clone(w.processes), func(p *process) bool { return p.dead })
}

// leader is the serving voter that has applied the most.
func (w *world) leader() (found *process) {
	for _, p := range w.living() {
		if p.voter != nil && p.voter.Serving() && (found == nil || p.voter.log.applied > found.voter.log.applied) {
			found = p
		}
	}
	return found
}

func (w *world) split() {
	w.splitAt = w.now
	w.advanced = map[bool]bool{}
	for _, p := range w.living() {
		if p.voter != nil {
			last, _ := p.voter.log.LastIndex()
			w.frontier = max(w.frontier, last)
		}
	}
}

// progress is called when a voter does something that none has done before.
func (w *world) progress(by *process) {
	// For a while, a minority may still complete the majority of an entry that the others had stored.
	if w.advanced != nil && (by.voter.log.applied > w.frontier || w.now > w.splitAt+2*electionTime) {
		w.advanced[by.side] = true
		w.require(len(w.advanced) == 1, "both sides of a partition make progress")
	}
}

func (w *world) checkOutput(by *process, to ID, number uint64, body []byte) {
	known := w.history[to]
	w.require(number <= uint64(len(known)), "session %d is sent message %d after only %d", to, number, len(known))
	if number == uint64(len(known)) {
		w.history[to] = append(known, body)
		w.progress(by)
		return
	}
	w.require(bytes.Equal(known[number], body), "message %d to session %d is both %.200s and %.200s", number, to, known[number], body)
}

// checkInheritance holds a new leader to all that any earlier one has told a session.
func (w *world) checkInheritance(by *process, of Inherited) {
	for i, body := range of.Outbox {
		w.checkOutput(by, of.ID, of.Acknowledged+uint64(i), body)
	}
	if p := w.bySession[of.ID]; p != nil {
		w.require(of.Acknowledged <= p.received, "the voters forgot message %d to session %d, which never got it", p.received, of.ID)
	}
	// One that was frozen just as it was elected is behind, and can commit nothing.
	if by == w.leader() && !by.everFrozen {
		w.require(of.Received >= w.confirmed[of.ID], "a new leader has lost a message that session %d was told it had", of.ID)
		w.require(of.Acknowledged+uint64(len(of.Outbox)) == uint64(len(w.history[of.ID])), "a new leader has lost a message to session %d", of.ID)
	}
}

// checkState compares voters, however each came by its state, and bounds the log.
func (w *world) checkState(v *Voter) {
	if v.raft == nil || v.log.applied == 0 {
		return
	}
	first, _ := v.log.FirstIndex()
	entries := int(v.log.applied + 1 - first)
	w.require(entries <= 2*(v.log.segmentBytes/entryOverheadBytes+lagEntries), "a log has %d entries", entries)
	if first > 2 {
		w.tally["a log is compacted"]++
	}
	if v.log.applied%64 != 0 {
		return
	}
	state := v.Snapshot()
	if other, known := w.states[v.log.applied]; known {
		w.require(bytes.Equal(state, other), "two voters differ after entry %d", v.log.applied)
		w.tally["two voters are compared"]++
	}
	w.states[v.log.applied] = state
}
