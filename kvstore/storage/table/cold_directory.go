package table

import (
	"encoding/binary"

	"github.com/gradwire/gradwire/kvstore/storage/pieces"
)

// journaledRows stands in for the size of a larger table, in the bound on the removals that its journal lists.
const journaledRows = 1 << 20

// coldDirectory takes the place of a directory's index and records, so that a row on disk needs no memory. A locator
// has the ids, and each record is the head of its row.
//
// A list of vacant slots through the records would take a read for each. So they are flags, and the lowest is used first.
type coldDirectory struct {
	*locator
	tier     *tier
	vacant   pieces.Marks
	earliest int // No slot below this is vacant.
}

func readRecord(head []byte) record {
	return record{id: int64(binary.NativeEndian.Uint64(head)), pushed: int64(binary.NativeEndian.Uint64(head[8:]))}
}

func (r record) write(head []byte) {
	binary.NativeEndian.PutUint64(head, uint64(r.id))
	binary.NativeEndian.PutUint64(head[8:], uint64(r.pushed))
}

func (c *coldDirectory) vacate(slot int32) {
	c.vacant.Grow(int(slot) + 1)
	c.vacant.Set(int(slot))
	c.earliest = min(c.earliest, int(slot))
}

func (d *directory) addCold(id, round int64) int32 {
	c, slot := d.cold, int32(d.used)
	if d.count == d.used {
		d.used++
		c.tier.cache.prefetch(slot + prefetchAhead)
	} else {
		c.earliest = c.vacant.Next(c.earliest)
		c.vacant.Clear(c.earliest)
		slot = int32(c.earliest)
	}
	pieces.Record(&d.journal, 0, slot)
	record{id, round}.write(c.tier.modify(slot, false))
	c.set(id, slot)
	d.count++
	return slot
}

func (d *directory) removeCold(id int64, slot int32) {
	c := d.cold
	d.journal.Remove(int(slot), id, min(d.used, journaledRows))
	record{pushed: vacant}.write(c.tier.modify(slot, false))
	c.set(id, none)
	c.vacate(slot)
	d.count--
}

func (c *coldDirectory) touch(slots []int32, round int64) {
	for i, slot := range slots {
		c.tier.cache.prefetch(slots[min(i+prefetchAhead, len(slots)-1)])
		if slot != none {
			binary.NativeEndian.PutUint64(c.tier.modify(slot, true)[8:], uint64(round))
		}
	}
}

// adoptCold is adopt for a row that begins with its record.
func (d *directory) adoptCold(slot int32, row []byte) {
	held := readRecord(row)
	if held.pushed == vacant {
		d.cold.vacate(slot)
		return
	}
	d.cold.set(held.id, slot)
	d.count++
}
