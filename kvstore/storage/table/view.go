package table

import (
	"cmp"
	"encoding/binary"
	"slices"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/storage/pieces"
)

// List is one kind of a View's entries.
type List int

// Each list has its own columns. Ids, ages and counts are int64.
const (
	Rows       List = iota // ids, ages, weights, and each part of the state that exists
	Candidates             // ids, ages and counts
	Removed                // ids, of rows and candidates alike. Only a delta has any
	Lists
)

// Counts says how much a table has changed.
type Counts struct {
	// Entries is the length of each of the delta's lists.
	Entries [Lists]int64
	Rounds  int64
}

// View is a Snapshot for a checkpoint. It gives live entries by their positions, which are the same on every copy of the
// table, and can give only those that have changed. It lasts until Close, even if the table is freed.
type View struct {
	clock   int64
	lists   [Removed]viewList
	removed []int64
	changes Counts
	known   bool
}

// viewList is the rows or the candidates.
type viewList struct {
	images    []*image // of the records, and then of each further column
	originals pieces.Originals
	touched   pieces.Marks
	cursor    pieces.Cursor
	// spill is nil unless the rows are in a tier. That is then the only image, apart from any of the records.
	spill *spill
	// vacant has the slots that were, if the records are in the tier.
	vacant pieces.Marks
	// narrowed is set once only the delta can be read.
	narrowed bool
}

// View copies no row. mark names this moment, for a later View to take as since.
func (t *Table) View(pool *buffer.Pool, mark, since uint64) *View {
	v := &View{clock: t.clock, known: true}
	columns := [Removed][]array{
		Rows:       {&t.rows.records, t.tier, &t.weights, &t.planes[0], &t.planes[1], &t.planes[2]},
		Candidates: {&t.candidates.records, &t.occurrences},
	}
	for list, from := range [Removed]*directory{Rows: &t.rows, Candidates: &t.candidates} {
		delta, known := from.journal.Mark(mark, since, t.clock)
		v.known = v.known && known
		v.removed = append(v.removed, delta.Removed...)
		v.changes.Entries[list] = int64(delta.Touched.Count())
		v.changes.Rounds = delta.Elapsed
		v.lists[list].touched = delta.Touched
		v.lists[list].watch(pool, columns[list], from.used)
	}
	if t.rows.cold != nil && t.rows.count < t.rows.used {
		l := &v.lists[Rows]
		l.vacant = slices.Clone(t.rows.cold.vacant)
		copy(l.images[0].taken, l.vacant) // Filling one then needs no read.
	}
	v.changes.Entries[Removed] = int64(len(v.removed))
	return v
}

func (l *viewList) watch(pool *buffer.Pool, arrays []array, slots int) {
	l.originals.Pool = pool
	for _, held := range arrays {
		if held.slotBytes() > 0 {
			m := &image{keeper: &l.originals, number: len(l.images), array: held, slots: slots, left: slots, taken: pieces.NewMarks(slots)}
			if from, tiered := held.(*tier); tiered {
				l.spill = &spill{from: from, slots: slots}
				m.keeper = l.spill
			}
			held.watch(m)
			l.images = append(l.images, m)
		}
	}
}

// Changes are those since the earlier mark. If they are not known, there is no delta.
func (v *View) Changes() (counts Counts, known bool) { return v.changes, v.known }

// Read copies count entries of a list, from the position first. The list is the whole table's, or the delta's.
// A read may repeat the last or skip ahead. What lies before first is freed.
func (v *View) Read(list List, delta bool, first, count int, columns [][]byte) error {
	if list < Rows || list >= Lists || delta && !v.known || !slices.EqualFunc(v.entryBytes(list), columns, func(bytes int, column []byte) bool {
		return len(column) == count*bytes
	}) {
		return errBadRead()
	}
	if list != Removed {
		return v.lists[list].read(v.clock, delta, first, count, columns)
	}
	if first > len(v.removed) || count > len(v.removed)-first {
		return errBadRead()
	}
	copy(columns[0], tensor.BytesOf(v.removed[first:][:count]))
	return nil
}

func errBadRead() error { return wire.Malformed("a read does not fit its table's snapshot") }

func (v *View) entryBytes(list List) []int {
	if list == Removed {
		return []int{8}
	}
	bytes := []int{8, 8}
	if cold := v.lists[list].spill; cold != nil {
		return append(bytes, cold.columnBytes()...)
	}
	for _, m := range v.lists[list].images[1:] {
		bytes = append(bytes, m.array.slotBytes())
	}
	return bytes
}

// Fetch is Table.Fetch for the rows of a Read.
func (v *View) Fetch(list List, delta bool, first, count int) bool {
	l := &v.lists[Rows]
	if list != Rows || l.spill == nil || delta && !v.known || l.err() != nil {
		return true
	}
	return l.spill.poll(func(visit func(i, slot int)) {
		cursor := l.cursor
		cursor.Walk(first, count, l.order(delta), visit)
	})
}

func (l *viewList) err() error { return cmp.Or(l.originals.Err(), l.spill.err()) }

// order gives the first slot of the list from a given one on.
func (l *viewList) order(delta bool) func(from int) int {
	if !delta {
		return l.nextLive
	}
	l.narrow()
	return l.touched.Next
}

func (l *viewList) read(clock int64, delta bool, first, count int, columns [][]byte) error {
	if err := l.err(); err != nil {
		return err
	}
	next := l.order(delta)
	found := delta == l.narrowed && l.cursor.Walk(first, count, next, func(i, slot int) {
		held := l.record(slot)
		binary.LittleEndian.PutUint64(columns[0][8*i:], uint64(held.id))
		binary.LittleEndian.PutUint64(columns[1][8*i:], uint64(clock-held.pushed))
		if l.spill != nil {
			l.spill.read(slot, i, count, columns[2:])
			return
		}
		for number := 1; number < len(l.images); number++ {
			item := l.item(number, slot)
			copy(columns[1+number][i*len(item):], item)
		}
	})
	if !found {
		return errBadRead()
	}
	l.originals.Pass(l.cursor.Passed())
	if l.spill != nil {
		l.spill.passed = l.cursor.Passed()
	}
	return l.err()
}

// narrow spares updates the copying of entries that the delta lacks.
func (l *viewList) narrow() {
	for i := 0; !l.narrowed && i < len(l.images); i++ {
		for word := range l.images[i].taken {
			wanted := uint64(0)
			if word < len(l.touched) {
				wanted = l.touched[word]
			}
			l.images[i].taken[word] |= ^wanted
		}
	}
	l.narrowed = true
}

// item is a slot as it was.
func (l *viewList) item(number, slot int) []byte {
	if original := l.originals.Get(number, slot); original != nil {
		return original
	}
	return l.images[number].array.slot(int32(slot))
}

func (l *viewList) coldRecords() bool { return l.spill != nil && len(l.images) == 1 }

func (l *viewList) record(slot int) record {
	if l.coldRecords() {
		return readRecord(l.spill.row(slot))
	}
	return readRecord(l.item(0, slot))
}

func (l *viewList) live(slot int) bool {
	if l.coldRecords() {
		return !l.vacant.Holds(slot)
	}
	return l.record(slot).pushed != vacant
}

func (l *viewList) nextLive(from int) int {
	for slot := from; slot < l.images[0].slots; slot++ {
		if l.live(slot) {
			return slot
		}
	}
	return -1
}

// Close must be called once.
func (v *View) Close() {
	for i := range v.lists {
		v.lists[i].spill.free()
		for _, m := range v.lists[i].images {
			m.close()
		}
		v.lists[i].originals.Free()
	}
}
