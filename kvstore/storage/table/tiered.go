package table

import (
	"cmp"
	"fmt"

	"github.com/gradwire/gradwire/core/base/status"
)

// This file and fetch.go have what only a table with MaxMemory needs. On any other table their methods do nothing.

const (
	// The cache has what the bookkeeping leaves. It keeps a quarter of the share, or minCacheBytes if that is less.
	// Bookkeeping that cannot go to disk may pass the share by overdraftBytes.
	minCacheBytes  = 32 << 20
	overdraftBytes = 128 << 20
	// maxUnwrittenBytes bounds what a copy that cannot refuse updates keeps in memory while its disk is full.
	maxUnwrittenBytes = 64 << 20
)

// Tiered reports whether the table keeps some rows on disk.
func (s Spec) Tiered() bool { return s.MaxMemory > 0 }

// coldIDs reports whether the rows' ids go to disk too. They cannot if any round may need the one that was pushed longest ago.
func (s Spec) coldIDs() bool { return s.Tiered() && !s.ordersRows() }

func (t *Table) share() int { return share(t.spec.MaxMemory, t.parts) }

// UseDisk must follow New if the spec is Tiered. If it fails, the table can only be freed, and Err says why.
func (t *Table) UseDisk(disk Disk) {
	t.disk = disk
	if !t.spec.Tiered() {
		return
	}
	t.tier, t.unusable = t.newTier(t.state)
	if t.unusable == nil && t.spec.coldIDs() {
		t.rows = directory{recency: newRecency(false), firstVacant: none}
		t.rows.cold = &coldDirectory{locator: newLocator(disk, t.share()), tier: t.tier}
	}
}

func (t *Table) newTier(state State) (*tier, error) {
	return newTier(t.disk, formatOf(&t.spec, state), t.share())
}

// Err reports a row or an id that could not be read back. What the table has returned since the last nil is then undefined.
func (t *Table) Err() error {
	if ids := t.rows.cold; ids != nil && ids.broken != nil {
		return ids.broken
	}
	return cmp.Or(t.unusable, t.tier.err())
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
	_ = next.reserve(t.rows.used)
	if t.rows.used > 0 {
		from := heritage{parent: t.tier, slots: t.rows.used, initial: wanted.Initial}
		for which := range from.kept {
			from.kept[which] = continued && wanted.Widths[which] == t.state.Widths[which]
		}
		next.inherit(from)
	}
	t.tier.free()
	t.tier = next
	if t.rows.cold != nil {
		t.rows.cold.tier = next
	}
	return nil
}

// pinnedBytes is the bookkeeping that cannot go to disk, for so many rows and the present candidates.
func (t *Table) pinnedBytes(rows int) int {
	if t.rows.cold != nil {
		rows = 0
	}
	return rows*t.spec.bookkeepingBytes() + t.candidates.used*candidateBytes
}

// Tidy starts to write what is over MaxMemory. Rows may leave memory, so it must not come between a Round and its writes.
func (t *Table) Tidy() {
	if t.tier == nil {
		return
	}
	taken := t.pinnedBytes(t.rows.used) + t.rows.journal.Bytes() + t.tier.inheritedBytes()
	if ids := t.rows.cold; ids != nil {
		ids.startUpdate()
		if !t.awaitsRows() { // Whoever does will use their ids next.
			ids.trim()
		}
		taken += ids.bytes() + 8*len(ids.vacant)
	}
	t.tier.room = max(t.share()-taken, min(t.share()/4, minCacheBytes))
	t.tier.tidy()
}

func (t *Table) awaitsRows() bool { return t.tier.reads.tally.done < t.tier.reads.tally.asked }

// Congested reports whether the disk must catch up before more rows are written. If so, a transfer is running.
func (t *Table) Congested() bool {
	t.Tidy()
	if ids := t.rows.cold; ids != nil && (ids.behind() || ids.excessBytes() > t.tier.slack && (ids.looking || t.awaitsRows())) {
		return true
	}
	return t.tier.congested()
}

// CheckRoom reserves the disk for an update with the given state, that adds up to so many rows, or else refuses it.
// Unlike the budget it differs between copies, so only a primary asks, before it proposes the update.
func (t *Table) CheckRoom(wanted State, added int) error {
	if t.tier == nil {
		return nil
	}
	wanted = t.complete(wanted)
	rows := max(t.rows.used, min(t.rows.count+added, t.spec.capacity(t.parts, wanted).rows))
	if rows > t.rows.used && t.pinnedBytes(rows)-overdraftBytes > t.share() {
		return fullError{status.Errorf(status.Resource, "this server's share (1 of %d) of max_memory=%d is too small for %d rows: evict and max_age keep %d bytes "+
			"in memory for each row, and admit_after keeps %d for each id that it is counting; raise max_memory, or add servers",
			t.parts, t.spec.MaxMemory, rows, recordBytes+indexBytes+linkBytes, candidateBytes)}
	}
	if ids := t.rows.cold; ids != nil && added > 0 && ids.failure != nil {
		return fullError{ids.failure}
	}
	holder := t.tier
	if t.reshapes(wanted) {
		var err error
		if holder, err = t.newTier(wanted); err != nil {
			return err
		}
		defer holder.free()
	}
	if err := cmp.Or(holder.grow(rows), t.tier.unwritten(t.tier.slack)); err != nil {
		return fullError{err}
	}
	return nil
}

// CheckOverflow is for a caller that cannot refuse rows, as a backup or a load cannot. It fails once too many are stuck in memory.
func (t *Table) CheckOverflow() error {
	err := t.tier.unwritten(maxUnwrittenBytes)
	if ids := t.rows.cold; err == nil && ids != nil && ids.excessBytes() > maxUnwrittenBytes {
		err = ids.failure
	}
	if err != nil {
		return fmt.Errorf("over %d MiB of rows wait in memory, since %w", maxUnwrittenBytes>>20, err)
	}
	return t.Err()
}
