package sim

import (
	"bytes"
	"fmt"
	"math"
	"math/bits"
	"slices"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/config"
)

// This file holds every value that was pulled against a model, which knows only the calls that the workers made.

// gradient is what a write has in its column. Every number of workers divides it.
const gradient = 12

// round is the turn-th push of a key in a step.
type round struct{ step, turn int }

// creation is the round of an init.
var creation = round{step: -1}

func (r round) before(other round) bool {
	return r.step < other.step || r.step == other.step && r.turn < other.turn
}

// write is a push or an init.
type write struct {
	key    *key
	by     *trainer
	column int
	ids    []int64 // nil for every row
	round
	begun, completed int // events; completed is 0 until then
	outcome          func() error
	// confirmed says that the servers have it, and handedOver that they keep it without its worker's help.
	confirmed, handedOver bool
	epoch                 uint32 // of its worker's map, when it began

	// The first rows that were read with this write, and without it although they were due to have it if any did.
	present, absent *read
}

func (w *write) String() string {
	if w.round == creation {
		return fmt.Sprintf("the init of %v", w.by)
	}
	return fmt.Sprintf("the push of %v to round %v (column %d)", w.by, w.round, w.column)
}

func (w *write) covers(id int64) bool { return w.ids == nil || slices.Contains(w.ids, id) }

// refused is for an asynchronous store, where the push itself says so.
func (w *write) refused() bool {
	return w.key.async && w.completed > 0 && status.CodeOf(w.outcome()) == status.Resource
}

// read is one row of a pull.
type read struct {
	key *key
	by  *trainer
	id  int64
	// end follows the last of the rows from id on that were alike.
	end   int64
	row   []float32
	held  uint64 // a bit for each column that is not zero
	bound round  // the first that it must not hold
	// observer is set for a replacement that has yet to join.
	observer bool
	// outdated is set if the job may have dropped both the worker and a server that answered it.
	outdated bool
	// settledAt is the last event before it at which nothing was in flight, or 0.
	settledAt    int
	begun, ended int // events
}

func (r *read) String() string {
	return fmt.Sprintf("row %d of %v, as %v pulled it before round %v", r.id, r.key, r.by, r.bound)
}

// record keeps a pull's rows. Of those that only whole pushes write, it keeps each that differs from the last.
func (k *key) record(pulled read, ids []int64, values []float32) {
	k.tally["pull is checked"]++
	pulled.ended = k.events
	pulled.outdated = pulled.by.dropped && k.copies.epoch() > 1
	var last *read
	for i := range len(values) / columns {
		r := pulled
		r.id, r.row = int64(i), values[i*columns:][:columns]
		if ids != nil {
			r.id = ids[i]
		}
		r.end = r.id + 1
		plain := !slices.Contains(k.ids, r.id)
		if plain && last != nil && bytes.Equal(tensor.BytesOf(last.row), tensor.BytesOf(r.row)) {
			last.end = r.end
			continue
		}
		kept := r
		k.reads = append(k.reads, &kept)
		last = nil
		if plain {
			last = &kept
		}
	}
}

// forgetAbandonedCreations drops what a creator read of a key that it was lost before publishing. Another then made the key anew.
func (k *key) forgetAbandonedCreations() {
	for _, w := range k.writes {
		holds := func(r *read) bool { return r.row[w.column] != 0 }
		if w.round == creation && w.by.mayBeDropped() && !slices.ContainsFunc(k.reads, func(r *read) bool { return r.by != w.by && holds(r) }) {
			k.reads = slices.DeleteFunc(k.reads, holds)
		}
	}
}

func (k *key) checkReads() {
	k.forgetAbandonedCreations()
	for _, r := range k.reads {
		r.gatherEvidence()
	}
	for _, w := range k.writes {
		w.checkFate()
	}
	if k.async {
		k.checkNothingIsUnseen()
	}
	divisors := map[[3]int64]float64{}
	for _, r := range k.reads {
		r.checkAmounts(divisors)
	}
}

