// Package placement cuts keys into chunks and spreads them over servers. It is pure logic.
package placement

import (
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/wire"
)

// Grid is a key's chunks. It depends on the key's spec alone, never on the servers.
type Grid struct {
	Elements, ChunkElements int
	// Chunks is at least 1, so that an empty tensor has rounds like any other.
	Chunks int
}

// GridOf makes chunks of whole rows, unless a row is larger than a chunk. A chunk fits a frame even as float32.
func GridOf(spec tensor.Spec) Grid {
	grid := Grid{Elements: spec.Elements(), ChunkElements: wire.MaxPayloadBytes / max(4, spec.DType.Size())}
	if len(spec.Shape) > 1 {
		if row := int(spec.Shape[len(spec.Shape)-1]); row > 0 && row <= grid.ChunkElements {
			grid.ChunkElements -= grid.ChunkElements % row
		}
	}
	grid.Chunks = max(1, (grid.Elements+grid.ChunkElements-1)/grid.ChunkElements)
	return grid
}

// Span is the range of elements in a chunk.
func (g Grid) Span(chunk int) (first, end int) {
	return chunk * g.ChunkElements, min((chunk+1)*g.ChunkElements, g.Elements)
}

// Length is the number of elements in a chunk.
func (g Grid) Length(chunk int) int {
	first, end := g.Span(chunk)
	return end - first
}

// Slice is a chunk of a whole tensor's data.
func (g Grid) Slice(data []byte, dtype tensor.DType, chunk int) []byte {
	first, end := g.Span(chunk)
	return data[first*dtype.Size() : end*dtype.Size()]
}

// Part is the run of a key's chunks that one server holds.
type Part struct {
	// Server is a position among the group's servers.
	Server, First, Chunks int
}

// Balancer assigns layouts. It holds each server's bytes.
type Balancer []int

// Place gives each chunk to the server that then holds least, and returns one part for each server that got any.
func (b Balancer) Place(spec tensor.Spec) []Part {
	grid := GridOf(spec)
	counts := make([]int, len(b))
	// Most chunks of a large key go out evenly, so that every server's link carries it.
	even := max(0, grid.Chunks/len(b)-1)
	for server := range b {
		counts[server] = even
		b[server] += even * grid.ChunkElements * spec.DType.Size()
	}
	least := 0
	for chunk := even * len(b); chunk < grid.Chunks; chunk++ {
		least = 0
		for server := range b {
			if b[server] < b[least] {
				least = server
			}
		}
		counts[least]++
		b[least] += max(1, grid.Length(chunk)*spec.DType.Size())
	}
	var parts []Part
	first := 0
	// The last chunk may be short, so the server that was charged for it takes the last part.
	for i := range counts {
		server := (least + 1 + i) % len(counts)
		if count := counts[server]; count > 0 {
			parts = append(parts, Part{server, first, count})
			first += count
		}
	}
	return parts
}
