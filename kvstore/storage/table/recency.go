package table

import (
	"unsafe"

	"github.com/gradwire/gradwire/core/base/buffer"
)

type link struct{ older, newer int32 }

// chain is the two ends of a doubly linked list of slots.
type chain struct{ oldest, newest int32 }

var emptyChain = chain{none, none}

// recency lists slots by their last push. If it is not kept, it stays empty and takes no memory.
type recency struct {
	chain
	links plane[link]
}

func newRecency(kept bool) recency {
	if !kept {
		return recency{chain: emptyChain}
	}
	return recency{emptyChain, newPlane[link](1)}
}

func (r *recency) kept() bool { return r.links.width > 0 }

func (r *recency) append(to *chain, slot int32) {
	r.links.preserve(slot)
	r.links.at(slot).newer = none
	r.join(to, chain{slot, slot})
}

// join puts newer, which is not empty, at the end of to. The ends of newer have been preserved.
func (r *recency) join(to *chain, newer chain) {
	r.links.at(newer.oldest).older = to.newest
	if to.newest == none {
		to.oldest = newer.oldest
	} else {
		r.links.preserve(to.newest)
		r.links.at(to.newest).newer = newer.oldest
	}
	to.newest = newer.newest
}

func (r *recency) unlink(slot int32) {
	around := *r.links.at(slot)
	if around.older == none {
		r.oldest = around.newer
	} else {
		r.links.preserve(around.older)
		r.links.at(around.older).newer = around.newer
	}
	if around.newer == none {
		r.newest = around.older
	} else {
		r.links.preserve(around.newer)
		r.links.at(around.newer).older = around.older
	}
}

// renew moves a batch of slots, apart from those that are none, to the newest end.
func (r *recency) renew(slots []int32) {
	for _, slot := range slots {
		r.prefetch(slot)
	}
	for _, slot := range slots {
		if slot != none {
			r.prefetch(r.links.at(slot).older)
			r.prefetch(r.links.at(slot).newer)
		}
	}
	for _, slot := range slots {
		if slot != none {
			r.unlink(slot)
			r.append(&r.chain, slot)
		}
	}
}

func (r *recency) prefetch(slot int32) {
	if slot != none {
		buffer.Prefetch(unsafe.Pointer(r.links.at(slot)))
	}
}

// sort puts the greatest age first. It is a stable radix sort of the links, so it needs no memory for each slot.
func (r *recency) sort(age func(slot int32) int64) {
	const digitBits = 16
	if r.oldest == none {
		return
	}
	buckets := make([]chain, 1<<digitBits)
	for shift, more := 0, true; more; shift += digitBits {
		fill(buckets, emptyChain)
		more = false
		for slot := r.oldest; slot != none; {
			next, digits := r.links.at(slot).newer, age(slot)>>shift
			r.append(&buckets[^uint16(digits)], slot)
			slot, more = next, more || digits>>digitBits > 0
		}
		r.chain = emptyChain
		for _, bucket := range buckets {
			if bucket != emptyChain {
				r.join(&r.chain, bucket)
			}
		}
	}
}
