package sim

import (
	"hash/crc32"
	"slices"
)

// This file holds a deterministic job against its twin: the same seed's job with no fault.

// pullID is the same in both runs: a worker's n-th pull.
type pullID struct {
	key, number int
}

// result is what a pull returned.
type result struct {
	pullID
	bound    round
	checksum uint32
	final    bool
}

// noteResult keeps a pull of an opaque key for the twin, unless a departure may have changed it. The model already
// knows exactly what any other key must hold.
func (t *trainer) noteResult(pulled result, data []byte, whole bool) {
	k := t.keys[pulled.key]
	if !t.joined || t.async || !k.opaque {
		return
	}
	pulled.checksum = crc32.ChecksumIEEE(data)
	if t.deterministic && !t.anyDeparted() && len(t.workers) == t.firstWorkers() {
		t.results = append(t.results, pulled)
	}
	if !whole || t.mayBeDropped() {
		return
	}
	if earlier, known := k.results[pulled.bound]; known && earlier != pulled.checksum {
		t.fail("%v before round %v is not the same for %v as for an earlier pull", k, pulled.bound, t)
	}
	k.results[pulled.bound] = pulled.checksum
}

func (w *world) needsTwin() bool {
	return w.deterministic && w.copies.epoch() > 1 &&
		slices.ContainsFunc(w.workers, func(t *trainer) bool { return len(t.results) > 0 })
}

func (w *world) compareWith(twin *world) {
	for rank, t := range w.workers[:w.firstWorkers()] {
		undisturbed := twin.workers[rank].results
		for _, got := range t.results {
			at := slices.IndexFunc(undisturbed, func(other result) bool { return other.pullID == got.pullID })
			if at < 0 || undisturbed[at] != got {
				w.fail("%v before round %v, as %v pulled it, differs from the undisturbed run's", w.keys[got.key], got.bound, t)
			} else if got.final {
				w.tally["final weights equal the undisturbed run's"]++
			}
		}
	}
}
