package compress

import (
	"encoding/binary"
	"math"

	"github.com/gradwire/gradwire/core/wire"
)

// anyFinite is embedded by codecs that take every finite value.
type anyFinite struct{}

func (anyFinite) limit() float32 { return math.MaxFloat32 }

// twoBit is MXNet's 2bit. A payload is a bitmap of the elements that are +threshold, and then one of those that are
// -threshold. The rest are zero.
type twoBit struct {
	anyFinite
	threshold float32
}

func (twoBit) maxBytes(elements int, _ Chunk) int { return 2 * bitmapBytes(elements) }

func (c twoBit) encode(dst []byte, values []float32, _ Chunk) int {
	half := bitmapBytes(len(values))
	mark(dst, values, asIs, c.threshold)
	mark(dst[half:], values, negated, c.threshold)
	return 2 * half
}

func (c twoBit) add(sum []float32, payload []byte, sign float32) error {
	half := bitmapBytes(len(sum))
	if err := checkLength(payload, 2*half); err != nil {
		return err
	}
	positive, negative := payload[:half], payload[half:]
	if intersect(positive, negative) {
		return wire.Malformed("an element of a 2bit chunk has both signs")
	}
	if err := addBitmap(sum, positive, 0, sign*c.threshold); err != nil {
		return err
	}
	return addBitmap(sum, negative, 0, -sign*c.threshold)
}

func intersect(a, b []byte) bool {
	var shared uint64
	for ; len(a) >= 8 && len(b) >= 8; a, b = a[8:], b[8:] {
		shared |= binary.LittleEndian.Uint64(a) & binary.LittleEndian.Uint64(b)
	}
	for i := range a {
		shared |= uint64(a[i] & b[i])
	}
	return shared != 0
}

// oneBit is MXNet's 1bit. A payload is a bitmap of the elements above the threshold, which are 1. The rest are -1.
type oneBit struct {
	anyFinite
	threshold float32
}

func (oneBit) maxBytes(elements int, _ Chunk) int { return bitmapBytes(elements) }

func (c oneBit) encode(dst []byte, values []float32, _ Chunk) int {
	mark(dst, values, asIs, math.Nextafter32(c.threshold, float32(math.Inf(1))))
	return bitmapBytes(len(values))
}

func (oneBit) add(sum []float32, payload []byte, sign float32) error {
	return addBitmap(sum, payload, -sign, sign)
}

// scaledSign is BytePS's onebit. A payload is a scale, and a bitmap of the elements that are not negative.
type scaledSign struct {
	anyFinite
	scaling bool // The scale is the mean magnitude, and otherwise 1.
}

func (scaledSign) maxBytes(elements int, _ Chunk) int { return floatBytes + bitmapBytes(elements) }

func (c scaledSign) encode(dst []byte, values []float32, at Chunk) int {
	scale := float32(1)
	if c.scaling {
		magnitudes, _ := norms(values)
		scale = float32(magnitudes / float64(len(values)))
	}
	putFloat(dst, scale)
	mark(dst[floatBytes:], values, asIs, 0)
	return c.maxBytes(len(values), at)
}

func (c scaledSign) add(sum []float32, payload []byte, sign float32) error {
	if err := checkLength(payload, c.maxBytes(len(sum), Chunk{})); err != nil {
		return err
	}
	scale, err := readScale(payload)
	if err != nil {
		return err
	}
	return addBitmap(sum, payload[floatBytes:], -sign*scale, sign*scale)
}

// addBitmap is addMarked for a bitmap from a peer.
func addBitmap(sum []float32, bitmap []byte, unmarked, marked float32) error {
	if err := checkLength(bitmap, bitmapBytes(len(sum))); err != nil {
		return err
	}
	if used := len(sum) % 8; used != 0 && bitmap[len(bitmap)-1]>>used != 0 {
		return wire.Malformed("a compressed chunk marks an element beyond its %d", len(sum))
	}
	addMarked(sum, bitmap, unmarked, marked)
	return nil
}
