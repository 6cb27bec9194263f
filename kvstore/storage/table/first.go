package table

import (
	"math"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/reduce"
)

// First values are a format: a checkpoint leaves out the rows that were never pushed, so they must have the same
// bits on every CPU and in every release. Each is made from integers by one multiplication and one addition.

const (
	maxDeviations = 7 // no draw is further from the mean, in units of Scale

	segmentBits  = 6  // each halving of the normal tail is cut into 64 straight segments
	knotBits     = 20 // the binary places of a knot
	fractionBits = 24 // those of a position within a segment
)

// exactKnot is the deviation that a normal draw exceeds, on either side, with a probability that runs from 2^-32
// at knot 0 to 1 at the last.
func exactKnot(knot int) float64 {
	const segments = 1 << segmentBits
	tail := math.Ldexp(float64(segments+knot%segments), knot/segments-32-segmentBits)
	return math.Ldexp(math.Sqrt2*math.Erfcinv(tail), knotBits)
}

// knots are rounded coarsely, so that the last bits of Erfcinv, which vary by CPU, cannot reach them.
var knots = func() (rounded [32<<segmentBits + 1]int32) {
	for knot := range rounded {
		rounded[knot] = int32(math.Round(exactKnot(knot)))
	}
	return rounded
}()

// normalDraw inverts the normal distribution, to within 1e-4, in units of 2^-(knotBits+fractionBits).
func normalDraw(random uint32) int64 {
	// The conversion is exact. Its exponent and leading bits name a segment, and the next bits a place in it.
	tail := math.Float64bits(float64(random|1)) - math.Float64bits(1)
	knot, fraction := tail>>(52-segmentBits), int64(tail>>(52-segmentBits-fractionBits)&(1<<fractionBits-1))
	size := int64(knots[knot])<<fractionBits + int64(knots[knot+1]-knots[knot])*fraction
	return size * (1 - 2*int64(random&1))
}

// uniformDraw is between -1 and 1, in units of 2^-32.
func uniformDraw(random uint32) int64 { return 2*int64(int32(random)) + 1 }

// place scales a draw. The conversion of the product keeps the compiler from fusing it with the sum.
func place(mean, unit float64, draw int64) float32 {
	return float32(mean + float64(unit*float64(draw)))
}

// firstValue fills row from a SplitMix64 stream that the seed and the id choose. Each word gives two elements.
func (s *Spec) firstValue(id int64, row []float32) {
	stream, mean := mix(mix(s.Seed+golden)^mix(uint64(id))), s.Mean
	switch s.Initializer {
	case Zeros:
		clear(row)
	case Uniform:
		unit := s.Scale / (1 << 32)
		for i := 0; i < len(row); i += 2 {
			stream += golden
			word := mix(stream)
			row[i] = place(mean, unit, uniformDraw(uint32(word)))
			if i+1 < len(row) {
				row[i+1] = place(mean, unit, uniformDraw(uint32(word>>32)))
			}
		}
	case Normal:
		unit := s.Scale / (1 << (knotBits + fractionBits))
		for i := 0; i < len(row); i += 2 {
			stream += golden
			word := mix(stream)
			row[i] = place(mean, unit, normalDraw(uint32(word)))
			if i+1 < len(row) {
				row[i+1] = place(mean, unit, normalDraw(uint32(word>>32)))
			}
		}
	}
}

// ReadAbsent gives what an id that has no row reads as. A first value is rounded as it would be stored, so that a row
// reads alike before and after that. narrowed has room for a 16-bit row.
func (s *Spec) ReadAbsent(id int64, row []float32, narrowed []byte) {
	if s.admits() {
		clear(row)
		return
	}
	s.firstValue(id, row)
	if s.DType != Float32 {
		reduce.Narrow(s.DType.DType(), narrowed, tensor.BytesOf(row))
		reduce.Widen(s.DType.DType(), tensor.BytesOf(row), narrowed)
	}
}
