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

// peek returns at least 57 bits from a position, with zeros past the end.
func peek(stream []byte, position uint) uint64 {
	first := position / 8
	if first+8 <= uint(len(stream)) {
		return binary.BigEndian.Uint64(stream[first:]) << (position % 8)
	}
	var last [8]byte
	copy(last[:], stream[min(first, uint(len(stream))):])
	return binary.BigEndian.Uint64(last[:]) << (position % 8)
}
