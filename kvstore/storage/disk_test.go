package storage

import (
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"sync/atomic"

	"github.com/gradwire/gradwire/kvstore/storage/table"
)

var diskSeeds atomic.Uint64

// memoryDisk runs transfers, and then ends them, in a random order and only when asked. No two disks choose alike.
type memoryDisk struct {
	random  *rand.Rand
	pending []func()
	open    int
	bytes   int64 // of the open files
	// Grow fails past room. Writes fail while they are refused, and reads while they are broken.
	room            int64
	refused, broken bool
	// The same, for the indexes alone.
	indexRefused, indexBroken bool
	lookups, failedGrowths    int
	// lazy makes the subject skip some fetches, and leave others unfinished.
	lazy bool
}

func newMemoryDisk() *memoryDisk {
	return &memoryDisk{random: rand.New(rand.NewPCG(diskSeeds.Add(1), 0)), room: math.MaxInt64, lazy: true}
}

func (d *memoryDisk) Create() (table.File, error) {
	d.open++
	return &memoryFile{disk: d}, nil
}

func (d *memoryDisk) NewIndex() table.Index {
	d.open++
	return &memoryIndex{d, map[int64]int32{}}
}

func (d *memoryDisk) Start(run, finish func()) {
	d.pending = append(d.pending, func() {
		run()
		d.pending = append(d.pending, finish)
	})
}

// step panics if nothing is pending, as when a caller is told to wait for nothing.
func (d *memoryDisk) step() {
	at := d.random.IntN(len(d.pending))
	next := d.pending[at]
	d.pending = slices.Delete(d.pending, at, at+1)
	next()
}

func (d *memoryDisk) advance() {
	for steps := d.random.IntN(60); steps > 0 && len(d.pending) > 0; steps-- {
		d.step()
	}
}

func (d *memoryDisk) drain() {
	for len(d.pending) > 0 {
		d.step()
	}
}

func (s *subject) fetch(poll func(*Table, *table.Fetch) bool) {
	var wait table.Fetch
	for s.dense == nil && !poll(s.part.(*Table), &wait) && (!s.disk.lazy || s.disk.random.IntN(40) > 0) {
		s.disk.step()
	}
}

var errFull, errBroken = errors.New("the disk is full"), errors.New("the disk is broken")

type memoryFile struct {
	disk *memoryDisk
	data []byte
}

func (f *memoryFile) Grow(bytes int64) error {
	added := max(0, bytes-int64(len(f.data)))
	if f.disk.bytes+added > f.disk.room {
		f.disk.failedGrowths++
		return errFull
	}
	f.disk.bytes += added
	f.data = append(f.data, make([]byte, added)...)
	return nil
}

func (f *memoryFile) Read(offsets []int64, into []byte) error {
	if f.disk.broken {
		return errBroken
	}
	size := len(into) / len(offsets)
	for i, offset := range offsets {
		copy(into[i*size:], f.data[offset:offset+int64(size)])
	}
	return nil
}

func (f *memoryFile) Write(offsets []int64, data []byte) error {
	size := len(data) / len(offsets)
	for i, offset := range offsets {
		if err := f.Grow(offset + int64(size)); err != nil {
			return err
		}
		if f.disk.refused && i == len(offsets)/2 {
			copy(f.data[offset:], data[i*size:][:size/2])
			return errFull
		}
		copy(f.data[offset:], data[i*size:][:size])
	}
	return nil
}

func (f *memoryFile) Close() {
	f.disk.open--
	f.disk.bytes -= int64(len(f.data))
	f.data = nil
}

type memoryIndex struct {
	disk  *memoryDisk
	slots map[int64]int32 // plus 1
}

func (x *memoryIndex) Lookup(ids []int64, slots []int32) error {
	if x.disk.indexBroken {
		return errBroken
	}
	x.disk.lookups += len(ids)
	for i, id := range ids {
		slots[i] = x.slots[id] - 1
	}
	return nil
}

func (x *memoryIndex) Update(ids []int64, slots []int32) error {
	for i, id := range ids {
		if x.disk.indexRefused && i == len(ids)/2 {
			return errFull
		}
		x.slots[id] = slots[i] + 1
	}
	return nil
}

func (x *memoryIndex) Close() {
	x.disk.open--
	x.slots = nil
}
