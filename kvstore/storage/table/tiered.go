package table

import (
	"cmp"
	"fmt"
	"iter"
	"slices"

	"github.com/gradwire/gradwire/core/base/status"
)

// This file has what only a table with MaxMemory needs. On any other table its methods do nothing.

const (
	// The index and the records stay in memory, and the cache has what they leave. It keeps a quarter of the share,
	// or minCacheBytes if that is less, and they may pass the share by overdraftBytes.
	minCacheBytes  = 32 << 20
	overdraftBytes = 128 << 20
	// maxUnwrittenBytes bounds what a copy that cannot refuse updates keeps in memory while its disk is full.
	maxUnwrittenBytes = 64 << 20
	// sweepBytes is how far a snapshot fetches ahead.
	sweepBytes = 512 << 10
)

// Tiered reports whether the table keeps some rows on disk.
func (s Spec) Tiered() bool { return s.MaxMemory > 0 }

// UseDisk must follow New if the spec is Tiered. If it fails, the table can only be freed, and Err says why.
func (t *Table) UseDisk(disk Disk) {
	t.disk = disk
	if t.spec.Tiered() {
		t.tier, t.unusable = t.newTier(t.state)
	}
}

func (t *Table) newTier(state State) (*tier, error) {
	file, err := t.disk.Create()
	if err != nil {
		return nil, err
	}
	return newTier(t.disk, file, formatOf(&t.spec, state), share(t.spec.MaxMemory, t.parts)), nil
}

// Err reports a row that could not be read back. What the table has returned since the last nil is then undefined.
func (t *Table) Err() error {
	if t.unusable != nil {
		return t.unusable
	}
	return t.tier.err()
}

// reshapes reports whether rows would gain or lose a part of their state.
func (t *Table) reshapes(wanted State) bool {
	return wanted.Widths != t.state.Widths || wanted.Class != t.state.Class && wanted.Widths != [3]int{}
}

func (t *Table) replaceTier(wanted State, continued bool) error {
	if !t.reshapes(wanted) {
		return nil
	}
	next, err := t.newTier(wanted)
	if err != nil {
		return err
	}
	if err := next.reserve(t.rows.used); err != nil {
		next.free()
		return err
	}
	if t.rows.used > 0 {
		from := heritage{parent: t.tier, slots: t.rows.used, left: t.rows.used, initial: wanted.Initial}
		for which := range from.kept {
			from.kept[which] = continued && wanted.Widths[which] == t.state.Widths[which]
		}
		next.inherit(from)
	}
	t.tier.free()
	t.tier = next
	return nil
}

// bookkeepingBytes is the memory that so many rows take wherever they are, with the present candidates.
func (t *Table) bookkeepingBytes(rows int) int {
	return rows*(t.spec.bookkeepingBytes()+sizeOf[address]()) + t.candidates.used*candidateBytes
}

// Tidy starts to write what is over MaxMemory. Rows may leave memory, so it must not come between a Round and its writes.
func (t *Table) Tidy() {
	if t.tier != nil {
		own := share(t.spec.MaxMemory, t.parts)
		t.tier.room = max(own-t.bookkeepingBytes(t.rows.used)-t.tier.inheritedBytes(), min(own/4, minCacheBytes))
		t.tier.tidy()
	}
}

// Congested reports whether the disk must catch up before more rows are written.
func (t *Table) Congested() bool {
	t.Tidy()
	return t.tier.congested()
}

// Fetch is one caller's wait for rows. The zero value has not begun, and a wait that ends is zero again.
type Fetch struct {
	tally *tally
	until uint64
}

// poll begins a wait, with want, once the tier has room. It reports whether the wait has ended.
func (f *Fetch) poll(from *tier, want func()) bool {
	if f.tally == nil {
		if from.congested() {
			return false
		}
		before := from.reads.tally.asked
		want()
		if from.reads.tally.asked == before {
			return true
		}
		from.startReads()
		*f = Fetch{from.reads.tally, from.reads.tally.asked}
	}
	if f.tally.done < f.until {
		return false
	}
	*f = Fetch{}
	return true
}

func (t *Table) fetch(wait *Fetch, want func()) bool {
	if t.tier == nil {
		return true
	}
	if wait.tally == nil {
		t.Tidy()
	}
	return wait.poll(t.tier, want)
}

// Fetch has the rows of ids brought into memory, and reports whether they have come. If not, a transfer is running,
// and the caller asks again once one has finished.
func (t *Table) Fetch(wait *Fetch, ids iter.Seq[[]int64]) bool {
	return t.fetch(wait, func() {
		for some := range ids {
			t.want(some, byRound(t.clock))
		}
	})
}

// Expect begins to bring rows that a Fetch will soon ask for, unless the disk is behind.
func (t *Table) Expect(ids []int64) {
	t.fetch(new(Fetch), func() { t.want(ids, byNotice) })
}

func (t *Table) want(ids []int64, by use) {
	var slots [batchIDs]int32
	for batch := range slices.Chunk(ids, batchIDs) {
		t.rows.findAll(batch, slots[:])
		t.tier.wantAll(slots[:len(batch)], by)
	}
}

// FetchScan is Fetch for the rows that Scan would give.
func (t *Table) FetchScan(wait *Fetch, cursor, count int) bool {
	return t.fetch(wait, func() { t.rows.scan(cursor, count, func(_ int, slot int32) { t.tier.want(slot, bySweep) }) })
}

// CheckRoom reserves the disk for an update with the given state, that adds up to so many rows, or else refuses it.
// Unlike the budget it differs between copies, so only a primary asks, before it proposes the update.
func (t *Table) CheckRoom(wanted State, added int) error {
	if t.tier == nil {
		return nil
	}
	wanted = t.complete(wanted)
	rows := max(t.rows.used, min(t.rows.count+added, t.spec.capacity(t.parts, wanted).rows))
	if rows > t.rows.used && (rows > maxTieredRows || t.bookkeepingBytes(rows)-overdraftBytes > share(t.spec.MaxMemory, t.parts)) {
		return fullError{status.Errorf(status.Resource, "this server's share (1 of %d) of max_memory=%d cannot index %d rows: each takes %d bytes of memory "+
			"even while it is on disk, and a server holds at most %d; raise max_memory, or add servers",
			t.parts, t.spec.MaxMemory, rows, t.spec.bookkeepingBytes()+sizeOf[address](), maxTieredRows)}
	}
	holder := t.tier
	if t.reshapes(wanted) {
		var err error
		if holder, err = t.newTier(wanted); err != nil {
			return err
		}
		defer holder.free()
	}
	if err := cmp.Or(holder.blocks.reserve(rows), t.unwritten(t.tier.slack)); err != nil {
		return fullError{err}
	}
	return nil
}

// unwritten returns why more than so many bytes are stuck in memory, if they are.
func (t *Table) unwritten(bytes int) error {
	if t.tier != nil && t.tier.excessBytes() > bytes {
		return t.tier.writes.failure
	}
	return nil
}

// CheckOverflow is for a caller that cannot refuse rows, as a backup or a load cannot. It fails once too many are stuck in memory.
func (t *Table) CheckOverflow() error {
	if err := t.unwritten(maxUnwrittenBytes); err != nil {
		return fmt.Errorf("over %d MiB of rows wait in memory, since %w", maxUnwrittenBytes>>20, err)
	}
	return t.Err()
}
