// Package arena is the memory that the nodes of one job share on a host. Each node has a Region, and a View of each
// neighbor's. A process in several jobs has a region for each.
//
// Invariants:
//   - A region is an anonymous file that goes only to authenticated members of its job, so nothing outlives its users.
//   - The file's size is sealed, and a block's pages are reserved before it is handed out, so no access raises SIGBUS.
//   - A neighbor's memory may change or be freed during a read. Reading is always safe, but the bytes count only if
//     a protocol shows that their owner left them alone. See Fence.
//   - A neighbor writes only what it has been lent for writing. An owner that takes such memory back before the
//     neighbor has finished never uses its place in the file again. See Block.Retire and Region.Withdraw.
package arena

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/forkguard"
	"github.com/gradwire/gradwire/core/base/host"
)

const (
	// The file is sparse, so only its blocks take memory.
	maxFileBytes = 1 << 40
	minFileBytes = 16 << 20
	// Each block is a mapping, and a process may have only about 65,000 of those. Ordinary memory's mappings merge.
	maxCallerBlocks = 8192
	maxSpareBlocks  = 16384
	secretBytes     = 16
)

var errLeft = errors.New("this node has left its job")

// Ref names a place in a region to the neighbors.
type Ref uint64

// Options are for tests, which use them to stand in for a host that is less generous. The zero value is the default.
type Options struct {
	// NoDirectReads makes the node act as if the kernel forbade it to read its neighbors' ordinary memory.
	NoDirectReads bool
	// MaxBytes bounds the region. The default is half of the memory of the host, or of the cgroup if that is less.
	MaxBytes int
}

// Region is one node's shared memory. It is safe for concurrent use. A nil Region shares nothing.
type Region struct {
	options    Options
	descriptor int
	// secret lies in ordinary memory. A neighbor that finds it there has read this very process.
	secret []byte
	// callers lists the blocks from Alloc by address. It is replaced, never changed, so that Locate takes no lock.
	callers atomic.Pointer[[]*Block]

	mutex  sync.Mutex
	space  space
	blocks int
	bytes  int // reserved
	closed bool
}

// New makes an empty region.
func New(options Options) (*Region, error) {
	// Passing this limit would raise SIGXFSZ.
	limit := unix.Rlimit{Cur: unix.RLIM_INFINITY}
	_ = unix.Getrlimit(unix.RLIMIT_FSIZE, &limit)
	fileBytes := int(min(limit.Cur, maxFileBytes)) &^ (pageBytes - 1)
	if fileBytes < minFileBytes {
		return nil, fmt.Errorf("files may have only %d bytes (ulimit -f)", limit.Cur)
	}
	descriptor, err := CreateFile(fileBytes)
	if err != nil {
		return nil, err
	}
	r := &Region{options: options, descriptor: descriptor, space: space{{0, fileBytes}}}
	if r.secret, err = newSecret(); err != nil {
		forkguard.Close(descriptor)
		return nil, err
	}
	if options.MaxBytes == 0 {
		r.options.MaxBytes = host.ReadMemory(os.DirFS("/")).Total / 2
	}
	r.callers.Store(new([]*Block))
	return r, nil
}

// Reserve returns a block for the library's own use. A forked child does not inherit it.
func (r *Region) Reserve(bytes int) (*Block, error) { return r.reserve(bytes, needed) }

// Spare is Reserve for data that could as well lie in ordinary memory.
func (r *Region) Spare(bytes int) (*Block, error) {
	if r != nil && r.ownBlocks() >= maxSpareBlocks {
		return nil, errors.New("shared memory has all the blocks that it may")
	}
	return r.reserve(bytes, optional)
}

// ownBlocks counts those that are not callers'.
func (r *Region) ownBlocks() int {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return r.blocks - len(*r.callers.Load())
}

// share is the eighths of the bound that the region may hold with a new block. What is optional leaves room for staging.
type share int

const optional, needed share = 7, 8

func (r *Region) reserve(bytes int, limit share) (*Block, error) {
	if r == nil {
		return nil, errors.New("this node shares no memory")
	}
	block, err := r.take(bytes, limit)
	if err == nil {
		_ = unix.Madvise(block.mapping, unix.MADV_DONTFORK)
	}
	return block, err
}

