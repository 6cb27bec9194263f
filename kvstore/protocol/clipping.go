package protocol

import "math"

// Messages that clip a round of many keys by its global norm. Each part holds its summed gradient, a member adds up
// the parts' squares, and every part then steps on its gradient times the factor that this norm gives.

// Skip goes in place of a push, from a member that has no gradient of the key for a norm. A round that all skip changes nothing.
type Skip struct{ Round Round }

func (m *Skip) code(c *codec) { c.round(&m.Round) }

// Measure asks a part about a round, once that has closed there. The reply is Measured.
type Measure struct{ Round Round }

func (m *Measure) code(c *codec) { c.round(&m.Round) }

// Stage is how far a part has got with the round that it is asked about.
type Stage uint8

// The stages.
const (
	Empty   Stage = iota // it has nothing to clip before Round
	Waiting              // it waits for the norm, and Value is its sum of squares
	Clipped              // Value is the norm, which another member has brought
	Passed               // it has clipped a later one, which Round follows, so every part is done with this
)

// Measured answers Measure.
type Measured struct {
	Stage Stage
	Round Round
	Value float64
}

func (m *Measured) code(c *codec) {
	number(c, &m.Stage)
	c.round(&m.Round)
	c.magnitude(&m.Value)
}

// Clip brings a round's norm. The reply is Done, once no epoch can need it again.
type Clip struct {
	Round Round
	Norm  float64
}

func (m *Clip) code(c *codec) {
	c.round(&m.Round)
	c.magnitude(&m.Norm)
}

// Clipping says that the round before Next was clipped by Norm. The zero value says nothing.
type Clipping struct {
	Next Round
	Norm float64
}

func (c *codec) clipping(clipping *Clipping) {
	c.round(&clipping.Next)
	c.magnitude(&clipping.Norm)
}

// magnitude codes a float that is not negative, or is NaN.
func (c *codec) magnitude(value *float64) {
	bits := math.Float64bits(math.Abs(*value))
	number(c, &bits)
	*value = math.Float64frombits(bits)
}
