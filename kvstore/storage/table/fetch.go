package table

import (
	"iter"
	"slices"
)

// Fetch is one caller's wait for rows. The zero value has not begun, and a wait that ends is zero again.
type Fetch struct {
	ids, rows wait
	// again is set while ids are being looked up, whose rows have yet to be asked for.
	again bool
}

// wait lasts until so much of a tally is done. The zero value has not begun.
type wait struct {
	tally *tally
	until uint64
}

func (w *wait) begun() bool { return w.tally != nil }

// begin waits for all that has been asked, unless ask asks for nothing.
func (w *wait) begin(from *tally, ask func()) {
	before := from.asked
	ask()
	if from.asked > before {
		*w = wait{from, from.asked}
	}
}

// ended makes a wait that has ended zero.
func (w *wait) ended() bool {
	if w.begun() && w.tally.done >= w.until {
		*w = wait{}
	}
	return !w.begun()
}

// poll begins a wait for the rows that want asks of a tier, once that has room. It reports whether the wait has ended.
func (w *wait) poll(from *tier, want func()) bool {
	if !w.begun() {
		if from.congested() {
			return false
		}
		w.begin(from.reads.tally, want)
		from.startReads()
	}
	return w.ended()
}

// Fetch has the rows of ids brought into memory, and reports whether they have come. If not, a transfer is running,
// and the caller asks again once one has finished.
func (t *Table) Fetch(f *Fetch, ids iter.Seq[[]int64]) bool {
	by := byRound(t.clock)
	if f.again {
		by = byRepeat
	}
	return t.fetch(f, ids, func(slots []int32) { t.tier.wantAll(slots, by) })
}

// Expect begins to bring rows that a Fetch will soon ask for, unless the disk is behind.
func (t *Table) Expect(ids []int64) {
	t.fetch(new(Fetch), slices.Values([][]int64{ids}), func(slots []int32) { t.tier.wantAll(slots, byNotice) })
}

// FetchSlots is Fetch for a caller that needs only to know which ids have rows, or that will delete those.
func (t *Table) FetchSlots(f *Fetch, ids []int64) bool {
	return t.fetch(f, slices.Values([][]int64{ids}), func(slots []int32) {
		if len(t.tier.images) > 0 { // A snapshot may need the rows.
			t.tier.wantAll(slots, bySweep)
		}
	})
}

// fetch asks for the rows of the ids that are in memory at once. If it must look up others, it then asks for all again.
func (t *Table) fetch(f *Fetch, ids iter.Seq[[]int64], want func(slots []int32)) bool {
	if t.tier == nil {
		return true
	}
	locate, cold := t.rows.findAll, t.rows.cold
	if cold != nil {
		locate = cold.want
	}
	ask := func() {
		f.rows.begin(t.tier.reads.tally, func() {
			for some := range ids {
				for batch := range slices.Chunk(some, batchIDs) {
					locate(batch, t.located[:])
					want(t.located[:len(batch)])
				}
			}
		})
		t.tier.startReads()
	}
	switch {
	case !f.ids.ended():
		return false
	case f.again:
		f.again = false
		ask()
	case f.rows.begun():
	case t.Congested():
		return false
	case cold == nil:
		ask()
	default:
		f.ids.begin(&cold.tally, func() {
			cold.awaitRetry()
			ask()
		})
		f.again = f.ids.begun()
	}
	if cold != nil {
		cold.startLookup()
	}
	return !f.again && f.rows.ended()
}

// FetchScan is Fetch for the rows that Scan would give.
func (t *Table) FetchScan(f *Fetch, cursor, count int) bool {
	if t.tier == nil {
		return true
	}
	if !f.rows.begun() {
		t.Tidy()
	}
	return f.rows.poll(t.tier, func() { t.rows.scan(cursor, count, func(_ int, slot int32) { t.tier.want(slot, bySweep) }) })
}
