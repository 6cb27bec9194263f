package table

import (
	"cmp"
	"slices"
	"unsafe"

	"github.com/gradwire/gradwire/core/base/buffer"
)

const (
	// The ids in memory and the filter take up to these parts of a server's share of MaxMemory.
	sharesPerLocations, sharesPerFilter = 2, 8
	// locationBytes covers an id in memory, its cells, and its part of the changes that are on their way to the disk.
	locationBytes = 16 + indexBytes + 8
	// An Update costs a page for each id until it has more ids than the index has pages, so it takes many at once.
	limitsPerUpdate, maxUpdateIDs = 4, 1 << 20
	maxLookupIDs                  = 1 << 14
)

// location is what memory knows of an id. Its slot is none if the id has no row.
type location struct {
	id   int64
	slot int32
	// stamp is twice the number of the Update that has its latest change, plus 1 if it has been used since the hand passed.
	stamp uint32
}

// pairs are ids with their slots.
type pairs struct {
	ids   []int64
	slots []int32
}

// locator finds the slots of a table's ids. An Index on disk has all of them, and memory has those that have been
// used lately or that the Index has yet to be told of. An id that is used without having been fetched stalls the caller.
type locator struct {
	disk   Disk
	stored Index

	index     index
	locations plane[location] // packed, as a cache's frames are
	count     int
	limit     int
	hand      int32
	// departed has the ids with rows that have ever left memory, so most new ids need no lookup.
	departed filter

	tally   tally
	wanted  []int64
	lookup  pairs
	looking bool

	// changed is for the next Update. updating is the one that is running, or that has failed and must be repeated.
	changed, updating pairs
	started, ended    uint32 // Updates
	writing           bool
	failure           error // why the latest Update failed
	awaitingRetry     uint64

	broken error
	freed  bool
}

func newLocator(disk Disk, share int) *locator {
	return &locator{
		disk: disk, stored: disk.NewIndex(), locations: newPlane[location](1),
		limit: max(limitsPerUpdate, share/sharesPerLocations/locationBytes), departed: filter{words: max(1, share/sharesPerFilter/8)},
	}
}

// known returns nil for an id that is not in memory.
func (l *locator) known(id int64) *location {
	if l.count == 0 {
		return nil
	}
	tag := tagOf(id)
	for position := l.index.start(tag); ; position = l.index.next(position) {
		position = l.index.seek(tag, position)
		number := l.index.items[position].slot()
		if number == none {
			return nil
		}
		if found := l.locations.at(number); found.id == id {
			return found
		}
	}
}

// knownBatch takes each step for all ids before the next, so that their cache misses overlap.
func (l *locator) knownBatch(ids []int64, found []*location) {
	clear(found)
	if l.count == 0 {
		return
	}
	var tags [batchIDs]uint32
	for i, id := range ids {
		tags[i] = tagOf(id)
		l.index.prefetch(tags[i])
	}
	for i, tag := range tags[:len(ids)] {
		if number := l.index.items[l.index.seek(tag, l.index.start(tag))].slot(); number != none {
			found[i] = l.locations.at(number)
			buffer.Prefetch(unsafe.Pointer(found[i]))
		} else {
			l.departed.prefetch(ids[i])
		}
	}
	for i, id := range ids {
		if found[i] != nil && found[i].id != id {
			found[i] = l.known(id) // another id has the same tag
		}
	}
}

func (l *locator) prefetch(id int64) { l.index.prefetch(tagOf(id)) }

// remember takes an id that is not in memory.
func (l *locator) remember(added location) {
	if err := cmp.Or(l.locations.reserve(l.count+1), l.index.reserve(l.count+1)); err != nil {
		l.broken = cmp.Or(l.broken, err)
		return
	}
	*l.locations.at(int32(l.count)) = added
	l.count++
	l.index.insert(cell{tagOf(added.id), uint32(l.count)})
}

func (l *locator) find(id int64) int32 {
	if found := l.known(id); found != nil {
		return found.slot
	}
	if !l.departed.mayHave(id) {
		return none
	}
	l.tally.stalls++
	slots := []int32{none}
	l.broken = cmp.Or(l.broken, l.stored.Lookup([]int64{id}, slots))
	l.remember(location{id, slots[0], 0})
	return slots[0]
}

func (l *locator) findAll(ids []int64, slots []int32) {
	var found [batchIDs]*location
	for batch := range slices.Chunk(ids, batchIDs) {
		l.knownBatch(batch, found[:])
		for i := range batch {
			if found[i] != nil {
				slots[i] = found[i].slot
			}
		}
		for i, id := range batch {
			if found[i] == nil {
				slots[i] = l.find(id) // It may move the locations.
			}
		}
		slots = slots[len(batch):]
	}
}

// set gives an id a slot, or none.
func (l *locator) set(id int64, slot int32) {
	changed := location{id, slot, (l.started+1)<<1 | 1}
	if found := l.known(id); found != nil {
		*found = changed
	} else {
		l.remember(changed)
	}
	l.changed.ids = append(l.changed.ids, id)
	l.changed.slots = append(l.changed.slots, slot)
}

