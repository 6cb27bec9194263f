package arena

import (
	"math"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/status"
)

// Block is zeroed memory that begins on a page. It may outlive its region's node.
type Block struct {
	Data []byte
	// Ref names Data[0], if the block is shared.
	Ref Ref

	mapping []byte
	region  *Region // nil for ordinary memory
	callers bool    // it is from Alloc
	pins    int
}

// fate is what becomes of a block's place in the file once it is freed.
type fate uint8

const (
	reused  fate = iota
	retired      // It loses its pages, and is never used again.
	pinned       // It keeps its pages.
)

func ordinaryBlock(bytes int) (*Block, error) {
	mapping, err := mapAnonymous(min(bytes, math.MaxInt/2), unix.PROT_READ|unix.PROT_WRITE)
	if err != nil {
		return nil, status.Errorf(status.Resource, "cannot allocate %d bytes: %v", bytes, err)
	}
	if bytes >= hugePageBytes {
		_ = unix.Madvise(mapping, unix.MADV_HUGEPAGE)
	}
	return &Block{Data: mapping[:bytes:bytes], mapping: mapping}, nil
}

// Shared reports whether the block lies in a region.
func (b *Block) Shared() bool { return b.region != nil }

// MappedBytes is the length of Data in whole pages.
func (b *Block) MappedBytes() int { return len(b.mapping) }

// Bytes implements buffer.Mapping.
func (b *Block) Bytes() []byte { return b.Data }

// Locate names data to the neighbors, if all of it lies in the block, which must be shared.
func (b *Block) Locate(data []byte) (Ref, bool) {
	offset := Address(data) - Address(b.mapping)
	return b.Ref + Ref(offset), offset <= uint64(len(b.mapping)) && uint64(len(data)) <= uint64(len(b.mapping))-offset
}

// Pin is for a block that a neighbor may still be reading when it is freed.
// Its pages then stay as they are, until the region and every view of it have closed.
func (b *Block) Pin() { b.pins++ }

// Unpin undoes one Pin.
func (b *Block) Unpin() { b.pins-- }

// Retire frees a block that a neighbor may still be writing.
func (b *Block) Retire() { b.free(retired) }

func (b *Block) place() extent { return extent{int(b.Ref), len(b.mapping)} }

// Free gives the memory back to the system. A neighbor that still reads it finds zeros, or a later block.
func (b *Block) Free() {
	if b.pins > 0 {
		b.free(pinned)
	} else {
		b.free(reused)
	}
}

func (b *Block) free(fate fate) {
	if b.callers {
		b.region.forget(b)
	}
	unmap(b.mapping)
	if b.region != nil {
		b.region.release(b.place(), fate)
	}
}
