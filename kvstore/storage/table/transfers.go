package table

import (
	"cmp"
	"slices"
	"unsafe"

	"github.com/gradwire/gradwire/core/base/buffer"
)

// A tier has at most one read and one write running, each of up to transferBytes. Cleaning takes the write's turn.
// No write starts during a read, so an entry that is being read is never reused.
const transferBytes = 2 << 20

// tally counts the rows that a tier and its parents have been asked for, and those that they are done with.
// fetched counts those that transfers have read, and stalls those that were read on the spot.
type tally struct{ asked, done, fetched, stalls uint64 }

type miss struct {
	slot int32
	by   use
}

type reads struct {
	queue   []miss
	running bool
	tally   *tally
	// swept has the latest rows that only a sweep wanted. They go first, so that a scan does not empty the cache.
	swept []int32

	batch   []miss
	offsets []int64
	data    []byte
}

type writes struct {
	queue   []int32 // slots
	leaving int     // frames that are queued or being written
	running bool
	// failure is why rows could not be written, until some are. shortage is why the file could not grow.
	failure, shortage error

	batch []int32
	data  []byte
}

func (t *tier) transfers() (count int) {
	for _, running := range [...]bool{t.reads.running, t.writes.running} {
		if running {
			count++
		}
	}
	return count
}

// transfer holds the file open while run uses it. finish is left out if the rows have been freed by then.
func (t *tier) transfer(running *bool, run func() error, finish func(error)) {
	var err error
	*running = true
	t.holders++
	t.disk.Start(func() { err = run() }, func() {
		freed := t.holders == t.transfers()
		*running = false
		if freed {
			t.reads.tally.done += uint64(len(t.reads.batch) + len(t.reads.queue))
			t.reads.batch, t.reads.queue = nil, nil
			t.release()
			return
		}
		t.holders--
		finish(err)
	})
}

// want counts a use of a row, and queues it if it is on disk. startReads must follow.
func (t *tier) want(slot int32, by use) {
	switch at := *t.addresses.at(slot); {
	case at.resident():
		t.cache.frames.at(at.frame()).count(by)
	case at != nowhere:
		t.reads.queue = append(t.reads.queue, miss{slot, by})
		t.reads.tally.asked++
	case t.inherits(slot):
		t.heritage.parent.want(slot, by)
	}
}

// wantAll passes over slots that are none. It takes each step for all of them, so that their cache misses overlap.
func (t *tier) wantAll(slots []int32, by use) {
	for _, slot := range slots {
		if slot != none {
			buffer.Prefetch(unsafe.Pointer(t.addresses.at(slot)))
		}
	}
	for _, slot := range slots {
		if slot != none && t.addresses.at(slot).resident() {
			buffer.Prefetch(unsafe.Pointer(t.cache.frames.at(t.addresses.at(slot).frame())))
		}
	}
	for _, slot := range slots {
		if slot != none {
			t.want(slot, by)
		}
	}
}

func (t *tier) startReads() {
	if parent := t.heritage.parent; parent != nil {
		parent.startReads()
	}
	r, file := &t.reads, t.blocks.file
	if r.running {
		return
	}
	r.offsets = r.offsets[:0]
	taken := 0
	for ; taken < len(r.queue) && len(r.batch)*t.blocks.entryBytes < transferBytes; taken++ {
		if at := *t.addresses.at(r.queue[taken].slot); at.resident() {
			t.cache.frames.at(at.frame()).count(r.queue[taken].by)
			r.tally.done++
		} else {
			r.batch = append(r.batch, r.queue[taken])
			r.offsets = append(r.offsets, t.blocks.offset(at))
		}
	}
	r.queue = r.queue[:copy(r.queue, r.queue[taken:])]
	if len(r.batch) > 0 {
		r.data = resized(r.data, len(r.batch)*t.blocks.entryBytes)
		offsets, data := r.offsets, r.data
		t.transfer(&r.running, func() error { return file.Read(offsets, data) }, t.finishRead)
	}
}

func resized(data []byte, bytes int) []byte { return slices.Grow(data[:0], bytes)[:bytes] }

func (t *tier) finishRead(err error) {
	r := &t.reads
	t.fail(err)
	for i, read := range r.batch {
		// The row may have been read on the spot meanwhile, and then changed.
		if at := *t.addresses.at(read.slot); err != nil || at.resident() || t.blocks.offset(at) != r.offsets[i] {
			continue
		}
		copy(t.admit(read.slot, read.by), t.checkEntry(r.data, i, read.slot))
		if read.by == bySweep {
			r.swept = append(r.swept, read.slot)
		}
	}
	r.tally.done += uint64(len(r.batch))
	r.tally.fetched += uint64(len(r.batch))
	r.batch = r.batch[:0]
	t.startReads()
}

// limit is how many frames fit the tier's room.
func (t *tier) limit() int { return t.room / t.cache.frameBytes() }

// excessBytes is by how much the cache is over its room, with the rows that are on their way in.
func (t *tier) excessBytes() int {
	return (t.cache.count+len(t.reads.batch)+len(t.reads.queue))*t.cache.frameBytes() - t.room
}

