package table

import (
	"slices"

	"github.com/gradwire/gradwire/core/base/buffer"
)

// A tier has at most one read and one write running, each of up to transferBytes.
// No write starts during a read, so a read never gives an older row than the latest that was written.
const transferBytes = 2 << 20

type miss struct {
	slot int32
	by   use
}

type reads struct {
	queue   []miss
	running bool
	tally   *tally // is shared with the tier's parents and spills
	// swept has the latest rows that only a sweep wanted. They go first, so that a scan does not empty the cache.
	swept []int32

	// taken counts the batch, and the misses among it that were in the cache by then. They are all done together, since
	// counting a later one first would end a wait whose rows have yet to come.
	taken   int
	batch   []miss
	offsets []int64
	data    []byte
}

type writes struct {
	queue   []int32 // slots
	leaving int     // frames that are queued or being written
	running bool
	// failure is why rows could not be written, until some are.
	failure error

	batch   []int32
	offsets []int64
	data    []byte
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
			t.reads.tally.done += uint64(t.reads.taken + len(t.reads.queue))
			t.reads.taken = 0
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
	switch number := t.cache.find(slot); {
	case number != none:
		t.cache.want(number, by)
	case t.inherits(slot):
		t.heritage.parent.want(slot, by)
	default:
		t.reads.queue = append(t.reads.queue, miss{slot, by})
		t.reads.tally.asked++
	}
}

// wantAll is want for a batch of slots. It passes over those that are none.
func (t *tier) wantAll(slots []int32, by use) {
	var numbers [batchIDs]int32
	t.cache.findBatch(slots, numbers[:])
	for i, slot := range slots {
		if numbers[i] != none {
			t.cache.want(numbers[i], by)
		} else if slot != none {
			t.want(slot, by)
		}
	}
}

func (t *tier) rowsPerTransfer() int { return max(1, transferBytes/t.format.bytes()) }

func (t *tier) startReads() {
	if parent := t.heritage.parent; parent != nil {
		parent.startReads()
	}
	r := &t.reads
	if r.running {
		return
	}
	r.offsets = r.offsets[:0]
	taken := 0
	for most := t.rowsPerTransfer(); taken < len(r.queue) && len(r.batch) < most; taken++ {
		next := r.queue[taken]
		if number := t.cache.find(next.slot); number != none {
			t.cache.want(number, next.by)
		} else {
			r.batch = append(r.batch, next)
			r.offsets = append(r.offsets, t.format.offset(next.slot))
		}
	}
	r.queue = r.queue[:copy(r.queue, r.queue[taken:])]
	if len(r.batch) == 0 {
		r.tally.done += uint64(taken)
		return
	}
	r.taken = taken
	r.data = resized(r.data, len(r.batch)*t.format.bytes())
	file, offsets, data := t.file, r.offsets, r.data
	t.transfer(&r.running, func() error { return file.Read(offsets, data) }, t.finishRead)
}

func resized[T any](items []T, count int) []T { return slices.Grow(items[:0], count)[:count] }

func (t *tier) finishRead(err error) {
	r := &t.reads
	t.fail(err)
	for i := 0; err == nil && i < len(r.batch); i++ {
		read := r.batch[i]
		t.cache.prefetch(r.batch[min(i+prefetchAhead, len(r.batch)-1)].slot)
		// The row may have been read on the spot meanwhile, and then changed.
		if number := t.cache.find(read.slot); number != none {
			t.cache.want(number, read.by)
			continue
		}
		copy(t.admit(frame{slot: read.slot}, read.by), r.data[i*t.format.bytes():])
		if read.by == bySweep {
			r.swept = append(r.swept, read.slot)
		}
	}
	r.tally.done += uint64(r.taken)
	r.taken = 0
	r.tally.fetched += uint64(len(r.batch))
	r.batch = r.batch[:0]
	t.startReads()
}

// limit is how many frames fit the tier's room, or must stay anyway.
func (t *tier) limit() int { return max(t.room/t.cache.frameBytes(), t.cache.held()) }

