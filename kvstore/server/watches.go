package server

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/gateway"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage"
)

// A reader reads every part of a dense key as of one round, and holds no round back. It first has each part watched, and
// learns how far that has got. It then asks them all for the furthest of those rounds. A part that was behind gets there
// soon, and one that has gone on has kept the values that it replaced, which costs no copy.

// LeastKeptBytes is what a loop's watches may keep in all, unless twice the largest watch's values is more. Only a test changes it.
var LeastKeptBytes = 64 << 20

// A kept value counts as at least leastValueBytes, which bounds their number.
const leastValueBytes = 4096

// watches are those of one loop, whose lock guards them.
type watches struct {
	oldestFirst []*watch
	// holders counts the watches' references to each value, so that one which many keep counts once.
	holders map[*buffer.Buffer]int
	bytes   int
}

// watch is one session's on one loop.
type watch struct {
	all   *watches
	parts []*watchedPart
	bytes int // of the parts' values
	// heard is when the session last made a request, in Unix nanoseconds.
	heard *atomic.Int64
}

// watchedPart implements storage.Watcher.
type watchedPart struct {
	watch  *watch
	key    uint32
	values *storage.Dense // nil once it has ended
	// before is the round that the reader wants, once it is fixed. Until then it is the earliest that it may want.
	before protocol.Round
	fixed  bool
	// unread is the first chunk that has yet to be read. kept has, by chunk, the values that were replaced, oldest first.
	unread int
	kept   map[int][]keptValue
}

type keptValue struct {
	replacedBy protocol.Round
	value      *buffer.Buffer
}

func (all *watches) begin(heard *atomic.Int64) *watch {
	w := &watch{all: all, heard: heard}
	all.oldestFirst = append(all.oldestFirst, w)
	return w
}

func (all *watches) keep(value *buffer.Buffer) {
	if all.holders == nil {
		all.holders = map[*buffer.Buffer]int{}
	}
	if all.holders[value] == 0 {
		all.bytes += max(len(value.Data), leastValueBytes)
		value.Retain()
	}
	all.holders[value]++
}

func (all *watches) release(kept []keptValue) {
	for _, each := range kept {
		all.holders[each.value]--
		if all.holders[each.value] == 0 {
			delete(all.holders, each.value)
			all.bytes -= max(len(each.value.Data), leastValueBytes)
			each.value.Release()
		}
	}
}

func (all *watches) overLimit() bool {
	return all.bytes > LeastKeptBytes && !slices.ContainsFunc(all.oldestFirst, func(w *watch) bool { return all.bytes <= 2*w.bytes })
}

// trim ends the watches of silent sessions, and then the newest. So the oldest reader that is still reading finishes.
func (all *watches) trim() {
	for all.overLimit() {
		silentSince := time.Now().Add(-2 * gateway.LongestWait).UnixNano()
		at := slices.IndexFunc(all.oldestFirst, func(w *watch) bool { return w.heard.Load() < silentSince })
		if at < 0 {
			at = len(all.oldestFirst) - 1
		}
		all.oldestFirst[at].end()
	}
}

func (w *watch) end() {
	for _, part := range w.parts {
		part.end()
	}
	w.parts = nil
	w.all.oldestFirst = slices.DeleteFunc(w.all.oldestFirst, func(other *watch) bool { return other == w })
}

func (w *watch) add(h *hosted) (part *watchedPart, err error) {
	part = &watchedPart{watch: w, key: h.shard.Layout().ID}
	if part.values, part.before, err = h.shard.Watch(part); err != nil {
		return nil, err
	}
	if !slices.Contains(w.all.oldestFirst, w) { // It has just been trimmed.
		w.all.oldestFirst = append(w.all.oldestFirst, w)
	}
	w.parts = append(w.parts, part)
	w.bytes += h.shard.Bytes()
	return part, nil
}

// Replacing implements storage.Watcher.
func (p *watchedPart) Replacing(chunk int, by protocol.Round, value *buffer.Buffer) {
	if p.values == nil || chunk < p.unread || by.Before(p.before) || p.fixed && len(p.kept[chunk]) > 0 {
		return
	}
	if p.kept == nil {
		p.kept = map[int][]keptValue{}
	}
	p.kept[chunk] = append(p.kept[chunk], keptValue{by, value})
	p.watch.all.keep(value)
	p.watch.all.trim()
}

// fix keeps only the values that the rounds before one left. It ends a watch that began too late for those.
func (p *watchedPart) fix(before protocol.Round) {
	switch {
	case p.fixed:
		return
	case before.Before(p.before):
		p.end()
	}
	p.before, p.fixed = before, true
	for chunk, kept := range p.kept {
		at := slices.IndexFunc(kept, func(each keptValue) bool { return !each.replacedBy.Before(before) })
		if at < 0 {
			delete(p.kept, chunk)
		} else {
			p.kept[chunk] = []keptValue{kept[at]}
			kept = slices.Delete(kept, at, at+1)
		}
		p.watch.all.release(kept)
	}
}

// readNext copies the first unread chunk, unless that has yet to have its rounds.
func (p *watchedPart) readNext(h *hosted, into []byte) bool {
	chunk := p.unread
	switch kept := p.kept[chunk]; {
	case len(kept) > 0:
		copy(into, kept[0].value.Data)
		p.watch.all.release(kept)
		delete(p.kept, chunk)
	case h.shard.Reached(chunk, p.before):
		copy(into, p.values.Value(chunk))
	default:
		return false
	}
	p.unread++
	return true
}

func (p *watchedPart) end() {
	if p.values != nil {
		p.values.Unwatch(p)
		p.Ended()
	}
}

// Ended implements storage.Watcher.
func (p *watchedPart) Ended() {
	for _, kept := range p.kept {
		p.watch.all.release(kept)
	}
	p.values, p.kept = nil, nil
}