// Alloc returns a block for a caller, in the region if there is room and otherwise in ordinary memory.
// A forked child inherits a shared one as shared, and must be given a copy in its place.
func (r *Region) Alloc(bytes int) (*Block, error) {
	if r == nil || len(*r.callers.Load()) >= maxCallerBlocks || !plentiful(bytes) {
		return ordinaryBlock(bytes)
	}
	block, err := r.take(bytes, optional)
	if err != nil {
		return ordinaryBlock(bytes)
	}
	block.callers = true
	r.mutex.Lock()
	defer r.mutex.Unlock()
	callers := *r.callers.Load()
	index, _ := slices.BinarySearchFunc(callers, Address(block.mapping), compareAddress)
	callers = slices.Insert(slices.Clone(callers), index, block)
	r.callers.Store(&callers)
	return block, nil
}

// plentiful reports whether the host and the cgroup can well spare this much. A block's pages are all taken at once,
// which must not be what gets a process killed, whereas ordinary memory is taken only as it is written.
func plentiful(bytes int) bool { return bytes <= host.ReadMemory(os.DirFS("/")).Available/2 }

func compareAddress(block *Block, address uint64) int {
	return cmp.Compare(Address(block.mapping), address)
}

// Locate names data to the neighbors, if all of it lies in one shared block from Alloc.
func (r *Region) Locate(data []byte) (Ref, bool) {
	if block := r.blockBefore(data); block != nil {
		return block.Locate(data)
	}
	return 0, false
}

// blockBefore is the last shared block from Alloc that begins at or before data, or nil.
func (r *Region) blockBefore(data []byte) *Block {
	if r == nil || len(data) == 0 {
		return nil
	}
	callers := *r.callers.Load()
	after, _ := slices.BinarySearchFunc(callers, Address(data)+1, compareAddress)
	if after == 0 {
		return nil
	}
	return callers[after-1]
}

// IsBlock reports whether data is the whole of one shared block from Alloc. Only that can be withdrawn.
func (r *Region) IsBlock(data []byte) bool {
	block := r.blockBefore(data)
	return block != nil && &block.Data[0] == &data[0] && len(block.Data) == len(data)
}

// Withdraw turns a whole block into ordinary memory, with the same address and contents, so that no neighbor's late
// write can reach it. Nothing else may use the block meanwhile.
func (r *Region) Withdraw(data []byte) {
	if !r.IsBlock(data) {
		return
	}
	block := r.blockBefore(data)
	r.forget(block)
	place := block.place()
	replaceWithPrivate(block.mapping, r.descriptor, place.start)
	block.region = nil
	block.callers = false
	r.release(place, retired)
}

// Address names data in this process, for a neighbor's View.Read. It must not lie on a goroutine's stack.
func Address(data []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(data)))) }

// Bytes is the memory that the region holds.
func (r *Region) Bytes() int {
	if r == nil {
		return 0
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return r.bytes
}

func (r *Region) take(bytes int, limit share) (*Block, error) {
	place, err := r.claim(bytes, limit)
	if err != nil {
		return nil, err
	}
	mapping, err := mapBlock(r.descriptor, place)
	if err != nil {
		r.release(place, reused)
		return nil, fmt.Errorf("reserving %d bytes of shared memory: %w", bytes, err)
	}
	return &Block{Data: mapping[:bytes:bytes], Ref: Ref(place.start), mapping: mapping, region: r}, nil
}

func (r *Region) claim(bytes int, limit share) (extent, error) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.closed {
		return extent{}, errLeft
	}
	if bytes <= r.options.MaxBytes/8*int(limit)-r.bytes {
		if place, found := r.space.take(wholePages(bytes), alignmentOf(bytes)); found {
			r.blocks++
			r.bytes += place.bytes
			return place, nil
		}
	}
	return extent{}, fmt.Errorf("shared memory has no room for %d more bytes, with %d in use of %d", bytes, r.bytes, r.options.MaxBytes)
}

func (r *Region) forget(block *Block) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	callers := slices.DeleteFunc(slices.Clone(*r.callers.Load()), func(other *Block) bool { return other == block })
	r.callers.Store(&callers)
}

// release undoes claim.
func (r *Region) release(place extent, fate fate) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	// A place that still has its pages is never used again, since a new block must be zeroed.
	if fate != pinned && discard(r.descriptor, place) == nil {
		r.bytes -= place.bytes
		if fate == reused {
			r.space.give(place)
		}
	}
	r.blocks--
	r.closeIfUnused()
}

// Close ends the sharing of new blocks, and direct reads of this node. Existing blocks last until they are freed.
func (r *Region) Close() {
	if r == nil {
		return
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if !r.closed {
		r.closed = true
		buffer.Unmap(r.secret)
		r.closeIfUnused()
	}
}

func (r *Region) closeIfUnused() {
	if r.closed && r.blocks == 0 {
		forkguard.Close(r.descriptor)
	}
}
