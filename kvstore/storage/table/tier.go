package table

import (
	"cmp"
	"slices"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/storage/pieces"
)

// rowFormat lays out a row's record, weights and state in one run of bytes, so that a miss is one read.
type rowFormat struct {
	head, weightBytes int    // The head is the record, unless the directory keeps that.
	offsets           [4]int // of each part of the state, and of the end
}

func formatOf(spec *Spec, state State) (f rowFormat) {
	if spec.coldIDs() {
		f.head = recordBytes
	}
	f.weightBytes = spec.storedBytes()
	f.offsets[0] = f.head + (f.weightBytes+3)&^3
	for which, width := range state.Widths {
		f.offsets[which+1] = f.offsets[which] + 4*width
	}
	return f
}

func (f *rowFormat) bytes() int { return f.offsets[3] }

func (f *rowFormat) offset(slot int32) int64 { return int64(slot) * int64(f.bytes()) }

func (f *rowFormat) weights(row []byte) []byte { return row[f.head : f.head+f.weightBytes] }

func (f *rowFormat) state(which int, row []byte) []float32 {
	return tensor.View[float32](row[f.offsets[which]:f.offsets[which+1]])
}

// tier holds the rows of a table with MaxMemory, by slot: the hot ones in a cache, and the rest in their slots' places in a file.
// What a slot holds never depends on where it is, so copies that cache different rows stay alike.
//
// A row leaves memory only in tidy or when a write ends, and only once the file has it. A row that is used without
// having been fetched is read on the spot, which stalls the caller and is otherwise harmless.
type tier struct {
	disk     Disk
	file     File
	reserved int // slots
	refused  int // After a failure, reserve does not ask the disk for fewer slots than this.
	format   rowFormat
	cache    cache
	// room is the memory that the cache may take, and slack is by how much it may pass that before fetches wait.
	room, slack int

	heritage heritage
	reads    reads
	writes   writes

	peeked  int32 // the slot whose row is in scratch
	scratch []byte
	broken  error // a row could not be read, or had no memory

	images []*image
	// spills hold the rows that a View still needs and that have changed here.
	spills []*tier
	// holders are the table or the snapshots that outlive it, the next tier, and the transfers that are running.
	holders int
}

// heritage is the tier from before the optimizer's state changed form. Its rows are converted one by one as they
// are first written, since rewriting the whole file would stop training.
type heritage struct {
	parent      *tier
	slots, left int // the parent's, and those of them that are not yet converted
	converted   pieces.Marks
	kept        [3]bool
	initial     [3]float32
}

const (
	// A small share has a small slack.
	slacksPerShare = 8
	// A file grows by an eighth more than it must, up to maxGrowthBytes.
	maxGrowthBytes = 64 << 20
)

func newTier(disk Disk, format rowFormat, share int) (*tier, error) {
	file, err := disk.Create()
	if err != nil {
		return nil, err
	}
	return &tier{
		disk: disk, file: file, format: format, cache: newCache(format.bytes()), slack: min(share/slacksPerShare, 2*transferBytes),
		reads: reads{tally: new(tally)}, peeked: none, scratch: make([]byte, format.bytes()), holders: 1,
	}, nil
}

// inherit takes the place of a tier that has so many slots.
func (t *tier) inherit(from heritage) {
	from.left = from.slots
	from.converted = pieces.NewMarks(from.slots)
	t.heritage = from
	t.reads.tally = from.parent.reads.tally
	from.parent.holders++
}

func (t *tier) inherits(slot int32) bool {
	return int(slot) < t.heritage.slots && !t.heritage.converted.Has(int(slot))
}

func (t *tier) fail(err error) { t.broken = cmp.Or(t.broken, err) }

func (t *tier) err() error {
	if t == nil {
		return nil
	}
	return cmp.Or(t.broken, t.heritage.parent.err())
}

// slot is a row for reading. One that is not in the cache lasts until the next call.
func (t *tier) slot(slot int32) []byte {
	if number := t.cache.find(slot); number != none {
		return t.cache.use(number)
	}
	switch {
	case t.peeked == slot:
	case t.inherits(slot):
		t.convert(slot, t.scratch)
	default:
		t.reads.tally.stalls++
		t.fail(t.file.Read([]int64{t.format.offset(slot)}, t.scratch))
	}
	t.peeked = slot
	return t.scratch
}

// prefetch leaves the row's pins for its readers.
func (t *tier) prefetch(slot int32) {
	if number := t.cache.find(slot); number != none {
		buffer.PrefetchRow(t.format.weights(t.cache.rows.row(number)))
	}
}

