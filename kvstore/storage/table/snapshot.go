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
	overwrite(slot int32) []byte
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
	rowTier
	rowWeights
	arrayCount = rowWeights + 1 + len(State{}.Widths)
)

func (t *Table) arrays() [arrayCount]array {
	return [...]array{
		&t.rows.records, &t.rows.recency.links, &t.candidates.records, &t.candidates.recency.links, &t.occurrences,
		t.tier, &t.weights, &t.planes[0], &t.planes[1], &t.planes[2],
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
	// cold is the image of a tier, until it is finished. Its slots below fetched have been asked for.
	cold    *image
	fetched int
	fetch   wait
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
			if number == rowTier {
				s.cold = m
			}
		}
	}
	return s
}

// blankBytes is about how much memory a Rebuilder touches for each blank piece.
const blankBytes = 512 << 10

func (t *Table) blanks() int {
	if t.tier != nil {
		return t.pinnedBytes(t.rows.used) / blankBytes
	}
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

// sweepBytes is how far a snapshot fetches ahead.
const sweepBytes = 512 << 10

// Ready reports whether Next would not wait for the disk. If not, a transfer is running.
func (s *Snapshot) Ready() bool {
	m := s.cold
	if m == nil || s.packer.Ready() {
		return true
	}
	from := m.array.(*tier)
	perPiece := pieces.DataBytes/from.slotBytes() + 1
	if !s.fetch.begun() {
		if m.untaken(s.fetched, perPiece+1) > perPiece || s.fetched == m.slots {
			return true
		}
		from.tidy()
	}
	return s.fetch.poll(from, func() {
		wanted := max(2*perPiece, min(sweepBytes, from.slack)/from.slotBytes())
		for s.fetched = m.cursor; s.fetched < m.slots && wanted > 0; s.fetched++ {
			if !m.taken.Has(s.fetched) {
				from.want(int32(s.fetched), bySweep)
				wanted--
			}
		}
	})
}

// untaken counts, up to most, the slots before end that the sweep has yet to take.
func (m *image) untaken(end, most int) (count int) {
	for slot := m.cursor; slot < end && count < most; slot++ {
		if !m.taken.Has(slot) {
			count++
		}
	}
	return count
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
		if err := s.sweep(max(0, slices.IndexFunc(s.images, (*image).holdsMemory))); err != nil {
			return nil, nil, err
		}
	}
	if len(s.images) == 0 {
		s.packer.Flush()
	}
	return s.packer.Pop()
}

// holdsMemory reports whether a plane lasts for the image's sake. A tier that does is on disk.
func (m *image) holdsMemory() bool {
	_, tiered := m.array.(*tier)
	return m.orphan != nil && !tiered
}

func (s *Snapshot) sweep(which int) (err error) {
	m := s.images[which]
	for ; m.left > 0 && !s.packer.Ready(); m.cursor++ {
		m.take(int32(m.cursor))
	}
	if m == s.cold {
		err = m.array.(*tier).err()
	}
	if m.left == 0 {
		m.close()
		s.images = slices.Delete(s.images, which, which+1)
		if m == s.cold {
			s.cold = nil
		}
	}
	return err
}

// Copied is the memory that the snapshot holds because the table has changed.
func (s *Snapshot) Copied() int {
	bytes := s.packer.Bytes()
	for _, m := range s.images {
		if m.holdsMemory() {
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
	s.images, s.cold = nil, nil
	s.packer.Free()
}

// preserveRows comes after touch, and before the weights or state of rows are written. Slots that are none are passed over.
func (t *Table) preserveRows(slots ...int32) {
	if t.rows.cold != nil {
		return // Touching has written their heads.
	}
	if t.tier != nil {
		for _, slot := range slots {
			if slot != none {
				t.tier.modify(slot, true)
			}
		}
		return
	}
	t.weights.preserveAll(slots)
	for which := range t.planes {
		t.planes[which].preserveAll(slots)
	}
}

// renewRow is preserveRows for a row that is about to be written whole.
func (t *Table) renewRow(slot int32) {
	if t.tier != nil {
		t.tier.modify(slot, false)
	} else {
		t.preserveRows(slot)
	}
}