// excessBytes is by how much the cache is over its room, with the rows that are on their way in.
func (t *tier) excessBytes() int {
	return (t.cache.count + len(t.reads.batch) + len(t.reads.queue) - t.limit()) * t.cache.frameBytes()
}

// unwritten returns why more than so many bytes are stuck in memory, if they are.
func (t *tier) unwritten(bytes int) error {
	if t != nil && t.excessBytes() > bytes {
		return t.writes.failure
	}
	return nil
}

// congested reports whether more rows must wait for a transfer to end. Waiting for a disk that is full would not help.
func (t *tier) congested() bool {
	if t == nil {
		return false
	}
	behind := t.excessBytes() > t.slack && t.transfers() > 0 && t.writes.failure == nil
	return behind || t.heritage.parent.congested() || slices.ContainsFunc(t.spills, (*tier).congested)
}

// tidy brings the cache back to its room. It waits for the end of a read.
func (t *tier) tidy() {
	if parent := t.heritage.parent; parent != nil {
		parent.tidy()
	}
	if t.reads.running || t.broken != nil {
		return
	}
	t.dropSwept()
	w, most := &t.writes, t.rowsPerWrite()
	for excess := t.cache.count - w.leaving - t.limit(); excess > 0; excess-- {
		full := len(w.queue) >= most
		if full && w.failure == nil {
			break // The end of the write goes on from here.
		}
		number := t.cache.victim()
		if held := t.cache.frames.at(number); held.state == clean {
			t.cache.remove(number)
		} else if !full {
			held.state = queued
			w.queue = append(w.queue, held.slot)
			w.leaving++
		}
	}
	t.cache.shrink(t.limit() + t.slack/t.cache.frameBytes())
	if !w.running && len(w.queue) > most/writesPerTransfer {
		t.startWrite()
	}
}

func (t *tier) dropSwept() {
	r := &t.reads
	old := max(0, len(r.swept)-t.slack/t.cache.frameBytes())
	for _, slot := range r.swept[:old] {
		if number := t.cache.find(slot); number != none {
			if held := t.cache.frames.at(number); held.state == clean && held.idle() {
				t.cache.remove(number)
			}
		}
	}
	r.swept = r.swept[old:]
}

// A write starts once it would have this part of its most rows.
const writesPerTransfer = 8

func (t *tier) rowsPerWrite() int { return max(1, min(transferBytes, t.slack)/t.format.bytes()) }

func (t *tier) startWrite() {
	w := &t.writes
	w.batch, w.queue = w.queue, w.batch[:0]
	slices.Sort(w.batch) // Neighbors are then written together.
	w.offsets, w.data = w.offsets[:0], w.data[:0]
	var numbers [batchIDs]int32
	for slots := range slices.Chunk(w.batch, batchIDs) {
		t.cache.findBatch(slots, numbers[:])
		for _, number := range numbers[:len(slots)] {
			buffer.PrefetchRow(t.cache.rows.row(number))
		}
		for i, slot := range slots {
			t.cache.frames.at(numbers[i]).state = writing
			w.offsets = append(w.offsets, t.format.offset(slot))
			w.data = append(w.data, t.cache.rows.row(numbers[i])...)
		}
	}
	file, offsets, data := t.file, w.offsets, w.data
	t.transfer(&w.running, func() error { return file.Write(offsets, data) }, t.finishWrite)
}

// finishWrite keeps every row in memory if the write failed.
func (t *tier) finishWrite(err error) {
	w := &t.writes
	for i, slot := range w.batch {
		t.cache.prefetch(w.batch[min(i+prefetchAhead, len(w.batch)-1)])
		number := t.cache.find(slot)
		switch held := t.cache.frames.at(number); {
		case err != nil || held.state == rewritten:
			held.state = dirty
		case held.idle():
			t.cache.remove(number)
		default:
			held.state = clean
		}
	}
	w.leaving -= len(w.batch)
	w.failure = err
	if err == nil {
		t.tidy()
	}
}
