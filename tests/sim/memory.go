package sim

import (
	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// spareSlabs has freed slabs by size, since mapping fresh ones would take a fifth of a seed's time.
var spareSlabs = map[int][]*slab{}

// slab is a buffer.Mapping. A spare one is full of NaNs, so a read of memory that is freed or not yet written shows.
type slab struct{ memory []byte }

// takeSlab is a pool's Source.
func takeSlab(bufferBytes, _ int) (buffer.Mapping, error) {
	const usualBytes, mostBuffers = 16 << 10, 8
	size := bufferBytes * min(max(1, usualBytes/bufferBytes), mostBuffers)
	if len(spareSlabs[size]) == 0 {
		memory, err := buffer.Map(size)
		if err != nil {
			return nil, err
		}
		(&slab{memory}).Free()
	}
	spares := spareSlabs[size]
	spareSlabs[size] = spares[:len(spares)-1]
	return spares[len(spares)-1], nil
}

func (s *slab) Bytes() []byte { return s.memory }

func (s *slab) Free() {
	s.memory[0] = 0xff
	for filled := 1; filled < len(s.memory); filled *= 2 {
		copy(s.memory[filled:], s.memory[:filled])
	}
	spareSlabs[len(s.memory)] = append(spareSlabs[len(s.memory)], s)
}

// checkMemoryIsFree is for a node that is about to end. A pool frees what it finds unused twice.
func (p *process) checkMemoryIsFree() {
	for _, site := range p.node.Sites() {
		if p.jobs > 0 || !site.IsDissolved(p.group()) {
			return
		}
		site.Loop.Do(func() { site.Loop.Defer(site.Loop.Reclaim) })
		site.Loop.Do(func() {
			site.Loop.Pool.Trim()
			site.Loop.Pool.Trim()
		})
	}
	p.node.Loop.Do(func() {
		stats := p.node.Stats()
		p.tally["node ends with its memory free"]++
		p.require(stats.MappedBytes == 0 && stats.StoredBytes == 0, "%v still has %d bytes mapped and %d stored, after the store has closed",
			p, stats.MappedBytes, stats.StoredBytes)
	})
}

// checkReplayBytes holds a worker to its bound: for each key, a few pushes and the calls that write outside a round.
// A store that is closing or loading keeps more.
func (t *trainer) checkReplayBytes() {
	if !t.replicated() || t.leaving || t.saves {
		return
	}
	bound := 0
	for _, k := range t.keys {
		const rowBytes, frameSlack = columns*4 + 8, 64
		bound += (worker.KeptPushes + 1) * max(k.height, len(k.ids), ownedRows) * (rowBytes + frameSlack)
	}
	switch kept := t.store.ReplayBytes(); {
	case kept > bound:
		t.fail("%v keeps %d bytes for replay, past its bound of %d", t, kept, bound)
	case kept > 0:
		t.tally["worker keeps pushes for replay"]++
	}
}
