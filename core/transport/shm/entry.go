package shm

import (
	"sync/atomic"
	"unsafe"

	"github.com/gradwire/gradwire/core/wire"
)

// An entry of a queue is a frame's header and Meta, and then its payload unless a reference says where that is.
const alignment = 64

const (
	// Up to this size, a payload is cheaper to put in its entry than to refer to.
	maxInlineBytes = 512
	maxEntryBytes  = wire.HeaderBytes + wire.MaxMetaBytes + maxInlineBytes
)

// way is how a payload reaches the receiver.
type way uint64

const (
	// inline: it is in the entry.
	inline way = iota
	// inPlace: it lies in the sender's region, which leaves it alone until it is consumed. Handlers read it there.
	inPlace
	// allocated: it lies in a caller's block of the region. The sender may take that back at any moment, by changing
	// the reference. So the receiver copies it, and then looks at the reference again.
	allocated
	// piecemeal: it follows its entry through the queue, as room allows. This needs no other shared memory.
	piecemeal
)

// reference is a way and an arena.Ref.
type reference uint64

const placeBits = 60

func refer(by way, place uint64) reference { return reference(uint64(by)<<placeBits | place) }

func (r reference) way() way      { return way(r >> placeBits) }
func (r reference) place() uint64 { return uint64(r) & (1<<placeBits - 1) }

// referenceIn is the header's Sequence and Acknowledged, which a queue has no other use for.
func referenceIn(entry []byte) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Pointer(&entry[wire.SequenceOffset]))
}