func (t *tier) convert(slot int32, row []byte) {
	h := &t.heritage
	old := h.parent.slot(slot)
	copy(row, old[:t.format.offsets[0]])
	for which, kept := range h.kept {
		if kept {
			copy(t.format.state(which, row), h.parent.format.state(which, old))
		} else {
			fill(t.format.state(which, row), h.initial[which])
		}
	}
}

// admit gives a frame to a slot that has none, and returns its memory. That is scratch if the tier has broken.
func (t *tier) admit(added frame, by use) []byte {
	number, err := t.cache.add(added)
	if err != nil {
		t.fail(err)
		return t.scratch
	}
	t.cache.want(number, by)
	return t.cache.rows.row(number)
}

// modify returns a row for writing. Unless it keeps the row, the caller must write all of it that matters.
func (t *tier) modify(slot int32, keeps bool) []byte {
	for _, m := range t.images {
		m.take(slot)
	}
	number := t.cache.find(slot)
	if number == none {
		return t.load(slot, keeps)
	}
	t.peeked = none
	held := t.cache.frames.at(number)
	switch held.state {
	case clean:
		held.state = dirty
	case writing:
		held.state = rewritten
	}
	t.cache.unpin(held)
	return t.cache.rows.row(number)
}

func (t *tier) load(slot int32, keeps bool) []byte {
	if keeps {
		t.slot(slot)
	} else {
		clear(t.scratch)
	}
	t.peeked = none
	row := t.admit(frame{slot: slot, state: dirty}, byNotice)
	copy(row, t.scratch)
	if h := &t.heritage; t.inherits(slot) {
		h.parent.unpin(slot)
		h.converted.Set(int(slot))
		h.left--
		if h.left == 0 {
			t.disinherit()
		}
	}
	return row
}

// unpin is for a row that the next tier has taken over.
func (t *tier) unpin(slot int32) {
	if number := t.cache.find(slot); number != none {
		t.cache.unpin(t.cache.frames.at(number))
	} else if t.inherits(slot) {
		t.heritage.parent.unpin(slot)
	}
}

func (t *tier) disinherit() {
	if parent := t.heritage.parent; parent != nil {
		t.fail(parent.err())
		parent.release()
	}
	t.heritage = heritage{}
}

// inheritedBytes is the memory of the earlier tiers.
func (t *tier) inheritedBytes() int {
	parent := t.heritage.parent
	if parent == nil {
		return 0
	}
	return parent.cache.bytes() + t.heritage.slots/8 + parent.inheritedBytes()
}

// grow reserves the disk for so many slots. An attempt that fails can take milliseconds, so on a disk that is nearly full
// it takes a good part of what is left, and the next rows need no attempt.
func (t *tier) grow(slots int) error {
	if slots <= t.reserved {
		return nil
	}
	for extra := t.growth(slots); ; extra /= 4 {
		err := t.file.Grow(int64(slots+extra) * int64(t.format.bytes()))
		if err == nil {
			t.reserved = slots + extra
		}
		if err == nil || extra == 0 {
			return err
		}
	}
}

func (t *tier) growth(slots int) int { return min(slots/8, maxGrowthBytes/t.format.bytes()) }

// The rest implements array. A table with no tier has a nil one, which holds nothing.

// reserve leaves a lack of disk for Table.CheckRoom to report. Each copy has its own disk, and all must apply the same updates.
// A load calls it for each row, so it does not ask a full disk again at once.
func (t *tier) reserve(count int) error {
	if t != nil && count >= t.refused && t.grow(count) != nil {
		t.refused = count + t.growth(count)
	}
	return nil
}

func (t *tier) slotBytes() int {
	if t == nil {
		return 0
	}
	return t.format.bytes()
}

func (t *tier) overwrite(slot int32) []byte { return t.modify(slot, false) }

func (*tier) memory(int) [][]byte { return nil }

func (t *tier) watch(m *image) { t.images = append(t.images, m) }

func (t *tier) unwatch(m *image) {
	t.images = slices.DeleteFunc(t.images, func(other *image) bool { return other == m })
}

// free leaves the rows to the snapshots and the tier that still need them, with little memory.
func (t *tier) free() {
	if t == nil {
		return
	}
	t.room = t.slack
	if len(t.images) > 0 || t.holders > 1+t.transfers() {
		t.tidy()
	}
	if len(t.images) == 0 {
		t.release()
		return
	}
	shared := &orphan{images: len(t.images)}
	for _, m := range t.images {
		m.orphan = shared
	}
	t.images = nil
}

func (t *tier) release() {
	t.holders--
	if t.holders > t.transfers() {
		return
	}
	t.disinherit()
	t.cache.free()
	if t.holders == 0 {
		t.file.Close()
	}
}
