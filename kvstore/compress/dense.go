package compress

import (
	"bytes"
	"math"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/wire"
)

// half is fp16 and bf16. A payload is the elements, rounded to nearest even.
type half struct{ dtype tensor.DType }

// limit is the last float32 that does not round to infinity.
func (c half) limit() float32 {
	if c.dtype == tensor.Float16 {
		return math.Nextafter32(65520, 0)
	}
	return math.Float32frombits(0x7f7f7fff)
}

func (half) maxBytes(elements int, _ Chunk) int { return 2 * elements }

func (c half) encode(dst []byte, values []float32, _ Chunk) int {
	reduce.Narrow(c.dtype, dst[:2*len(values)], tensor.BytesOf(values))
	return 2 * len(values)
}

func (c half) add(sum []float32, payload []byte, sign float32) error {
	if err := checkLength(payload, 2*len(sum)); err != nil {
		return err
	}
	if sign < 0 { // a - b is -(-a + b), exactly.
		negate(sum)
		defer negate(sum)
	}
	reduce.Accumulate(c.dtype, tensor.BytesOf(sum), payload)
	return nil
}

const (
	maxInt8Code = 127
	minBlock    = 8
)

// blockInt8 is int8. A payload is a scale for each block, its largest magnitude over 127, and then a signed byte
// for each element.
type blockInt8 struct{ block int }

// limit leaves room for 127 times a scale that was rounded up.
func (blockInt8) limit() float32 { return math.MaxFloat32 * (1 - 0x1p-20) }

func (c blockInt8) scaleBytes(elements int) int {
	return (elements + c.block - 1) / c.block * floatBytes
}

func (c blockInt8) maxBytes(elements int, _ Chunk) int { return c.scaleBytes(elements) + elements }

func (c blockInt8) encode(dst []byte, values []float32, at Chunk) int {
	scales, codes := dst, dst[c.scaleBytes(len(values)):]
	for first := 0; first < len(values); first, scales = first+c.block, scales[floatBytes:] {
		end := min(first+c.block, len(values))
		scale := largestMagnitude(values[first:end]) / maxInt8Code
		putFloat(scales, scale)
		if scale == 0 {
			clear(codes[first:end])
		} else {
			quantize(codes[first:end], values[first:end], scale)
		}
	}
	return c.maxBytes(len(values), at)
}

func (c blockInt8) add(sum []float32, payload []byte, sign float32) error {
	if err := checkLength(payload, c.maxBytes(len(sum), Chunk{})); err != nil {
		return err
	}
	scales, codes := payload, payload[c.scaleBytes(len(sum)):]
	if bytes.IndexByte(codes, maxInt8Code+1) >= 0 {
		return wire.Malformed("an int8 chunk has the code -128")
	}
	for first := 0; first < len(sum); first, scales = first+c.block, scales[floatBytes:] {
		scale, err := readScale(scales)
		if err != nil {
			return err
		}
		addQuantized(sum[first:min(first+c.block, len(sum))], codes[first:], sign*scale)
	}
	return nil
}
