package placement

import (
	"cmp"
	"slices"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/wire"
)

// MinPartBytes is the least that each loop must get for a server's share of a key to be cut into a part for each.
// Only the simulator changes it, to spread small keys.
var MinPartBytes = wire.MaxPayloadBytes

// maxParts keeps a key's layout within a frame.
const maxParts = 32768

// Balancer places new keys where there is least.
type Balancer struct {
	servers []serverLoad
}

type serverLoad struct {
	bytes      int
	loops      []*loopLoad
	partitions []partitionLoad
}

type loopLoad struct{ weight int }

type partitionLoad struct {
	id, weight int
	loop       *loopLoad
}

// NewBalancer starts with every partition empty.
func NewBalancer(partitions Map) *Balancer {
	b := new(Balancer)
	for id, owner := range partitions.Owners {
		if owner.Server == len(b.servers) {
			b.servers = append(b.servers, serverLoad{})
		}
		server := &b.servers[owner.Server]
		if owner.Loop == len(server.loops) {
			server.loops = append(server.loops, new(loopLoad))
		}
		server.partitions = append(server.partitions, partitionLoad{id: id, loop: server.loops[owner.Loop]})
	}
	return b
}

// Place returns the parts of a dense key, in the order of its chunks.
func (b *Balancer) Place(grid Grid, dtype tensor.DType) (parts []Part) {
	chunkBytes := grid.Length(0) * dtype.Size()
	counts, last := b.deal(grid, dtype.Size())
	first := 0
	// The last chunk may be short, so the server that was charged for it takes the last part.
	for i := range counts {
		position := (last + 1 + i) % len(counts)
		server, chunks := &b.servers[position], counts[position]
		if chunks == 0 {
			continue
		}
		count := b.limit(server, min(chunks, chunks*chunkBytes/MinPartBytes, len(server.loops)))
		for j, partition := range server.take(count, chunks*chunkBytes/count) {
			size := (chunks + j) / count
			parts = append(parts, Part{partition, first, size})
			first += size
		}
	}
	return parts
}

// PlaceTable returns the parts of a table. One with a budget has a single part on each server, since each part gets
// an equal share of the budget, and what a table can hold must not depend on the servers' cores.
func (b *Balancer) PlaceTable(budgeted bool) (parts []Part) {
	count := 1
	for i := 0; !budgeted && i < len(b.servers); i++ {
		count = max(count, b.limit(&b.servers[i], len(b.servers[i].loops)))
	}
	for i := range b.servers {
		for _, partition := range b.servers[i].take(count, MinPartBytes) {
			parts = append(parts, Part{partition, len(parts), 1})
		}
	}
	return parts
}

// Charge counts a key that an earlier balancer placed. A table has a grid of no elements.
func (b *Balancer) Charge(grid Grid, dtype tensor.DType, parts []Part) {
	for _, part := range parts {
		server := &b.servers[part.Partition/len(b.servers[0].partitions)]
		bytes := 0
		for chunk := part.First; chunk < part.End() && grid.Elements > 0; chunk++ {
			bytes += grid.Length(chunk) * dtype.Size()
		}
		server.bytes += bytes
		held := &server.partitions[slices.IndexFunc(server.partitions, func(load partitionLoad) bool { return load.id == part.Partition })]
		held.weight += cmp.Or(bytes, MinPartBytes)
		held.loop.weight += cmp.Or(bytes, MinPartBytes)
	}
}

// Release forgets the bytes of a dense key that has been dropped.
func (b *Balancer) Release(grid Grid, dtype tensor.DType, parts []Part) {
	for _, part := range parts {
		server := &b.servers[part.Partition/len(b.servers[0].partitions)]
		for chunk := part.First; chunk < part.End(); chunk++ {
			server.bytes -= max(1, grid.Length(chunk)*dtype.Size())
		}
	}
}

func (b *Balancer) limit(server *serverLoad, parts int) int {
	return max(1, min(parts, len(server.partitions), maxParts/len(b.servers)))
}

// deal counts the chunks that each server gets, and says which server got the last.
func (b *Balancer) deal(grid Grid, elementBytes int) (counts []int, last int) {
	counts = make([]int, len(b.servers))
	// Most chunks of a large key go out evenly, so that every server's link carries it.
	even := max(0, grid.Chunks/len(counts)-1)
	for position := range counts {
		counts[position] = even
		b.servers[position].bytes += even * grid.ChunkElements * elementBytes
	}
	for chunk := even * len(counts); chunk < grid.Chunks; chunk++ {
		last = 0
		for position := range counts {
			if b.servers[position].bytes < b.servers[last].bytes {
				last = position
			}
		}
		counts[last]++
		b.servers[last].bytes += max(1, grid.Length(chunk)*elementBytes)
	}
	return counts, last
}

// take chooses count partitions, each from the loop that then has least, and adds weight to them.
func (s *serverLoad) take(count, weight int) (taken []int) {
	lighter := func(a, b partitionLoad) int {
		return cmp.Or(cmp.Compare(a.loop.weight, b.loop.weight), cmp.Compare(a.weight, b.weight), cmp.Compare(a.id, b.id))
	}
	for i := range count {
		slices.SortFunc(s.partitions[i:], lighter)
		chosen := &s.partitions[i]
		chosen.weight += max(1, weight)
		chosen.loop.weight += max(1, weight)
		taken = append(taken, chosen.id)
	}
	return taken
}
