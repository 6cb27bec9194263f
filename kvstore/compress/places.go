package compress

import (
	"iter"
	"math/bits"
	"unsafe"
)

// places is a set of a chunk's indices. It is small enough for the stack, and its bytes are a bitmap.
type places [maxElements / 64]uint64

func (p *places) bitmap() []byte { return unsafe.Slice((*byte)(unsafe.Pointer(p)), unsafe.Sizeof(*p)) }

func (p *places) add(index int) { p[index>>6] |= 1 << (index & 63) }

func (p *places) remove(index int) { p[index>>6] &^= 1 << (index & 63) }

// count and all look at the words that hold a chunk of that many elements.
func (p *places) count(elements int) int {
	count := 0
	for _, word := range p[:(elements+63)/64] {
		count += bits.OnesCount64(word)
	}
	return count
}

// all yields the indices in rising order. The loop may remove the current one.
func (p *places) all(elements int) iter.Seq[int] {
	return func(yield func(int) bool) {
		for i, word := range p[:(elements+63)/64] {
			for ; word != 0; word &= word - 1 {
				if !yield(i*64 + bits.TrailingZeros64(word)) {
					return
				}
			}
		}
	}
}

// A quota is the parameter k: below 1 a fraction of each chunk, and otherwise a count for the whole key.
type quota float64

// of is a chunk's share, from 1 to elements. The shares of a count add up to it, but for those bounds.
func (q quota) of(elements int, at Chunk) int {
	if q < 1 {
		return max(1, int(float64(q)*float64(elements)))
	}
	total := uint64(max(at.KeyElements, at.First+elements))
	before := func(index int) int {
		high, low := bits.Mul64(min(uint64(q), total), uint64(index))
		share, _ := bits.Div64(high, low, total)
		return int(share)
	}
	return max(1, before(at.First+elements)-before(at.First))
}