// want is findAll for one batch. It gives none for the ids that are not in memory, and queues those. startLookup must follow.
func (l *locator) want(ids []int64, slots []int32) {
	var all [batchIDs]*location
	l.knownBatch(ids, all[:])
	for i, id := range ids {
		slots[i] = none
		if found := all[i]; found != nil {
			found.stamp |= 1
			slots[i] = found.slot
		} else if l.departed.mayHave(id) {
			l.wanted = append(l.wanted, id)
			l.tally.asked++
		}
	}
}

func (l *locator) startLookup() {
	if l.looking || len(l.wanted) == 0 {
		return
	}
	taken := min(len(l.wanted), maxLookupIDs)
	l.lookup = pairs{append(l.lookup.ids[:0], l.wanted[:taken]...), resized(l.lookup.slots, taken)}
	l.wanted = l.wanted[:copy(l.wanted, l.wanted[taken:])]
	asked := l.lookup
	l.transfer(&l.looking, func() error {
		slices.Sort(asked.ids)
		return l.stored.Lookup(asked.ids, asked.slots)
	}, l.finishLookup)
}

func (l *locator) finishLookup(err error) {
	l.broken = cmp.Or(l.broken, err)
	for i, id := range l.lookup.ids {
		l.prefetch(l.lookup.ids[min(i+prefetchAhead, len(l.lookup.ids)-1)])
		// The id may have been read on the spot meanwhile, and then changed.
		if err == nil && l.known(id) == nil {
			l.remember(location{id, l.lookup.slots[i], 1})
		}
	}
	l.tally.done += uint64(len(l.lookup.ids))
	l.startLookup()
}

// transfer holds the Index open while run uses it.
func (l *locator) transfer(running *bool, run func() error, finish func(error)) {
	var err error
	*running = true
	l.disk.Start(func() { err = run() }, func() {
		*running = false
		if l.freed {
			l.free()
		} else {
			finish(err)
		}
	})
}

func (l *locator) idsPerUpdate() int { return min(l.limit/limitsPerUpdate, maxUpdateIDs) }

func (l *locator) startUpdate() {
	if l.writing || l.failure == nil && len(l.changed.ids) < l.idsPerUpdate() {
		return
	}
	if l.failure == nil {
		l.updating, l.changed = l.changed, pairs{l.updating.ids[:0], l.updating.slots[:0]}
		l.started++
	}
	changes := l.updating
	l.transfer(&l.writing, func() error { return l.stored.Update(changes.ids, changes.slots) }, func(err error) {
		l.failure = err
		l.tally.done += l.awaitingRetry
		l.awaitingRetry = 0
		if err == nil {
			l.ended = l.started
			l.startUpdate()
		}
	})
}

// awaitRetry counts an Update that is being repeated as asked for, so that no push is refused for a disk that has room again.
func (l *locator) awaitRetry() {
	if l.writing && l.failure != nil {
		l.tally.asked++
		l.awaitingRetry++
	}
}

// unstored is the most ids that only memory may have.
func (l *locator) unstored() int {
	if l.ended == l.started {
		return len(l.changed.ids)
	}
	return len(l.changed.ids) + len(l.updating.ids)
}

// trim brings memory back to its limit, by the CLOCK algorithm. It drops nothing during a lookup, whose answer could then be out of date.
func (l *locator) trim() {
	// With at least half of the ids free to go, the hand soon finds one.
	for keep := max(l.limit, 2*l.unstored()); l.count > keep && !l.looking; {
		l.hand++
		if int(l.hand) >= l.count {
			l.hand = 0
		}
		if next := l.locations.at(min(l.hand+prefetchAhead, int32(l.count-1))); next.stamp&1 == 0 {
			l.prefetch(next.id)
			l.departed.prefetch(next.id)
		}
		switch held := l.locations.at(l.hand); {
		case held.stamp&1 != 0:
			held.stamp--
		case held.stamp>>1 <= l.ended:
			if held.slot != none && l.departed.add(held.id) != nil {
				return // With no memory for the filter, the ids stay.
			}
			l.count--
			last := l.locations.at(int32(l.count))
			l.prefetch(l.locations.at(int32(max(0, l.count-prefetchAhead))).id)
			l.index.fillGap(tagOf(held.id), l.hand, tagOf(last.id), int32(l.count))
			*held = *last
		}
	}
}

// behind reports whether the next Update is full before the last has ended.
func (l *locator) behind() bool {
	return l.writing && l.failure == nil && len(l.changed.ids) >= l.idsPerUpdate()
}

func (l *locator) bytes() int { return min(l.count, l.limit)*locationBytes + 8*len(l.departed.items) }

// excessBytes is by how much memory is over its limit, with the ids that are on their way in.
func (l *locator) excessBytes() int { return (l.count + len(l.wanted) - l.limit) * locationBytes }

// free is called again as each transfer that was running ends.
func (l *locator) free() {
	if !l.freed {
		l.freed = true
		l.tally.done = l.tally.asked
		l.index.free()
		l.locations.free()
		l.departed.free()
	}
	if !l.looking && !l.writing {
		l.stored.Close()
	}
}
