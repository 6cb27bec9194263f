package compress

import (
	"encoding/binary"
	"math/bits"
)

// An Elias delta code for a number of n bits is as many zeros as n has bits after its first, then n, then the
// number without its first bit. Codes are packed high bit first.

// deltaCode returns the code of a positive number, and its width in bits.
func deltaCode(number uint32) (code uint64, width uint) {
	rest := uint(bits.Len32(number)-1) & 31
	return uint64(rest)<<rest + uint64(number), 2*uint(bits.Len(rest+1)) - 1 + rest
}

// readDelta decodes the code at the top of window. Bits that are no code of a number below 2^31 give a number that
// is at least that large.
func readDelta(window uint64) (number uint64, width uint) {
	zeros := uint(bits.LeadingZeros64(window | 1<<58))
	prefix := 2*zeros + 1
	rest := min(uint(window>>((64-prefix)&63)|1<<(zeros&63))-1, 31)
	return (window<<(prefix&63)>>1 | 1<<63) >> ((63 - rest) & 63), prefix + rest
}

// An entry is a gap's code, a sign bit and a level's code.
type entry struct {
	gap, level      uint32
	negative, width uint8
}

func entryCode(gap, level uint32, negative uint64) (code uint64, width uint) {
	gapCode, gapWidth := deltaCode(gap)
	levelCode, levelWidth := deltaCode(level)
	return (gapCode<<1|negative)<<levelWidth | levelCode, gapWidth + 1 + levelWidth
}

// readEntry decodes the entry at the top of window.
func readEntry(window uint64) entry {
	gap, gapWidth := readDelta(window)
	window <<= gapWidth
	level, levelWidth := readDelta(window << 1)
	return entry{uint32(gap), uint32(level), uint8(window >> 63), uint8(gapWidth + 1 + levelWidth)}
}

// Where entries are many they are short, and tables save counting bits, which is slow on some CPUs.
const (
	shortGaps, shortLevels = 8, 128
	shortEntryBits         = 12
)

var (
	// shortCodes holds entryCode by sign, gap and level: the code, shifted past a byte that holds the width.
	shortCodes [2][shortGaps][shortLevels]uint32
	// shortEntries holds readEntry by the window's first bits, or zero where those do not hold a whole entry.
	shortEntries [1 << shortEntryBits]struct{ gap, level, negative, width uint8 }
)

func init() {
	for negative := range uint64(2) {
		for gap := uint32(1); gap < shortGaps; gap++ {
			for level := uint32(1); level < shortLevels; level++ {
				code, width := entryCode(gap, level, negative)
				shortCodes[negative][gap][level] = uint32(code)<<8 | uint32(width)
			}
		}
	}
	for first := range shortEntries {
		if e := readEntry(uint64(first) << (64 - shortEntryBits)); e.width <= shortEntryBits {
			short := &shortEntries[first]
			short.gap, short.level, short.negative, short.width = uint8(e.gap), uint8(e.level), e.negative, e.width
		}
	}
}

// writerSlackBytes is how far past its last byte a bitWriter may store.
const writerSlackBytes = 8

// A bitWriter is a position in a stream. It is passed by value so that it stays in registers.
type bitWriter struct {
	pending  uint64 // Its low position%8 bits are those of the unfinished byte.
	position uint
}

// write appends 1 to 56 bits, and leaves zeros in the rest of the last byte.
func (w bitWriter) write(stream []byte, code uint64, width uint) bitWriter {
	pending := w.pending<<(width&63) | code
	binary.BigEndian.PutUint64(stream[w.position/8:], pending<<((64-w.position%8-width)&63))
	return bitWriter{pending, w.position + width}
}

const peekBits = 57

// peek returns at least peekBits from a position, with zeros past the end.
func peek(stream []byte, position uint) uint64 {
	first := position / 8
	if first+8 <= uint(len(stream)) {
		return binary.BigEndian.Uint64(stream[first:]) << (position % 8)
	}
	var last [8]byte
	copy(last[:], stream[min(first, uint(len(stream))):])
	return binary.BigEndian.Uint64(last[:]) << (position % 8)
}
