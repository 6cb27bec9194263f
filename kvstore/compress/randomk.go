package compress

import (
	"encoding/binary"

	"github.com/gradwire/gradwire/core/wire"
)

const (
	drawHeaderBytes = 8 + 4
	maxDraws        = (wire.MaxPayloadBytes - drawHeaderBytes) / floatBytes
)

// randomK keeps k places, drawn with replacement, and does not rescale them. A payload is the draws' seed and
// number, and then the value at each distinct place, in rising order.
//
// The seed leaves out the sender. So all workers send the same places, and their sum loses nothing on its way back.
type randomK struct {
	anyFinite
	k    quota
	seed uint64
}

func (c randomK) draws(elements int, at Chunk) int { return min(c.k.of(elements, at), maxDraws) }

func (c randomK) maxBytes(elements int, at Chunk) int {
	return drawHeaderBytes + floatBytes*c.draws(elements, at)
}

func (c randomK) encode(dst []byte, values []float32, at Chunk) int {
	seed, draws := derive(c.seed, at.Nonce, uint64(at.First)), c.draws(len(values), at)
	binary.LittleEndian.PutUint64(dst, seed)
	binary.LittleEndian.PutUint32(dst[8:], uint32(draws))
	var drawn places
	drawn.draw(generator(seed), draws, len(values))
	bytes := drawHeaderBytes
	for index := range drawn.all(len(values)) {
		putFloat(dst[bytes:], values[index])
		bytes += floatBytes
	}
	return bytes
}

func (randomK) add(sum []float32, payload []byte, sign float32) error {
	if len(payload) < drawHeaderBytes {
		return wire.Malformed("a randomk chunk has only %d bytes", len(payload))
	}
	draws := binary.LittleEndian.Uint32(payload[8:])
	if draws == 0 || draws > uint32(len(sum)) {
		return wire.Malformed("a randomk chunk of %d elements has %d draws", len(sum), draws)
	}
	var drawn places
	drawn.draw(generator(binary.LittleEndian.Uint64(payload)), int(draws), len(sum))
	if err := checkLength(payload, drawHeaderBytes+floatBytes*drawn.count(len(sum))); err != nil {
		return err
	}
	offset := drawHeaderBytes
	for index := range drawn.all(len(sum)) {
		sum[index] += float32(sign * readFloat(payload[offset:]))
		offset += floatBytes
	}
	return nil
}

func (p *places) draw(g generator, draws, elements int) {
	for range draws {
		p.add(int(g.next() >> 32 * uint64(elements) >> 32))
	}
}
