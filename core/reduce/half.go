package reduce

import "math"

// Bit patterns of float32 magnitudes.
const (
	float32Sign        = 1 << 31
	float32Infinity    = 0xff << 23
	float16MinNormal   = (127 - 14) << 23
	float16Overflow    = (127 + 16) << 23
	float16ExponentGap = (127 - 15) << 23 // the difference between the two formats' biases
)

const (
	float16Infinity = 0x7c00
	float16QuietNaN = 0x7e00
	bfloat16Quiet   = 0x0040
)

func fromFloat16(half uint16) float32 {
	magnitude := uint32(half & 0x7fff)
	bits := magnitude<<13 + float16ExponentGap
	if magnitude >= float16Infinity {
		bits |= float32Infinity
	} else if bits < float16MinNormal {
		bits = math.Float32bits(float32(magnitude) * 0x1p-24)
	}
	return math.Float32frombits(bits | uint32(half&0x8000)<<16)
}

func toFloat16(value float32) uint16 {
	bits := math.Float32bits(value)
	sign, magnitude := uint16(bits>>16)&0x8000, bits&^float32Sign
	switch {
	case magnitude > float32Infinity:
		return sign | float16QuietNaN
	case magnitude >= float16Overflow:
		return sign | float16Infinity
	case magnitude < float16MinNormal:
		// Just above 0.5, float32 has the spacing of float16's subnormals, so the addition does the rounding.
		return sign | uint16(math.Float32bits(math.Float32frombits(magnitude)+0.5))
	}
	return sign | shiftToNearestEven(magnitude-float16ExponentGap, 13)
}

func fromBFloat16(half uint16) float32 { return math.Float32frombits(uint32(half) << 16) }

func toBFloat16(value float32) uint16 {
	bits := math.Float32bits(value)
	if bits&^float32Sign > float32Infinity {
		// Rounding would turn a NaN whose payload is in the low half into infinity or zero.
		return uint16(bits>>16) | bfloat16Quiet
	}
	return shiftToNearestEven(bits, 16)
}

// shiftToNearestEven drops low bits. A carry out of the fraction raises the exponent, up to infinity, as it should.
func shiftToNearestEven(bits, dropped uint32) uint16 {
	return uint16((bits + 1<<(dropped-1) - 1 + bits>>dropped&1) >> dropped)
}
