package table

import (
	"encoding/binary"
	"math"
	"slices"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/storage/pieces"
)

// array is a plane of any type, as bytes.
type array interface {
	reserve(count int) error
	slotBytes() int
	slot(slot int32) []byte
	memory(slots int) [][]byte
	watch(*image)
	unwatch(*image)
	free()
}

// The arrays of a snapshot. The indexes are left out: they follow from the records, and nothing depends on their order.
const (
	rowRecords = iota
	rowLinks
	candidateRecords
	candidateLinks
	candidateOccurrences
	rowWeights
	arrayCount = rowWeights + 1 + len(State{}.Widths)
)

func (t *Table) arrays() [arrayCount]array {
	return [...]array{
		&t.rows.records, &t.rows.recency.links, &t.candidates.records, &t.candidates.recency.links, &t.occurrences,
		&t.weights, &t.planes[0], &t.planes[1], &t.planes[2],
	}
}

func (t *Table) directoryOf(array int) *directory {
	if array >= candidateRecords && array <= candidateOccurrences {
		return &t.candidates
	}
	return &t.rows
}

// image is what a snapshot has yet to take of one array.
type image struct {
	keeper pieces.Keeper
	number int
	array  array
	// orphan is set once the table has let go of the array, which then lasts as long as some image needs it.
	orphan *orphan

	slots, left, cursor int
	taken               pieces.Marks
}

type orphan struct{ images int }

// take packs a slot, unless it has been, or came into use after the snapshot.
func (m *image) take(slot int32) {
	if int(slot) < m.slots && m.taken.Set(int(slot)) {
		m.left--
		m.keeper.Add(m.number, int(slot), m.array.slot(slot))
	}
}

func (m *image) close() {
	if m.orphan == nil {
		m.array.unwatch(m)
	} else if m.orphan.images--; m.orphan.images == 0 {
		m.array.free()
	}
}

// Snapshot is a table as it was at one moment. It costs a bit for each slot of each plane, and a copy of each slot that
// changes before it has been read. It lasts until Close, even if the table is freed.
type Snapshot struct {
	head   []byte
	blanks int // pieces that have yet to follow the head
	packer pieces.Packer
	images []*image // that are not finished
	bytes  int      // of all slots
}

// Snapshot copies no row.
func (t *Table) Snapshot(pool *buffer.Pool) *Snapshot {
	s := &Snapshot{head: t.appendHead(nil), blanks: t.blanks(), packer: pieces.Packer{Pool: pool}}
	for number, held := range t.arrays() {
		if slots := t.directoryOf(number).used; slots*held.slotBytes() > 0 {
			m := &image{keeper: &s.packer, number: number, array: held, slots: slots, left: slots, taken: pieces.NewMarks(slots)}
			held.watch(m)
			s.images = append(s.images, m)
			s.bytes += slots * held.slotBytes()
		}
	}
	return s
}

// blankBytes is about how much memory a Rebuilder touches for each blank piece.
const blankBytes = 512 << 10

func (t *Table) blanks() int {
	return (t.rows.used*t.spec.rowBytes(t.state) + t.candidates.used*candidateBytes) / blankBytes
}

// appendHead encodes all that is in no array.
func (t *Table) appendHead(fields wire.Fields) wire.Fields {
	fields = t.spec.Append(fields).Int(t.parts).Int(int(t.clock)).Int(int(t.evicted)).Bytes(binary.LittleEndian.AppendUint64(nil, t.Steps))
	fields = fields.Text(t.state.Class)
	for which, width := range t.state.Widths {
		fields = fields.Int(width).Int(int(math.Float32bits(t.state.Initial[which])))
	}
	for _, d := range [...]*directory{&t.rows, &t.candidates} {
		fields = fields.Int(d.used).Int(d.count).Int(int(d.firstVacant) + 1).Int(int(d.recency.oldest) + 1).Int(int(d.recency.newest) + 1)
	}
	return fields
}

// Next returns the head, the blanks, pieces of the arrays, and then a nil meta. The caller releases data, which may be nil.
func (s *Snapshot) Next() (meta []byte, data *buffer.Buffer, err error) {
	if head := s.head; head != nil {
		s.head = nil
		return head, nil, nil
	}
	if s.blanks > 0 {
		s.blanks--
		return pieces.Pad(nil, blankBytes), nil, nil
	}
	for !s.packer.Ready() && len(s.images) > 0 {
		// An orphan goes first, since its memory is then freed.
		s.sweep(max(0, slices.IndexFunc(s.images, func(m *image) bool { return m.orphan != nil })))
	}
	if len(s.images) == 0 {
		s.packer.Flush()
	}
	return s.packer.Pop()
}

func (s *Snapshot) sweep(which int) {
	m := s.images[which]
	for ; m.left > 0 && !s.packer.Ready(); m.cursor++ {
		m.take(int32(m.cursor))
	}
	if m.left == 0 {
		m.close()
		s.images = slices.Delete(s.images, which, which+1)
	}
}

// Copied is the memory that the snapshot holds because the table has changed.
func (s *Snapshot) Copied() int {
	bytes := s.packer.Bytes()
	for _, m := range s.images {
		if m.orphan != nil {
			bytes += m.slots * m.array.slotBytes()
		}
	}
	return bytes
}

// Progress is the share of the slots that have been taken.
func (s *Snapshot) Progress() float64 {
	left := 0
	for _, m := range s.images {
		left += m.left * m.array.slotBytes()
	}
	return 1 - float64(left)/float64(max(1, s.bytes))
}

// Close may be called at any point, and again.
func (s *Snapshot) Close() {
	for _, m := range s.images {
		m.close()
	}
	s.images = nil
	s.packer.Free()
}

// preserveRows comes before the weights or state of rows are written. Slots that are none are passed over.
func (t *Table) preserveRows(slots ...int32) {
	for _, floats := range [...]*plane[float32]{&t.weights, &t.planes[0], &t.planes[1], &t.planes[2]} {
		floats.preserveAll(slots)
	}
}
