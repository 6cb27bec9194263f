package sim

import "time"

// agenda is the clock, and a heap of what is yet to happen. Events of one moment run in the order of their scheduling.
type agenda struct {
	now       time.Duration
	heap      []event
	scheduled int
}

type event struct {
	at    time.Duration
	order int
	do    func()
}

func (e *event) before(other *event) bool {
	return e.at < other.at || e.at == other.at && e.order < other.order
}

func (a *agenda) busy() bool { return len(a.heap) > 0 }

func (a *agenda) schedule(delay time.Duration, do func()) {
	a.scheduled++
	added := event{a.now + delay, a.scheduled, do}
	hole := len(a.heap)
	a.heap = append(a.heap, added)
	for hole > 0 && added.before(&a.heap[(hole-1)/2]) {
		a.heap[hole] = a.heap[(hole-1)/2]
		hole = (hole - 1) / 2
	}
	a.heap[hole] = added
}

// next moves the clock to the earliest event, and returns it.
func (a *agenda) next() func() {
	count := len(a.heap) - 1
	first, last := a.heap[0], a.heap[count]
	hole := 0
	for child := 1; child < count; child = 2*hole + 1 {
		if child+1 < count && a.heap[child+1].before(&a.heap[child]) {
			child++
		}
		if last.before(&a.heap[child]) {
			break
		}
		a.heap[hole] = a.heap[child]
		hole = child
	}
	a.heap[hole] = last
	a.heap = a.heap[:count]
	a.now = first.at
	return first.do
}