// checkNothingIsUnseen requires a row to hold all that it held for any pull which had ended. A synchronous pull needs no
// such check, since its round says what it holds.
func (k *key) checkNothingIsUnseen() {
	for i, later := range k.reads {
		for _, earlier := range k.reads[:i] {
			lost := earlier.held &^ later.held
			if lost != 0 && earlier.ended < later.begun && earlier.id < later.end && later.id < earlier.end && !later.outdated {
				k.fail("%v is in %v, and then not in %v", k.writes[bits.TrailingZeros64(lost)], earlier, later)
			}
		}
	}
}

// gatherEvidence notes which writes the row holds, and which it lacks that it would hold if they had been applied.
func (r *read) gatherEvidence() {
	k := r.key
	// Without an optimizer, a synchronous round replaces what was there.
	oldest, inits := creation, 0
	for column, amount := range r.row {
		if amount == 0 {
			continue
		}
		if column >= len(k.writes) || !k.writes[column].covers(r.id) || !r.mayHold(k.writes[column]) {
			k.fail("%v has %v in column %d, which no earlier write put there", r, amount, column)
			return
		}
		r.held |= 1 << column
		w := k.writes[column]
		if w.present == nil {
			w.present = r
		}
		if w.round == creation {
			inits++
		} else if k.optimizer == nil && !k.async && oldest.before(w.round) {
			oldest = w.round
		}
	}
	if k.kind != tableKey && k.kind != reduction && oldest == creation && inits != 1 {
		k.fail("%v holds %d inits", r, inits)
	}
	for _, w := range k.writes {
		switch held := r.row[w.column] != 0; {
		case held && w.before(oldest):
			k.fail("%v holds %v, which round %v replaced", r, w, oldest)
		case held || !w.covers(r.id) || w.before(oldest) || !r.mustHold(w):
		case w.absent == nil || w.by == r.by:
			w.absent = r
		}
	}
	r.checkWaitedForMembers()
}

func (r *read) mayHold(w *write) bool {
	if r.key.async && w.by != r.by || r.observer {
		return w.begun <= r.ended
	}
	return w.before(r.bound)
}

// mustHold reports whether the row must hold the write, if that is ever applied.
func (r *read) mustHold(w *write) bool {
	switch k := r.key; {
	case w.round == creation:
		return true
	case r.observer:
		return false
	case !k.async || w.by == r.by:
		return w.before(r.bound)
	case r.outdated:
		return false
	case w.completed > 0 && w.completed < r.begun && w.outcome() == nil:
		return true
	case w.by.exited && w.by.exitedAt < r.settledAt:
		return !k.doomed
	default:
		return r.awaits(w.by) && w.turn < r.bound.turn-k.staleness
	}
}

// awaits reports whether the bound on staleness has the pull wait for a worker.
func (r *read) awaits(other *trainer) bool {
	return r.key.staleness != config.Unset && !other.replacement && !r.by.replacement && !other.mayBeDropped() && !r.by.mayBeDropped() && other.leftAt > r.ended
}

// checkWaitedForMembers finds a pull that returned without a push that was never made.
func (r *read) checkWaitedForMembers() {
	k := r.key
	for _, other := range k.workers {
		needed := round{r.bound.step, r.bound.turn - 1}
		if k.async {
			needed.turn -= k.staleness
		}
		awaited := k.async && r.awaits(other) || !k.async && !k.elastic
		if awaited && needed.turn >= 0 && other.step <= needed.step && k.writeTo(needed, other) == nil {
			k.fail("%v did not wait for %v", r, other)
		}
	}
}

func (k *key) writeTo(at round, by *trainer) *write {
	if i := slices.IndexFunc(k.writes, func(w *write) bool { return w.round == at && w.by == by }); i >= 0 {
		return k.writes[i]
	}
	return nil
}

