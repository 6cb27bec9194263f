package worker

import (
	"container/list"
	"hash/fnv"

	"github.com/gradwire/gradwire/kvstore/protocol"
)

// hiddenKeyRoom is the number of hidden keys that a store starts with room for. Only tests change it.
var hiddenKeyRoom = 4096

const (
	// hiddenByteRoom is the same for their bytes.
	hiddenByteRoom = 1 << 30
	// rememberedNames bounds the forgotten keys whose return is noticed.
	rememberedNames = 1 << 16
)

// hiddenKeys are those behind all-reduces. A program may use ever new names or shapes, so the least recently used
// are forgotten, and the servers free one once every member has. A key that comes back shows that the program's own
// set is larger than the room, which then grows by that key. So a training loop keeps its residuals.
type hiddenKeys struct {
	byRecency list.List // of *entry, the latest first
	bytes     int
	// The room has grown by this much.
	extraKeys, extraBytes int
	forgotten             map[uint64]struct{} // hashes of names
}

func (e *entry) nameHash() uint64 {
	hash := fnv.New64a()
	_, _ = hash.Write([]byte(e.name))
	return hash.Sum64()
}

func (h *hiddenKeys) add(key *entry) {
	key.recency = h.byRecency.PushFront(key)
	h.bytes += key.Spec.Bytes()
	if _, returned := h.forgotten[key.nameHash()]; returned {
		h.extraKeys++
		h.extraBytes += key.Spec.Bytes()
	}
}

// use follows the start of an all-reduce on key.
func (h *hiddenKeys) use(key *entry) {
	h.byRecency.MoveToFront(key.recency)
	for h.byRecency.Len() > hiddenKeyRoom+h.extraKeys || h.bytes > hiddenByteRoom+h.extraBytes {
		oldest := h.byRecency.Back().Value.(*entry)
		if !oldest.idle() || oldest.keeps() {
			return
		}
		h.forget(oldest)
	}
}

func (h *hiddenKeys) forget(e *entry) {
	h.byRecency.Remove(e.recency)
	h.bytes -= e.Spec.Bytes()
	if h.forgotten == nil || len(h.forgotten) == rememberedNames {
		h.forgotten = map[uint64]struct{}{}
	}
	h.forgotten[e.nameHash()] = struct{}{}

	s := e.store
	key, _ := ParseKey(e.name)
	delete(s.keys, key)
	delete(s.placed, e.layout.ID)
	if known := s.faults[e.layout.ID]; known != nil && s.Replicated() {
		known.unreported = nil // What it has heard stays, since a new primary repeats that.
	} else {
		delete(s.faults, e.layout.ID)
	}
	e.carried.drop()
	for i := range e.channels {
		e.channels[i].notify(new(protocol.Detach))
	}
	s.tellDirectory(&protocol.Release{Name: e.name, Progress: protocol.Progress{Next: e.next, Pushes: e.carried.pushes}}, nil)
}

// keepAll makes room for every key that there is now. A load calls it, since those keys are the program's own set.
func (h *hiddenKeys) keepAll() {
	h.extraKeys = max(h.extraKeys, h.byRecency.Len()-hiddenKeyRoom)
	h.extraBytes = max(h.extraBytes, h.bytes-hiddenByteRoom)
}
