package table

import (
	"cmp"
	"encoding/binary"
	"math"

	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/storage/pieces"
)

// Rebuilder makes an empty table the same as a Snapshot, slot for slot. Its work is spread evenly over the pieces.
type Rebuilder struct {
	table  *Table
	arrays [arrayCount]array // nil until the head has come
	given  [arrayCount]pieces.Marks
	left   int // slots, over all arrays
	// The numbers of ids that the head promised.
	rows, candidates int

	blanks    int      // pieces that have yet to come
	untouched [][]byte // the table's memory
}

// Rebuild is for a table that New has just made. Until Finish has succeeded, the table can only be freed.
func (t *Table) Rebuild() *Rebuilder { return &Rebuilder{table: t} }

// Add takes the next piece.
func (b *Rebuilder) Add(meta, data []byte) error {
	if b.blanks > 0 {
		b.touch()
		return nil
	}
	if b.arrays[0] != nil {
		defer b.table.Tidy()
		return cmp.Or(pieces.Unpack(meta, data, b.addRun), b.table.CheckOverflow())
	}
	if err := b.table.Err(); err != nil {
		return err
	}
	if err := b.readHead(meta); err != nil {
		return err
	}
	t := b.table
	b.arrays = t.arrays()
	for number, held := range b.arrays {
		slots := t.directoryOf(number).used
		if err := held.reserve(slots); err != nil {
			return err
		}
		if held.slotBytes() > 0 {
			b.given[number] = pieces.NewMarks(slots)
			b.left += slots
			b.untouched = append(b.untouched, held.memory(slots)...)
		}
	}
	if err := t.rows.reserve(b.rows); err != nil {
		return err
	}
	err := t.candidates.index.reserve(b.candidates)
	b.untouched = append(b.untouched, t.rows.index.bytes(), t.candidates.index.bytes())
	b.blanks = t.blanks()
	return err
}

func (b *Rebuilder) touch() {
	b.blanks--
	for left := blankBytes; left > 0 && len(b.untouched) > 0; {
		span := b.untouched[0]
		bytes := min(left, len(span))
		pieces.Touch(span[:bytes])
		left -= bytes
		b.untouched[0] = span[bytes:]
		if bytes == len(span) {
			b.untouched = b.untouched[1:]
		}
	}
}

func (b *Rebuilder) readHead(head []byte) error {
	t, r := b.table, wire.Read(head)
	spec, err := ReadSpec(&r)
	if err != nil {
		return err
	}
	if spec != t.spec.WithFirstValues(spec) || r.Int(math.MaxInt) != t.parts {
		return pieces.Damaged("it is of another table")
	}
	t.spec = spec
	t.clock = int64(r.Int(math.MaxInt))
	t.evicted = int64(r.Int(math.MaxInt))
	steps := r.Bytes()
	state := State{Class: r.Text()}
	for which := range state.Widths {
		state.Widths[which] = r.Int(spec.Dim)
		state.Initial[which] = math.Float32frombits(uint32(r.Int(math.MaxUint32)))
	}
	if err := t.SetState(state); err != nil {
		return err
	}
	b.rows = t.rows.readHead(&r)
	b.candidates = t.candidates.readHead(&r)
	if r.Err() != nil || len(steps) != 8 {
		return pieces.Damaged("a table's head is cut short")
	}
	t.Steps = binary.LittleEndian.Uint64(steps)
	return nil
}

func (d *directory) readHead(r *wire.Reader) (count int) {
	d.used = r.Int(maxSlots)
	count = r.Int(d.used)
	for _, slot := range [...]*int32{&d.firstVacant, &d.recency.oldest, &d.recency.newest} {
		*slot = int32(r.Int(d.used) - 1)
	}
	return count
}

func (b *Rebuilder) addRun(run pieces.Run, items []byte) error {
	d := b.table.directoryOf(run.Array)
	if run.Array >= arrayCount || run.ItemBytes != b.arrays[run.Array].slotBytes() || run.First+run.Count > d.used {
		return pieces.Damaged("it has slots that the table lacks")
	}
	for slot := int32(run.First); len(items) > 0; slot++ {
		if !b.given[run.Array].Set(int(slot)) {
			return pieces.Damaged("it has a slot twice")
		}
		b.left--
		item := b.arrays[run.Array].overwrite(slot)
		items = items[copy(item, items):]
		sound := true
		switch run.Array {
		case rowTier:
			if d.cold != nil {
				d.adoptCold(slot, item)
			}
		case rowRecords:
			sound = d.adopt(slot, b.rows)
		case candidateRecords:
			sound = d.adopt(slot, b.candidates)
		case rowLinks, candidateLinks:
			around := d.recency.links.at(slot)
			sound = d.refers(int64(around.older)) && d.refers(int64(around.newer))
		}
		if !sound {
			return pieces.Damaged("a table's ids or their order do not add up")
		}
	}
	return nil
}

func (d *directory) refers(slot int64) bool { return slot >= int64(none) && slot < int64(d.used) }

// adopt indexes a slot whose record has been written, and reports whether that is sound.
func (d *directory) adopt(slot int32, most int) bool {
	held := d.records.at(slot)
	if held.pushed == vacant {
		return d.refers(held.id)
	}
	if d.count == most || d.find(held.id) != none {
		return false
	}
	d.index.insert(cell{tagOf(held.id), uint32(slot) + 1})
	d.count++
	return true
}

// Finish checks that nothing is missing.
func (b *Rebuilder) Finish() error {
	if b.arrays[0] == nil || b.left > 0 || b.table.rows.count != b.rows || b.table.candidates.count != b.candidates {
		return pieces.Damaged("some of a table's slots are missing")
	}
	return nil
}
