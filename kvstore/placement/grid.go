// Package placement decides where a key's data lives: key -> chunks -> partitions -> servers. It is pure logic.
//
// A key's chunks do not depend on the servers. A chunk or a table's row belongs to one partition for life.
// Only the servers of a partition may change, and only in a replicated group.
package placement

import (
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/wire"
)

const (
	// A key is cut into spreadChunks chunks, so that a model of a few keys loads every server. A large key has more,
	// since a chunk must fit a frame. A small one has fewer, since a frame costs more than MinChunkElements do.
	spreadChunks = 16
	// alignment keeps the chunks of a key without rows on cache lines.
	alignment = 64
)

// The bounds of a chunk. Only the simulator changes them, to cut small keys as large ones are.
var (
	MinChunkElements = 4096
	MaxChunkBytes    = wire.MaxPayloadBytes
)

// Grid is a key's chunks.
type Grid struct {
	Elements, ChunkElements int
	// Chunks is at least 1, so that an empty tensor has rounds like any other.
	Chunks int
}

func divideUp(dividend, divisor int) int { return (dividend + divisor - 1) / divisor }

// GridOf makes chunks of whole rows, unless a row is larger than a frame. A chunk fits a frame even as float32.
//
// With whole, a key that fits one chunk is not cut. An asynchronous store asks for that, since it is atomic by chunk.
func GridOf(spec tensor.Spec, whole bool) Grid {
	most := MaxChunkBytes / max(4, spec.DType.Size())
	unit := alignment
	if len(spec.Shape) > 1 {
		if row := int(spec.Shape[len(spec.Shape)-1]); row > 0 && row <= most {
			unit = row
		}
	}
	grid := Grid{Elements: spec.Elements()}
	wanted := max(MinChunkElements, divideUp(grid.Elements, spreadChunks))
	if whole && grid.Elements <= most {
		wanted = max(wanted, grid.Elements)
	}
	grid.ChunkElements = unit * min(divideUp(wanted, unit), most/unit)
	grid.Chunks = max(1, divideUp(grid.Elements, grid.ChunkElements))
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

// Part is the run of a key's chunks that lies in one partition. A part of a table has one chunk, of no elements.
type Part struct {
	Partition, First, Chunks int
}

// End is the chunk after the part's last.
func (p Part) End() int { return p.First + p.Chunks }
