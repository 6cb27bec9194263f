package table

import (
	"math/bits"
	"unsafe"

	"github.com/gradwire/gradwire/core/base/buffer"
)

// filter is a Bloom filter of ids, with all of an id's bits in one word. With a byte for each id, about 3% of other ids
// pass it. It never grows: more ids only let more pass. It maps nothing until it has an id.
type filter struct {
	slab[uint64]
	words int
}

func (f *filter) place(id int64) (word *uint64, mask uint64) {
	hash := mix(uint64(id))
	position, _ := bits.Mul64(hash, uint64(f.words))
	return &f.items[position], 1<<(hash&63) | 1<<(hash>>6&63) | 1<<(hash>>12&63) | 1<<(hash>>18&63)
}

func (f *filter) prefetch(id int64) {
	if f.items != nil {
		word, _ := f.place(id)
		buffer.Prefetch(unsafe.Pointer(word))
	}
}

func (f *filter) add(id int64) (err error) {
	if f.items == nil {
		if f.slab, err = newSlab[uint64](f.words); err != nil {
			return err
		}
	}
	word, mask := f.place(id)
	*word |= mask
	return nil
}

func (f *filter) mayHave(id int64) bool {
	if f.items == nil {
		return false
	}
	word, mask := f.place(id)
	return *word&mask == mask
}
