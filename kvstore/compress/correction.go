package compress

import "math"

// momentumFloor is the magnitude below which momentum becomes zero. Where the gradient stays zero, momentum would
// otherwise settle on a subnormal number, which many CPUs multiply a hundred times more slowly.
const momentumFloor = 0x1p-120

// A correction is a chunk's gradient with what is added to it before it is encoded:
//
//	momentum = mu*momentum + value
//	result   = (value + mu*momentum) + carry*residual
type correction struct {
	values, residual, momentum []float32
	mu, carry                  float32
}

// requireLengths stands in for the bounds checks that assembly lacks.
func (c *correction) requireLengths() {
	elements := len(c.values)
	if elements > maxElements || c.residual != nil && len(c.residual) != elements ||
		c.momentum != nil && len(c.momentum) != elements {
		panic("compress: the chunk is too long, or its state differs from it in length")
	}
}

func (c *correction) at(i int) (result, momentum float32) {
	result = c.values[i]
	if c.momentum != nil {
		momentum = float32(c.mu*c.momentum[i]) + result
		if magnitudeBits(momentum) < math.Float32bits(momentumFloor) {
			momentum = 0
		}
		result += float32(c.mu * momentum)
	}
	if c.residual != nil {
		result += float32(c.carry * c.residual[i])
	}
	return result, momentum
}

// peakBits is the largest magnitudeBits of the results. It writes nothing.
func (c *correction) peakBits() uint32 {
	peak, done := vectorPeak(c)
	for i := done; i < len(c.values); i++ {
		result, _ := c.at(i)
		peak = max(peak, magnitudeBits(result))
	}
	return peak
}

// apply advances the momentum and returns the results, which replace the residual, or else the values.
func (c *correction) apply() []float32 {
	results := c.residual
	if results == nil {
		results = c.values
		if c.momentum == nil {
			return results
		}
	}
	for i := vectorCorrect(results, c); i < len(results); i++ {
		result, momentum := c.at(i)
		results[i] = result
		if c.momentum != nil {
			c.momentum[i] = momentum
		}
	}
	return results
}

// flush leaves the results in values and zeros in the residual. It changes nothing if a result is not finite.
func (c *correction) flush() {
	if c.peakBits() > math.Float32bits(math.MaxFloat32) {
		return
	}
	copy(c.values, c.apply())
	clear(c.residual)
}
