package compress

import (
	"encoding/binary"
	"math"

	"github.com/gradwire/gradwire/core/wire"
)

const pairBytes = 2 + floatBytes

// topK keeps the largest magnitudes, and of equal ones the first. A payload is pairs of a uint16 index and a
// float32, with rising indices.
type topK struct {
	anyFinite
	k quota
}

func mostPairs(elements int) int { return max(1, elements/2) }

func (c topK) maxBytes(elements int, at Chunk) int {
	return pairBytes * min(c.k.of(elements, at), mostPairs(elements))
}

func (c topK) encode(dst []byte, values []float32, at Chunk) int {
	bytes := c.maxBytes(len(values), at)
	var candidates places
	shortlist(&candidates, values, bytes/pairBytes)
	cutoff, ties := selectLargest(candidates, values, bytes/pairBytes)
	for index := range candidates.all(len(values)) {
		size := magnitudeBits(values[index])
		if size == cutoff && ties > 0 {
			ties--
		} else if size <= cutoff {
			continue
		}
		binary.LittleEndian.PutUint16(dst, uint16(index))
		putFloat(dst[2:], values[index])
		dst = dst[pairBytes:]
	}
	return bytes
}

func (topK) add(sum []float32, payload []byte, sign float32) error {
	if pairs := len(payload) / pairBytes; len(payload)%pairBytes != 0 || pairs == 0 || pairs > mostPairs(len(sum)) {
		return wire.Malformed("a topk chunk of %d elements has %d bytes", len(sum), len(payload))
	}
	for previous := -1; len(payload) >= pairBytes; payload = payload[pairBytes:] {
		index := int(binary.LittleEndian.Uint16(payload))
		if index <= previous || index >= len(sum) {
			return wire.Malformed("a topk chunk of %d elements has index %d after %d", len(sum), index, previous)
		}
		sum[index] += float32(sign * readFloat(payload[2:]))
		previous = index
	}
	return nil
}

// shortlist fills an empty set with places that include the k to be kept, and usually few others.
func shortlist(candidates *places, values []float32, k int) {
	const smallest = math.SmallestNonzeroFloat32
	for _, floor := range [...]float32{max(guessFloor(values, k), smallest), smallest} {
		mark(candidates.bitmap(), values, magnitude, floor)
		if candidates.count(len(values)) >= k {
			return
		}
	}
	// Zeros make up the number, and the first k places hold enough of them.
	for index := range k {
		candidates.add(index)
	}
}

// guessFloor returns a magnitude that a little more than k of the values are likely to reach. It samples one value
// in 64, from varying columns, and allows three standard deviations. A bad guess costs only time.
func guessFloor(values []float32, k int) float32 {
	expected := float64(float64(k) / 64)
	samples, rank := len(values)/64, int(expected+float64(3*math.Sqrt(expected)))+2
	if rank > samples {
		return 0
	}
	var sample places
	for i := range samples {
		sample.add(i*64 + i*37%64)
	}
	cutoff, _ := selectLargest(sample, values, rank)
	return math.Float32frombits(cutoff)
}

// selectLargest returns the magnitudeBits of the kth largest candidate, and how many of the k largest have exactly
// that size. It is a radix selection, so no input makes it slower than linear.
func selectLargest(candidates places, values []float32, k int) (cutoff uint32, ties int) {
	// A pass looks at the candidates that agree with the digits found so far. The first digit is the exponent.
	const digitBits = 8
	var known uint32
	for _, shift := range [...]uint{23, 15, 7, 0} {
		var counts [1 << digitBits]int32
		for index := range candidates.all(len(values)) {
			if size := magnitudeBits(values[index]); size&known == cutoff {
				counts[uint8(size>>shift)]++
			} else {
				candidates.remove(index)
			}
		}
		digit := len(counts) - 1
		for ; int(counts[digit]) < k; digit-- {
			k -= int(counts[digit])
		}
		cutoff |= uint32(digit) << shift
		known |= (1<<digitBits - 1) << shift
	}
	return cutoff, k
}