// congested reports whether more rows must wait for a transfer to end. Waiting for a disk that is full would not help.
func (t *tier) congested() bool {
	if t == nil {
		return false
	}
	behind := t.excessBytes() > t.slack && t.transfers() > 0 && t.writes.failure == nil
	return behind || t.heritage.parent.congested() || slices.ContainsFunc(t.spills, (*tier).congested)
}

// tidy brings the cache back to its room. It drops nothing during a read, since a caller is waiting to use all its rows.
func (t *tier) tidy() {
	if parent := t.heritage.parent; parent != nil {
		parent.tidy()
	}
	if t.reads.running || t.broken != nil {
		return
	}
	t.dropSwept()
	w := &t.writes
	for excess := t.cache.count - w.leaving - t.limit(); excess > 0; excess-- {
		full := len(w.queue) >= t.blocksPerTransfer()*t.blocks.perBlock
		if full && w.failure == nil {
			break // The end of the write goes on from here.
		}
		index := t.cache.victim()
		if held := t.cache.frames.at(index); held.state == clean {
			t.evict(index)
		} else if !full {
			held.state = queued
			w.queue = append(w.queue, held.slot)
			w.leaving++
		}
	}
	t.cache.shrink(t.limit() + t.slack/t.cache.frameBytes())
	t.startWrite()
}

func (t *tier) dropSwept() {
	r := &t.reads
	old := max(0, len(r.swept)-t.slack/t.cache.frameBytes())
	for _, slot := range r.swept[:old] {
		if at := *t.addresses.at(slot); at.resident() {
			if held := t.cache.frames.at(at.frame()); held.state == clean && held.uses == 0 {
				t.evict(at.frame())
			}
		}
	}
	r.swept = r.swept[old:]
}

func (t *tier) blocksPerTransfer() int {
	return max(1, min(transferBytes, t.slack)/t.blocks.blockBytes())
}

func (t *tier) startWrite() {
	w, b := &t.writes, &t.blocks
	if w.running || len(w.queue) < b.perBlock {
		return
	}
	taken := b.take(len(w.queue) / b.perBlock)
	if len(taken) == 0 {
		t.startCleaning()
		return
	}
	w.batch = append(w.batch[:0], w.queue[:len(taken)*b.perBlock]...)
	w.queue = w.queue[:copy(w.queue, w.queue[len(w.batch):])]
	slices.Sort(w.batch) // A sweep then finds runs.
	w.data = w.data[:0]
	for _, slot := range w.batch {
		index := t.addresses.at(slot).frame()
		t.cache.frames.at(index).state = writing
		w.data = appendEntry(w.data, slot, t.cache.rows.row(index))
	}
	file, data, bytes := b.file, w.data, b.blockBytes()
	t.transfer(&w.running, func() (err error) {
		for i := 0; i < len(taken) && err == nil; i++ {
			err = file.Write(int64(taken[i])*int64(bytes), data[i*bytes:][:bytes])
		}
		return err
	}, func(err error) { t.finishWrite(taken, err) })
}

// finishWrite keeps every row in memory if the write failed.
func (t *tier) finishWrite(taken []int32, err error) {
	w, b := &t.writes, &t.blocks
	for i, slot := range w.batch {
		index := t.addresses.at(slot).frame()
		held := t.cache.frames.at(index)
		if err != nil || held.state == rewritten {
			held.state = dirty
			continue
		}
		held.state = clean
		held.home = b.first(taken[i/b.perBlock]) + address(i%b.perBlock)
		b.keep(held.home)
		if held.uses == 0 {
			t.evict(index)
		}
	}
	for _, block := range taken {
		b.drop(b.first(block))
	}
	w.leaving -= len(w.batch)
	w.failure = err
	if err == nil {
		t.tidy()
	}
}

// startCleaning empties some blocks, by taking their live rows into the cache, to be written again with others.
func (t *tier) startCleaning() {
	w, b := &t.writes, &t.blocks
	chosen := b.emptiest(t.blocksPerTransfer())
	if len(chosen) == 0 {
		w.failure = cmp.Or(w.shortage, w.failure)
		return
	}
	var offsets []int64
	for _, block := range chosen {
		offsets = append(offsets, b.offset(b.first(block)))
	}
	w.data = resized(w.data, len(chosen)*b.blockBytes())
	file, data := b.file, w.data
	t.transfer(&w.running, func() error { return file.Read(offsets, data) }, func(err error) {
		t.fail(err)
		for i := 0; err == nil && i < len(chosen)*b.perBlock; i++ {
			slot, row := b.entry(data, i)
			t.rescue(b.first(chosen[i/b.perBlock])+address(i%b.perBlock), slot, row)
		}
		for _, block := range chosen {
			if b.live[block] > 0 {
				t.fail(errDamaged)
			}
		}
		t.tidy()
	})
}

// rescue makes an entry's row dirty, if the entry is live.
func (t *tier) rescue(from address, slot int32, row []byte) {
	if slot < 0 || int(slot) >= t.addresses.capacity {
		return
	}
	if *t.addresses.at(slot) == from {
		copy(t.admit(slot, bySweep), row)
	}
	if at := *t.addresses.at(slot); at.resident() && t.cache.frames.at(at.frame()).home == from {
		t.soil(t.cache.frames.at(at.frame()))
	}
}
