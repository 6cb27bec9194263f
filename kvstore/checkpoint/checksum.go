package checkpoint

import (
	"fmt"
	"hash/crc32"
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func checksumText(sum uint32) string { return fmt.Sprintf("%08x", sum) }

// shiftSum is what a stretch with the given checksum adds to that of a file, by XOR, if so many bytes follow it there.
// So stretches may be summed apart, and in any order. This is the arithmetic of zlib's crc32_combine.
func shiftSum(sum uint32, following int64) uint32 {
	for bit := 0; following > 0; bit++ {
		if following&1 != 0 {
			sum = multiply(sum, byteShifts[bit])
		}
		following >>= 1
	}
	return sum
}

// byteShifts[n] is x to the power of 8 * 2^n. The highest bit of a polynomial is its constant term.
var byteShifts = func() (shifts [63]uint32) {
	shifts[0] = 1 << (31 - 8)
	for n := 1; n < len(shifts); n++ {
		shifts[n] = multiply(shifts[n-1], shifts[n-1])
	}
	return shifts
}()

// multiply is modulo the checksum's polynomial.
func multiply(a, b uint32) (product uint32) {
	for ; a != 0; a <<= 1 {
		product ^= b & -(a >> 31)
		b = b>>1 ^ crc32.Castagnoli&-(b&1)
	}
	return product
}
