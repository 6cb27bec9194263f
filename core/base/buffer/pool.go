// Package buffer hands out chunk-sized memory that is mapped outside the Go heap, so that the garbage
// collector neither scans nor paces by it, and running out is a status instead of a crash.
package buffer

import (
	"math/bits"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/status"
)

// MaxBytes is the size of the largest buffer.
const MaxBytes = 256 << 10

const (
	minBytes       = 256 // keeps every class a multiple of a cache line
	hugePageBytes  = 2 << 20
	buffersPerSlab = 64
	classCount     = 41
)

// Buffer is counted: it returns to its pool when the last holder releases it. Its contents start undefined.
type Buffer struct {
	Data    []byte
	holders int
	slab    *slab
}

// Retain adds a holder.
func (b *Buffer) Retain() *Buffer {
	b.holders++
	return b
}

// Shared reports whether anyone but the caller holds b, in which case it must not be written.
func (b *Buffer) Shared() bool { return b.holders > 1 }

// Holders counts them.
func (b *Buffer) Holders() int { return b.holders }

// Release drops a holder. Releasing nil does nothing.
func (b *Buffer) Release() {
	if b == nil {
		return
	}
	b.holders--
	if b.holders > 0 {
		return
	}
	home := b.slab
	if len(home.free) == 0 {
		*home.available = append(*home.available, home)
	}
	home.free = append(home.free, b)
}

// Mapping is the memory of a slab.
type Mapping interface {
	Bytes() []byte
	Free()
}

// Mapping is the one that b lies in.
func (b *Buffer) Mapping() Mapping { return b.slab.memory }

type private []byte

func (p private) Bytes() []byte { return p }
func (p private) Free()         { Unmap(p) }

// Private is a pool's default Source.
func Private(_, slabBytes int) (Mapping, error) {
	memory, err := Map(slabBytes)
	return private(memory), err
}

// slab is one mapping, cut into buffers of one size.
type slab struct {
	memory    Mapping
	free      []*Buffer // its capacity is the number of buffers
	available *[]*slab
	used      bool // since the last Trim
}

// Pool is not safe for concurrent use: its loop's lock guards it and its buffers' counts.
type Pool struct {
	// Source, if set, maps each slab, given the size of its buffers too.
	Source func(bufferBytes, slabBytes int) (Mapping, error)

	available [classCount][]*slab // slabs with a free buffer, by class
	slabs     map[*slab]struct{}
	mapped    int
}

// classOf rounds size up by at most a quarter.
func classOf(size int) (class, capacity int) {
	if size <= minBytes {
		return 0, minBytes
	}
	shift := bits.Len(uint(size-1)) - 3
	quarters := (size-1)>>shift + 1 // from 5 to 8
	return (shift-6)*4 + quarters - 4, quarters << shift
}

// Get returns a buffer of exactly size bytes, at most MaxBytes, with one holder.
func (p *Pool) Get(size int) (*Buffer, error) {
	class, capacity := classOf(size)
	available := &p.available[class]
	if len(*available) == 0 {
		if err := p.grow(available, capacity); err != nil {
			return nil, err
		}
	}
	// Last in, first out: the latest buffer is the likeliest to be in cache.
	home := (*available)[len(*available)-1]
	taken := home.free[len(home.free)-1]
	home.free = home.free[:len(home.free)-1]
	if len(home.free) == 0 {
		*available = (*available)[:len(*available)-1]
	}
	home.used = true
	taken.holders = 1
	taken.Data = taken.Data[:size]
	return taken, nil
}

// Copy returns a buffer that holds a copy of data.
func (p *Pool) Copy(data []byte) (*Buffer, error) {
	taken, err := p.Get(len(data))
	if err == nil {
		Copy(taken.Data, data)
	}
	return taken, err
}

// Unshare replaces a buffer that has other holders by a copy, so that the caller may write it.
func (p *Pool) Unshare(held **Buffer) error {
	if !(*held).Shared() {
		return nil
	}
	own, err := p.Copy((*held).Data)
	if err == nil {
		(*held).Release()
		*held = own
	}
	return err
}

func (p *Pool) grow(available *[]*slab, capacity int) error {
	source := p.Source
	if source == nil {
		source = Private
	}
	mapping, err := source(capacity, min(capacity*buffersPerSlab, hugePageBytes))
	if err != nil {
		return err
	}
	memory := mapping.Bytes()
	buffers := make([]Buffer, len(memory)/capacity)
	home := &slab{memory: mapping, free: make([]*Buffer, len(buffers)), available: available}
	for i := range buffers {
		buffers[i] = Buffer{Data: memory[i*capacity : (i+1)*capacity : (i+1)*capacity], slab: home}
		home.free[len(buffers)-1-i] = &buffers[i]
	}
	if p.slabs == nil {
		p.slabs = map[*slab]struct{}{}
	}
	p.slabs[home] = struct{}{}
	p.mapped += len(memory)
	*available = append(*available, home)
	return nil
}

// MappedBytes is the memory that the pool holds, in use or not.
func (p *Pool) MappedBytes() int { return p.mapped }

// Trim unmaps the slabs that are empty and that nothing was taken from since the last Trim.
// Keeping the others spares each training step the page faults of fresh memory.
func (p *Pool) Trim() {
	for class := range p.available {
		p.available[class] = slices.DeleteFunc(p.available[class], func(home *slab) bool {
			idle := !home.used && len(home.free) == cap(home.free)
			home.used = false
			if idle {
				p.unmap(home)
			}
			return idle
		})
	}
}

// Close unmaps everything. No buffer's Data may be touched afterwards.
func (p *Pool) Close() {
	for home := range p.slabs {
		p.unmap(home)
	}
	clear(p.available[:])
}

func (p *Pool) unmap(home *slab) {
	p.mapped -= len(home.memory.Bytes())
	delete(p.slabs, home)
	home.memory.Free()
}

// Map returns zeroed, page-aligned memory that a forked child does not inherit.
func Map(size int) ([]byte, error) {
	memory, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, status.Errorf(status.Resource, "cannot map %d more bytes: %v; free memory, or add servers", size, err)
	}
	// Both are hints. Without the first, each fork would make the parent copy every page that it next writes.
	_ = unix.Madvise(memory, unix.MADV_DONTFORK)
	if size >= hugePageBytes {
		_ = unix.Madvise(memory, unix.MADV_HUGEPAGE)
	}
	return memory, nil
}

// Discard gives back the pages of a part of what Map returned. The part must start on a page, and may read as zeros afterwards.
func Discard(memory []byte) {
	_ = unix.Madvise(memory[:len(memory)&^(unix.Getpagesize()-1)], unix.MADV_DONTNEED)
}

// Unmap frees what Map returned.
func Unmap(memory []byte) { _ = unix.Munmap(memory) }
