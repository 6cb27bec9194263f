package table

import (
	"math"
	"unsafe"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/kvstore/storage/pieces"
)

const (
	none     int32 = -1 // in place of a slot
	maxSlots       = math.MaxInt32
	vacant         = math.MinInt64 // in place of a round

	// batchIDs is how many lookups go through each step together. Their cache lines fit the first-level cache.
	batchIDs = 128
)

// record says whose a slot is. A vacant slot's id is the next vacant slot.
type record struct {
	id     int64
	pushed int64 // the round of its last push, which is negative if that was before a restore
}

// directory gives slots to a set of ids, and knows when each was last pushed. Rows and candidates have one each.
type directory struct {
	index       index
	records     plane[record]
	recency     recency
	count       int
	used        int // the slots below this are live or vacant
	firstVacant int32
	// journal sees every write of a slot, since each follows add or touch.
	journal pieces.Journal
	// If cold is set, the index and the records stay empty.
	cold *coldDirectory
}

func newDirectory(ordered bool) directory {
	return directory{records: newPlane[record](1), recency: newRecency(ordered), firstVacant: none}
}

// reserve makes room for count ids at a time.
func (d *directory) reserve(count int) error {
	if count > maxSlots {
		return fullError{status.Errorf(status.Resource, "one server holds at most %d ids of a table; add servers, or give the table a budget", maxSlots)}
	}
	if d.cold != nil {
		return nil
	}
	if err := d.records.reserve(count); err != nil {
		return err
	}
	if err := d.recency.links.reserve(count); err != nil {
		return err
	}
	return d.index.reserve(count)
}

func (d *directory) find(id int64) int32 {
	if d.count == 0 {
		return none
	}
	if d.cold != nil {
		return d.cold.find(id)
	}
	tag := tagOf(id)
	for position := d.index.start(tag); ; position = d.index.next(position) {
		position = d.index.seek(tag, position)
		if slot := d.index.items[position].slot(); slot == none || d.records.at(slot).id == id {
			return slot
		}
	}
}

// findAll is find for many ids.
func (d *directory) findAll(ids []int64, slots []int32) {
	if d.count == 0 {
		fill(slots[:len(ids)], none)
		return
	}
	if d.cold != nil {
		d.cold.findAll(ids, slots)
		return
	}
	for start := 0; start < len(ids); start += batchIDs {
		d.findBatch(ids[start:min(start+batchIDs, len(ids))], slots[start:])
	}
}

// findBatch takes each step for every id before the next step, so that the cache misses of a step overlap.
func (d *directory) findBatch(ids []int64, slots []int32) {
	var tags [batchIDs]uint32
	for i, id := range ids {
		tags[i] = tagOf(id)
		buffer.Prefetch(unsafe.Pointer(&d.index.items[d.index.start(tags[i])]))
	}
	for i, tag := range tags[:len(ids)] {
		slots[i] = d.index.items[d.index.seek(tag, d.index.start(tag))].slot()
		if slots[i] != none {
			buffer.Prefetch(unsafe.Pointer(d.records.at(slots[i])))
		}
	}
	for i, id := range ids {
		if slots[i] != none && d.records.at(slots[i]).id != id {
			slots[i] = d.find(id) // another id has the same tag
		}
	}
}

// add takes an absent id, as the newest. The caller has reserved room.
func (d *directory) add(id, round int64) int32 {
	if d.cold != nil {
		return d.addCold(id, round)
	}
	slot := d.firstVacant
	if slot == none {
		slot = int32(d.used)
		d.used++
	} else {
		d.firstVacant = int32(d.records.at(slot).id)
	}
	d.records.preserve(slot)
	pieces.Record(&d.journal, 0, slot)
	*d.records.at(slot) = record{id, round}
	d.index.insert(cell{tagOf(id), uint32(slot) + 1})
	if d.recency.kept() {
		d.recency.append(&d.recency.chain, slot)
	}
	d.count++
	return slot
}

// drop removes an id, if it is present.
func (d *directory) drop(id int64) {
	switch slot := d.find(id); {
	case slot == none:
	case d.cold != nil:
		d.removeCold(id, slot)
	default:
		d.remove(slot)
	}
}

func (d *directory) record(slot int32) record {
	if d.cold != nil {
		return readRecord(d.cold.tier.slot(slot))
	}
	return *d.records.at(slot)
}

func (d *directory) live(slot int) bool {
	if d.cold != nil {
		return !d.cold.vacant.Holds(slot)
	}
	return d.records.at(int32(slot)).pushed != vacant
}

// remove is not for a cold directory.
func (d *directory) remove(slot int32) {
	d.records.preserve(slot)
	held := d.records.at(slot)
	d.journal.Remove(int(slot), held.id, d.used)
	d.index.remove(cell{tagOf(held.id), uint32(slot) + 1})
	if d.recency.kept() {
		d.recency.unlink(slot)
	}
	*held, d.firstVacant = record{int64(d.firstVacant), vacant}, slot
	d.count--
}

// touch marks slots as pushed in this round, apart from those that are none.
func (d *directory) touch(slots []int32, round int64) {
	pieces.Record(&d.journal, 0, slots...)
	if d.cold != nil {
		d.cold.touch(slots, round)
		return
	}
	d.records.preserveAll(slots)
	for _, slot := range slots {
		if slot != none {
			d.records.at(slot).pushed = round
		}
	}
	for start := 0; start < len(slots) && d.recency.kept(); start += batchIDs {
		d.recency.renew(slots[start:min(start+batchIDs, len(slots))])
	}
}

// countStale is how many ids were last pushed in the cutoff round or before, apart from those in spared.
func (d *directory) countStale(cutoff int64, spared []int32) (stale int) {
	for slot := d.recency.oldest; slot != none && d.records.at(slot).pushed <= cutoff; slot = d.recency.links.at(slot).newer {
		stale++
	}
	if stale == 0 {
		return 0
	}
	for _, slot := range spared {
		if slot != none && d.records.at(slot).pushed <= cutoff {
			stale--
		}
	}
	return stale
}

// trim drops the oldest ids until keep are left, but none that was pushed after the cutoff round.
func (d *directory) trim(keep int, cutoff int64) (dropped int64) {
	for d.count > keep && d.recency.oldest != none && d.records.at(d.recency.oldest).pushed <= cutoff {
		d.remove(d.recency.oldest)
		dropped++
	}
	return dropped
}

// scan visits up to limit live slots in order, from cursor.
func (d *directory) scan(cursor, limit int, visit func(i int, slot int32)) (filled, next int) {
	for ; cursor < d.used && filled < limit; cursor++ {
		if d.live(cursor) {
			visit(filled, int32(cursor))
			filled++
		}
	}
	return filled, cursor
}

func (d *directory) free() {
	if d.cold != nil {
		d.cold.free()
	}
	d.index.free()
	d.records.free()
	d.recency.links.free()
	*d = newDirectory(d.recency.kept())
}

func fill[T any](items []T, value T) {
	for i := range items {
		items[i] = value
	}
}