// checkFate requires a write to be in all of its key or in none, and in all unless there is a reason.
func (w *write) checkFate() {
	k := w.key
	switch {
	case w.present != nil && w.absent != nil:
		k.fail("%v is in %v, but not in %v", w, w.present, w.absent)
	case w.present != nil && w.refused():
		k.fail("%v was refused, but is in %v", w, w.present)
	case w.round == creation:
		k.require(w.absent == nil || w.by.pid != k.workers[0].pid || w.by.mayBeDropped() || w.by.leftAt < w.absent.ended, "%v is not in %v", w, w.absent)
	case w.present != nil && !w.confirmed && w.by.writtenOff:
		k.tally["lost worker's last push is applied whole"]++
	case w.absent == nil:
	case k.kind == reduction && w.by.closedEarly && w.absent.by != w.by:
	case k.async && k.mayRefuse() && (w.completed == 0 || w.outcome() != nil): // it was refused, or its worker left before it heard
	case !w.confirmed && w.absent.by != w.by && (w.by.mayBeDropped() || w.by.failure != nil) && (k.elastic || k.async):
		k.tally["lost worker's last push is dropped whole"]++
	case w.mayBeForgotten() && w.absent.by != w.by:
		k.tally["lost worker's open round is dropped by a recovery"]++
	case k.mayRefuse() && !k.async:
		k.tally["refused round is applied nowhere"]++
		k.require(w.by.refusals > 0 || !w.by.closed || w.by.closedEarly, "%v is not in %v, and its worker was never told", w, w.absent)
		for _, other := range k.writes {
			k.require(other.round != w.round || other.present == nil, "%v is not in %v, but %v was applied", w, w.absent, other)
		}
	default:
		k.fail("%v is lost: it is not in %v", w, w.absent)
	}
}

// mayBeForgotten reports whether the only copies of a push to an open round may have gone with its worker and an epoch.
func (w *write) mayBeForgotten() bool {
	k := w.key
	return k.elastic && !k.async && w.by.writtenOff && !w.handedOver && k.copies.epoch() > w.epoch
}

// checkAmounts requires each write in the row to have been applied once, and divided by its round's contributors.
// divisors has what other pulls found, by round and row.
func (r *read) checkAmounts(divisors map[[3]int64]float64) {
	k := r.key
	for _, w := range k.writes {
		amount := float64(r.row[w.column])
		if amount == 0 {
			continue
		}
		least, most := 1, 1
		if w.round != creation && k.optimizer["average"] == 1 {
			least, most = k.contributors(w.round)
		}
		if w.round != creation && k.optimizer["momentum"] > 0 {
			amount /= 2 - math.Pow(0.5, float64(r.roundsAfter(w.round)))
		}
		divisor, place := math.Round(gradient/amount), [3]int64{int64(w.step), int64(w.turn), r.id}
		earlier, known := divisors[place]
		divisors[place] = divisor
		switch {
		case !(math.Abs(amount*divisor-gradient) < 1e-3) || divisor < float64(least) || divisor > float64(most):
			k.fail("%v has %v of %v, not %d divided by %d to %d", r, amount, w, gradient, least, most)
		case known && divisor != earlier:
			k.fail("%v has %v divided by %v, but another pull by %v", r, w, divisor, earlier)
		case most > 1 && most < k.firstWorkers():
			k.tally["mean is of the survivors"]++
		}
	}
}

// roundsAfter counts the later rounds that the row holds, each of which has applied momentum again.
func (r *read) roundsAfter(first round) int {
	later := map[round]bool{}
	for _, w := range r.key.writes {
		if r.row[w.column] != 0 && first.before(w.round) {
			later[w.round] = true
		}
	}
	return len(later)
}

// contributors bounds a round's divisor. A member that skipped the round gave zeros. If it then departed, it may count or not.
func (k *key) contributors(at round) (least, most int) {
	for _, t := range k.workers {
		w := k.writeTo(at, t)
		skipped := w == nil && t.joined && t.from <= at.step && at.step < t.step
		stayed := !k.elastic || !t.mayBeDropped() && slices.ContainsFunc(k.reads, func(r *read) bool { return r.by == t && r.settledAt > 0 })
		switch {
		case w != nil && w.present != nil || skipped && stayed:
			least++
			most++
		case skipped || w != nil && w.absent == nil:
			most++
		}
	}
	return least, most
}
