package compress

import "math"

// Each loop here first offers its work to a vector twin, which does the leading whole vectors and returns how many
// elements that was. The twins do the same operations in the same order.

const (
	lanes        = 8
	signBit      = 1 << 31
	fractionBits = 23
	exponentBias = 127
)

// magnitudeBits orders floats by size, with infinity and then NaN above all others.
func magnitudeBits(value float32) uint32 { return math.Float32bits(value) &^ signBit }

func largestMagnitude(values []float32) float32 {
	return math.Float32frombits((&correction{values: values}).peakBits())
}

// laneSums holds partial sums: element i goes to lane i%lanes.
type laneSums struct{ magnitudes, squares [lanes]float64 }

// norms returns the sums of the magnitudes and of the squares.
func norms(values []float32) (magnitudes, squares float64) {
	var sums laneSums
	for i := vectorNorms(&sums, values); i < len(values); i++ {
		value := float64(values[i])
		sums.magnitudes[i%lanes] += math.Abs(value)
		sums.squares[i%lanes] += float64(value * value)
	}
	for lane := range lanes {
		magnitudes += sums.magnitudes[lane]
		squares += sums.squares[lane]
	}
	return magnitudes, squares
}

// A view clears and then flips bits of a float.
type view struct{ clear, flip uint32 }

var (
	asIs      = view{}
	negated   = view{flip: signBit}
	magnitude = view{clear: signBit}
)

func bitmapBytes(elements int) int { return (elements + 7) / 8 }

// mark sets bit i%8 of byte i/8 if value i, seen through v, is at least floor, and clears the other bits.
func mark(bitmap []byte, values []float32, v view, floor float32) {
	bitmap = bitmap[:bitmapBytes(len(values))]
	for first := vectorMark(bitmap, values, v, floor); first < len(values); first += 8 {
		var marks byte
		for i, value := range values[first:min(first+8, len(values))] {
			var bit byte
			if math.Float32frombits(math.Float32bits(value)&^v.clear^v.flip) >= floor {
				bit = 1
			}
			marks |= bit << (i & 7)
		}
		bitmap[first/8] = marks
	}
}

// addMarked adds one of two amounts to each element, as its bit says.
func addMarked(sum []float32, bitmap []byte, unmarked, marked float32) {
	amounts := [2]float32{unmarked, marked}
	for i := vectorAddMarked(sum, bitmap[:bitmapBytes(len(sum))], unmarked, marked); i < len(sum); i++ {
		sum[i] += amounts[bitmap[i>>3]>>(i&7)&1]
	}
}

func negate(values []float32) {
	for i := vectorNegate(values); i < len(values); i++ {
		values[i] = -values[i]
	}
}

// quantize rounds value/scale to the nearest even int8. Only a subnormal scale is coarse enough to need the clamp.
func quantize(codes []byte, values []float32, scale float32) {
	const rounder = 3 << (fractionBits - 1) // Floats of this size are one apart.
	for i := vectorQuantize(codes[:len(values)], values, scale); i < len(values); i++ {
		code := int32(float32(values[i]/scale+rounder) - rounder)
		codes[i] = byte(max(-maxInt8Code, min(code, maxInt8Code)))
	}
}

func addQuantized(sum []float32, codes []byte, scale float32) {
	for i := vectorAddQuantized(sum, codes[:len(sum)], scale); i < len(sum); i++ {
		sum[i] += float32(float32(int8(codes[i])) * scale)
	}
}

// ditherStep says how to round: value/scale*top is a position among the levels, and element i's noise is a hash
// of counter+i and key.
type ditherStep struct {
	scale, top   float32
	counter, key uint32
}

// dither rounds each magnitude up or down to a level, at random and without bias. Linear level n stands for the
// position n, and natural level n > 0 for 2^(n-1). Levels are floats so that mark can find those above zero.
func dither(levels, values []float32, step ditherStep, natural bool) {
	for i := vectorDither(levels[:len(values)], values, step, natural); i < len(values); i++ {
		position := float32(math.Float32frombits(magnitudeBits(values[i])) / step.scale * step.top)
		level := int32(position)
		excess := position - float32(level)
		if natural && level > 0 {
			bits := math.Float32bits(position)
			level = int32(bits>>fractionBits) - (exponentBias - 1)
			excess = math.Float32frombits(bits&(1<<fractionBits-1)|exponentBias<<fractionBits) - 1
		}
		if noise(step.counter+uint32(i), step.key) < excess {
			level++
		}
		levels[i] = float32(level)
	}
}
