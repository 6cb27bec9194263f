package main

// #include "blocks.h"
// #include "shim.h"
import "C"

import (
	"math"
	"sync"
	"time"
	"unsafe"

	"github.com/gradwire/gradwire/core/arena"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// allocation is what gw_alloc has handed out.
type allocation struct {
	block   *arena.Block
	tracked *C.shared_block // nil for ordinary memory
}

// allocations maps each address to its allocation.
var allocations sync.Map

// forkCopyLife is how long, at least, the copies that were made for a forked child are kept for the next one.
const forkCopyLife = time.Second

// trimming runs while any block is tracked. A fork's handlers cannot enter Go to start it.
var trimming struct {
	sync.Mutex
	scheduled bool
}

func scheduleTrim() {
	trimming.Lock()
	defer trimming.Unlock()
	if !trimming.scheduled {
		trimming.scheduled = true
		time.AfterFunc(forkCopyLife, trimForkCopies)
	}
}

func trimForkCopies() {
	trimming.Lock()
	defer trimming.Unlock()
	trimming.scheduled = bool(C.blocks_trim())
	if trimming.scheduled {
		time.AfterFunc(forkCopyLife, trimForkCopies)
	}
}

//export go_alloc
func go_alloc(message *C.char, handle C.gw_store, bytes C.size_t, out *unsafe.Pointer) C.gw_status {
	return withStore(message, handle, func(store *worker.Store) error {
		if out == nil {
			return null("out")
		}
		*(*uintptr)(unsafe.Pointer(out)) = 0 // as a pointer, the garbage collector would look at what was there
		block, err := store.Node.Arena.Alloc(int(min(max(bytes, 1), math.MaxInt)))
		if err != nil {
			return err
		}
		data, made := unsafe.Pointer(&block.Data[0]), allocation{block: block}
		if block.Shared() {
			if made.tracked = C.blocks_track(data, C.size_t(block.MappedBytes())); made.tracked == nil {
				block.Free()
				return status.Errorf(status.Resource, "cannot allocate %d bytes: out of memory", bytes)
			}
			scheduleTrim()
		}
		allocations.Store(uintptr(data), made)
		*out = data
		return nil
	})
}

//export go_free
func go_free(message *C.char, address C.uintptr_t) C.gw_status {
	return guard(message, func() error {
		if address == 0 {
			return nil
		}
		found, known := allocations.LoadAndDelete(uintptr(address))
		if !known {
			return status.Errorf(status.Argument, "%#x is not from gw_alloc, or has been freed", address)
		}
		made := found.(allocation)
		if made.tracked != nil {
			C.blocks_untrack(made.tracked)
		}
		made.block.Free()
		return nil
	})
}
