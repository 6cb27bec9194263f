package table

import (
	"math/bits"
	"slices"
	"unsafe"

	"github.com/gradwire/gradwire/core/base/buffer"
)

const (
	pageBytes     = 4 << 10
	hugePageBytes = 2 << 20
	// Only the touched part of a slab is resident. Its size bounds the waste in its last huge page to 3%.
	minSlabBytes = 64 << 20
)

// mapMemory is a variable so that tests can run out of memory.
var mapMemory = buffer.Map

// slab is an array outside the Go heap, which starts as zeros. T must hold no pointers.
type slab[T any] struct {
	items   []T
	mapping []byte
}

func sizeOf[T any]() int {
	var item T
	return int(unsafe.Sizeof(item))
}

// newSlab starts a large slab on a huge page, which spares random lookups most of their TLB misses.
func newSlab[T any](count int) (slab[T], error) {
	size, alignment := count*sizeOf[T](), pageBytes
	if size >= hugePageBytes {
		size, alignment = size+hugePageBytes, hugePageBytes
	}
	mapping, err := mapMemory(size)
	if err != nil {
		return slab[T]{}, err
	}
	skip := -uintptr(unsafe.Pointer(&mapping[0])) % uintptr(alignment)
	return slab[T]{unsafe.Slice((*T)(unsafe.Pointer(&mapping[skip])), count), mapping}, nil
}

func (s slab[T]) bytes() []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s.items))), len(s.items)*sizeOf[T]())
}

func (s slab[T]) free() {
	if s.mapping != nil {
		buffer.Unmap(s.mapping)
	}
}

// plane holds width items for each slot. A plane of width 0 holds nothing.
type plane[T any] struct {
	slabs    []slab[T]
	width    int
	shift    uint // a full slab has 1 << shift slots
	mask     int
	capacity int // in slots
	// images are those of the open snapshots. Every write of a slot must follow preserve.
	images []*image
}

func newPlane[T any](width int) plane[T] {
	if width == 0 {
		return plane[T]{}
	}
	shift := uint(bits.Len(uint((minSlabBytes - 1) / (width * sizeOf[T]()))))
	return plane[T]{width: width, shift: shift, mask: 1<<shift - 1}
}

func (p *plane[T]) row(slot int32) []T {
	return p.slabs[slot>>(p.shift&31)].items[(int(slot)&p.mask)*p.width:][:p.width:p.width]
}

// at is row for a plane of width 1.
func (p *plane[T]) at(slot int32) *T {
	return &p.slabs[slot>>(p.shift&31)].items[int(slot)&p.mask]
}

// reserve makes room for the slots below count. Nothing moves once a plane is as large as a huge page.
func (p *plane[T]) reserve(count int) error {
	for p.width > 0 && p.capacity < count {
		slots, slotBytes := p.mask+1, p.width*sizeOf[T]()
		first := p.capacity < slots
		if small := max(count, 2*p.capacity, pageBytes/slotBytes); first && small*slotBytes < hugePageBytes {
			slots = small
		}
		added, err := newSlab[T](slots * p.width)
		if err != nil {
			return err
		}
		if first && p.capacity > 0 {
			copy(added.items, p.slabs[0].items)
			p.unmap()
		}
		p.slabs = append(p.slabs, added)
		p.capacity += slots
	}
	return nil
}

func (p *plane[T]) preserve(slot int32) {
	for _, m := range p.images {
		m.take(slot)
	}
}

// preserveAll passes over slots that are none.
func (p *plane[T]) preserveAll(slots []int32) {
	for _, m := range p.images {
		for _, slot := range slots {
			if slot != none {
				m.take(slot)
			}
		}
	}
}

func (p *plane[T]) slotBytes() int { return p.width * sizeOf[T]() }

func (p *plane[T]) slot(slot int32) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(&p.row(slot)[0])), p.slotBytes())
}

func (p *plane[T]) overwrite(slot int32) []byte { return p.slot(slot) }

// release gives back the memory of the slots from first on, which are then undefined.
func (p *plane[T]) release(first int) {
	for _, held := range p.slabs {
		memory := held.bytes()
		if kept := (max(0, first)*p.slotBytes() + hugePageBytes - 1) &^ (hugePageBytes - 1); kept < len(memory) {
			buffer.Discard(memory[kept:])
		}
		first -= len(held.items) / p.width
	}
}

// memory is that of the first slots, in a span for each slab.
func (p *plane[T]) memory(slots int) (spans [][]byte) {
	for _, held := range p.slabs {
		items := min(len(held.items), slots*p.width)
		spans = append(spans, held.bytes()[:items*sizeOf[T]()])
		slots -= items / p.width
	}
	return spans
}

func (p *plane[T]) watch(m *image) { p.images = append(p.images, m) }

func (p *plane[T]) unwatch(m *image) {
	p.images = slices.DeleteFunc(p.images, func(other *image) bool { return other == m })
}

// free leaves the memory to the snapshots that still need it.
func (p *plane[T]) free() {
	if len(p.images) == 0 {
		p.unmap()
		return
	}
	left, shared := *p, &orphan{images: len(p.images)}
	left.images = nil
	for _, m := range p.images {
		m.array, m.orphan = &left, shared
	}
	p.slabs, p.capacity, p.images = nil, 0, nil
}

func (p *plane[T]) unmap() {
	for _, held := range p.slabs {
		held.free()
	}
	p.slabs, p.capacity = nil, 0
}
