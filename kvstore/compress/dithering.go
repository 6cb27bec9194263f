package compress

import (
	"encoding/binary"
	"math"

	"github.com/gradwire/gradwire/core/wire"
)

const (
	ditherHeaderBytes = floatBytes + 4
	// With these, the longest entry has 25+1+24 bits, and the longest code is shorter than the float32 values.
	maxLinearLevels  = 1<<16 - 1
	maxNaturalLevels = 31
	tileElements     = 1024
)

// dithering rounds each magnitude, as a part of the chunk's norm, at random to zero or one of k levels: 1/k, 2/k
// ... 1 if linear, or 2^(1-k) ... 1/2, 1 if natural.
//
// A payload is the norm, the number of entries, and an entry for each element that is not zero: the distance from
// the last such element, a sign bit, and the level's number. Both numbers are Elias delta codes.
type dithering struct {
	levels      int
	natural, l2 bool
	seed        uint64
}

func (c dithering) limit() float32 {
	if c.l2 {
		return math.MaxFloat32 / 256 // The norm is at most the root of maxElements times the largest magnitude.
	}
	return math.MaxFloat32
}

// maxBytes allows the top level everywhere. A longer gap costs fewer bits than the entries that it skips.
func (c dithering) maxBytes(elements int, _ Chunk) int {
	_, width := deltaCode(uint32(c.levels))
	return ditherHeaderBytes + bitmapBytes(elements*(2+int(width))) + writerSlackBytes
}

// position is a level's distance from zero, in units of the lowest level.
func (c dithering) position(level uint32) float32 {
	if c.natural {
		return math.Float32frombits((level + exponentBias - 1) << fractionBits)
	}
	return float32(int32(level))
}

func (c dithering) norm(values []float32) float32 {
	if c.l2 {
		_, squares := norms(values)
		return float32(math.Sqrt(squares))
	}
	return largestMagnitude(values)
}

func (c dithering) encode(dst []byte, values []float32, at Chunk) int {
	seed := derive(c.seed, at.Nonce, uint64(at.First), uint64(at.Sender))
	step := ditherStep{c.norm(values), c.position(uint32(c.levels)), uint32(seed), uint32(seed >> 32)}
	var (
		levels  [tileElements]float32
		nonzero places
		writer  bitWriter
	)
	entries, previous := 0, -1
	for first := 0; first < len(values) && step.scale > 0; first += tileElements {
		tile := values[first:min(first+tileElements, len(values))]
		dither(levels[:], tile, step, c.natural)
		clear(levels[len(tile):])
		mark(nonzero.bitmap(), levels[:], asIs, 1)
		writer, previous = writeEntries(writer, dst[ditherHeaderBytes:], &nonzero, &levels, tile, previous)
		entries += nonzero.count(tileElements)
		previous -= tileElements
		step.counter += tileElements
	}
	putFloat(dst, step.scale)
	binary.LittleEndian.PutUint32(dst[floatBytes:], uint32(entries))
	return ditherHeaderBytes + bitmapBytes(int(writer.position))
}

// writeEntries appends a tile's entries. previous is the index of the last entry, counted from the tile's start.
func writeEntries(
	writer bitWriter, stream []byte, nonzero *places, levels *[tileElements]float32, tile []float32, previous int,
) (bitWriter, int) {
	for i := range nonzero.all(tileElements) {
		gap, level, negative := uint32(i-previous), uint32(int32(levels[i])), uint64(math.Float32bits(tile[i])>>31)
		if gap < shortGaps && level < shortLevels {
			short := shortCodes[negative][gap][level]
			writer = writer.write(stream, uint64(short>>8), uint(uint8(short)))
		} else {
			code, width := entryCode(gap, level, negative)
			writer = writer.write(stream, code, width)
		}
		previous = i
	}
	return writer, previous
}

func (c dithering) add(sum []float32, payload []byte, sign float32) error {
	if len(payload) < ditherHeaderBytes {
		return wire.Malformed("a dithering chunk has only %d bytes", len(payload))
	}
	norm, err := readScale(payload)
	if err != nil {
		return err
	}
	// In float64 the unit neither underflows, nor takes the top level past the norm.
	unit := float64(sign*norm) / float64(c.position(uint32(c.levels)))
	units := [2]float64{unit, -unit}
	stream, position, next := payload[ditherHeaderBytes:], uint(0), uint64(0)
	window, held := uint64(0), uint8(0) // the next bits, and how many of them are known
	for range binary.LittleEndian.Uint32(payload[floatBytes:]) {
		if held < shortEntryBits {
			window, held = peek(stream, position), peekBits
		}
		short := shortEntries[window>>(64-shortEntryBits)]
		e := entry{uint32(short.gap), uint32(short.level), short.negative, short.width}
		window, held = window<<(e.width&63), held-e.width
		if e.width == 0 {
			e, held = readEntry(peek(stream, position)), 0
		}
		next += uint64(e.gap)
		if next > uint64(len(sum)) || e.level > uint32(c.levels) {
			return wire.Malformed("a dithering chunk of %d elements has a bad code at bit %d", len(sum), position)
		}
		sum[next-1] += float32(float64(c.position(e.level)) * units[e.negative&1])
		position += uint(e.width)
	}
	if peek(stream, position) != 0 {
		return wire.Malformed("a dithering chunk has bits after its last entry")
	}
	return checkLength(stream, bitmapBytes(int(position)))
}
