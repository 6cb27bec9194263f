package table

import (
	"cmp"
	"slices"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
)

// rowFormat lays out a row's weights and state in one run of bytes, so that a miss is one read.
type rowFormat struct {
	weights int
	offsets [4]int // of each part of the state, and of the end
}

func formatOf(spec *Spec, state State) (f rowFormat) {
	f.weights = spec.storedBytes()
	f.offsets[0] = (f.weights + 3) &^ 3
	for which, width := range state.Widths {
		f.offsets[which+1] = f.offsets[which] + 4*width
	}
	return f
}

func (f *rowFormat) bytes() int { return f.offsets[3] }

func (f *rowFormat) state(which int, row []byte) []float32 {
	return tensor.View[float32](row[f.offsets[which]:f.offsets[which+1]])
}

// tier holds the rows of a table with MaxMemory, by slot: the hot ones in a cache, and the rest in a file.
// What a slot holds never depends on where it is, so copies that cache different rows stay alike.
//
// A row leaves memory only in tidy or when a write ends, and only once the file has it. A row that is used without
// having been fetched is read on the spot, which stalls the caller and is otherwise harmless.
type tier struct {
	disk      Disk
	format    rowFormat
	addresses plane[address]
	cache     cache
	blocks    blocks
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
	slots, left int // the parent's, and those of them that have no address here yet
	kept        [3]bool
	initial     [3]float32
}

// A small share has a small slack and small blocks.
const slacksPerShare, blocksPerSlack = 8, 4

// newTier takes the file.
func newTier(disk Disk, file File, format rowFormat, share int) *tier {
	return &tier{
		disk: disk, format: format, addresses: newPlane[address](1), cache: newCache(format.bytes()),
		blocks: newBlocks(file, format.bytes(), share/slacksPerShare/blocksPerSlack), slack: min(share/slacksPerShare, 2*transferBytes),
		reads: reads{tally: new(tally)}, peeked: none, scratch: make([]byte, entryHeadBytes+format.bytes()), holders: 1,
	}
}

// inherit takes the place of a tier that has so many slots.
func (t *tier) inherit(from heritage) {
	t.heritage = from
	t.reads.tally = from.parent.reads.tally
	from.parent.holders++
}

func (t *tier) inherits(slot int32) bool {
	return int(slot) < t.heritage.slots && *t.addresses.at(slot) == nowhere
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
	at := *t.addresses.at(slot)
	if at.resident() {
		return t.cache.rows.row(at.frame())
	}
	row := t.scratch[entryHeadBytes:]
	if t.peeked == slot {
		return row
	}
	t.peeked = slot
	switch {
	case at != nowhere:
		t.reads.tally.stalls++
		t.fail(t.blocks.file.Read([]int64{t.blocks.offset(at)}, t.scratch))
		t.checkEntry(t.scratch, 0, slot)
	case t.inherits(slot):
		t.convert(slot, row)
	default:
		clear(row)
	}
	return row
}

var errDamaged = status.Errorf(status.Resource, "a row came back damaged from GRADWIRE_STORAGE; check that disk, and resume from a checkpoint")

func (t *tier) checkEntry(data []byte, i int, slot int32) (row []byte) {
	found, row := t.blocks.entry(data, i)
	if found != slot {
		t.fail(errDamaged)
	}
	return row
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
func (t *tier) admit(slot int32, by use) []byte {
	at := t.addresses.at(slot)
	added := frame{slot: slot, home: *at}
	added.count(by)
	index, err := t.cache.add(added)
	if err != nil {
		t.fail(err)
		return t.scratch[entryHeadBytes:]
	}
	*at = inFrame + address(index)
	return t.cache.rows.row(index)
}

// evict drops a clean frame.
func (t *tier) evict(index int32) {
	gone := *t.cache.frames.at(index)
	*t.addresses.at(t.cache.remove(index)) = inFrame + address(index)
	*t.addresses.at(gone.slot) = gone.home
}

// modify comes before a row is written. Unless it keeps the row, the caller must write all of it.
func (t *tier) modify(slot int32, keeps bool) {
	for _, m := range t.images {
		m.take(slot)
	}
	if !t.addresses.at(slot).resident() {
		t.load(slot, keeps)
	}
	t.peeked = none
	if at := *t.addresses.at(slot); at.resident() {
		t.soil(t.cache.frames.at(at.frame()))
	}
}

func (t *tier) load(slot int32, keeps bool) {
	inherited := t.inherits(slot)
	if keeps {
		old := t.slot(slot)
		copy(t.admit(slot, byNotice), old)
	} else {
		clear(t.admit(slot, byNotice))
	}
	if !inherited {
		return
	}
	t.heritage.left--
	if t.heritage.left == 0 {
		t.disinherit()
	}
}

func (t *tier) disinherit() {
	if parent := t.heritage.parent; parent != nil {
		t.fail(parent.err())
		parent.release()
	}
	t.heritage = heritage{}
}

// soil notes that the file no longer has a frame's row.
func (t *tier) soil(held *frame) {
	switch held.state {
	case clean:
		t.blocks.drop(held.home)
		held.home = nowhere
		held.state = dirty
	case writing:
		held.state = rewritten
	}
}

// inheritedBytes is the memory of the earlier tiers.
func (t *tier) inheritedBytes() int {
	parent := t.heritage.parent
	if parent == nil {
		return 0
	}
	return parent.cache.peak*parent.cache.frameBytes() + t.heritage.slots*sizeOf[address]() + parent.inheritedBytes()
}

// The rest implements array. A table with no tier has a nil one, which holds nothing.

// reserve leaves a lack of disk for Table.CheckRoom to report. Each copy has its own disk, and all must apply the same updates.
func (t *tier) reserve(count int) error {
	if t == nil {
		return nil
	}
	t.writes.shortage = t.blocks.reserve(count)
	return t.addresses.reserve(count)
}

func (t *tier) slotBytes() int {
	if t == nil {
		return 0
	}
	return t.format.bytes()
}

func (t *tier) overwrite(slot int32) []byte {
	t.modify(slot, false)
	return t.slot(slot)
}

func (t *tier) memory(slots int) [][]byte { return t.addresses.memory(slots) }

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
	t.addresses.free()
	if t.holders == 0 {
		t.blocks.file.Close()
	}
}
