package node

import (
	"math/rand/v2"
	"slices"
	"time"

	"github.com/gradwire/gradwire/core/scheduler"
)

// Who keeps a node waiting is sampled at its ticks, so the data path pays nothing for it.
const (
	historyTicks = int(10 * time.Second / tickInterval)
	rateTicks    = int(2 * time.Second / tickInterval)
	// A sample looks at this many open rounds, and blames nobody for a wait with more latecomers than this.
	sampleSize = 64
)

// Observable is an Operation that surveys and metrics can look into. Its methods do not wait for answers.
type Observable interface {
	// Kind is one of a few fixed words, or empty for a request that is counted as another.
	Kind() string
	// Observe lists the nodes that it waits for. late is set if they have yet to make their call.
	Observe() (awaited []int, late bool)
}

// activity is what a node has been doing.
type activity struct {
	requests map[string]uint64 // by kind
	begun    uint64
	pending  int
	// waited is the time with a request pending, up to waitingSince.
	waited       time.Duration
	waitingSince time.Time
	lostPeers    int
	failovers    int
	// calls counts every call and request. busyAt is the last tick that found one awaited, or new.
	calls, callsAtTick uint64
	busyAt             time.Time

	history []sample        // oldest first
	delays  map[int]float64 // of every sample ever
	// inquiring are the meetings whose latecomers the last sample asked the scheduler for.
	inquiring []*Meeting
}

type sample struct {
	at                       time.Time
	sent, received, requests uint64
	delays                   map[int]float64 // seconds, by the node that was late
}

func (a *activity) requestBegun(request *Request) {
	a.pending++
	a.calls++
	if a.pending == 1 {
		a.waitingSince = request.begun
	}
	if operation, ok := request.operation.(Observable); ok && operation.Kind() != "" {
		a.count(operation.Kind())
	}
}

func (a *activity) count(kind string) {
	a.requests[kind]++
	a.begun++
	a.calls++
}

// CountCall is for a call that has ended without becoming a request. It needs the lock.
func (n *Node) CountCall(kind string) { n.activity.count(kind) }

func (a *activity) requestEnded() {
	a.pending--
	if a.pending == 0 {
		a.waited += time.Since(a.waitingSince)
	}
}

func (a *activity) timeWaited() time.Duration {
	if a.pending > 0 {
		return a.waited + time.Since(a.waitingSince)
	}
	return a.waited
}

func (r *Request) observe() (awaited []int, late bool) {
	if operation, ok := r.operation.(Observable); ok {
		return operation.Observe()
	}
	return nil, false
}

// Kind implements Observable. A meeting with a name is a part of some other request.
func (m *Meeting) Kind() string {
	if m.arrival.Name == "" {
		return "barrier"
	}
	return ""
}

// Observe implements Observable, with the scheduler's last answer.
func (m *Meeting) Observe() ([]int, bool) {
	// An answer that lists this node was meant for its last meeting, and came after that had passed.
	if len(m.awaited) == 0 || slices.Contains(m.awaited, m.customer.Node.ID) {
		return nil, false
	}
	return m.awaited, true
}

// sample shares one tick among the waits, and each wait's share among its latecomers.
func (n *Node) sample(now time.Time) {
	a := &n.activity
	taken := sample{at: now, requests: a.begun}
	taken.sent, taken.received = n.traffic()
	waits := n.lateForCalls()
	for _, round := range n.openRounds(sampleSize) {
		waits = append(waits, round.Awaiting)
	}
	waits = slices.DeleteFunc(waits, func(late []int) bool { return len(late) == 0 || len(late) > sampleSize })
	if len(waits) > 0 {
		taken.delays = map[int]float64{}
	}
	for _, late := range waits {
		share := tickInterval.Seconds() / float64(len(waits)*len(late))
		for _, node := range late {
			taken.delays[node] += share
			a.delays[node] += share
		}
	}
	if len(a.history) == historyTicks {
		a.history = slices.Delete(a.history, 0, 1)
	}
	a.history = append(a.history, taken)
}

func (n *Node) lateForCalls() (waits [][]int) {
	for _, asked := range n.activity.inquiring {
		late, _ := asked.Observe()
		waits = append(waits, late)
	}
	n.activity.inquiring = nil
	for _, c := range n.customers {
		oldest := c.oldestInLine()
		switch meeting := c.oldestMeeting(); {
		case oldest == nil || c.abandoned:
		case meeting != nil:
			// Only the scheduler knows. In a large group a few members ask it, not all.
			if rand.IntN(len(c.Members)) < sampleSize {
				meeting.Awaited()
				n.activity.inquiring = append(n.activity.inquiring, meeting)
			}
		default:
			if awaited, late := oldest.observe(); late {
				waits = append(waits, awaited)
			}
		}
	}
	return waits
}

func (c *Customer) oldestMeeting() (oldest *Meeting) {
	for _, waiting := range c.meetings {
		if oldest == nil || waiting[0].begun.Before(oldest.begun) {
			oldest = waiting[0]
		}
	}
	return oldest
}

// openRounds lists up to limit of the keys that wait for workers. A key that several loops hold is listed once.
func (n *Node) openRounds(limit int) (waits []scheduler.Wait) {
	listed := map[[2]string]bool{}
	n.eachSite(func(s *Site) {
		for wait := range s.server.OpenRounds() {
			if len(waits) == limit {
				return
			}
			if key := [2]string{wait.In, wait.What}; !listed[key] {
				listed[key] = true
				waits = append(waits, wait)
			}
		}
	})
	return waits
}
