package protocol

import (
	"math"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// Requests that read and write what a shard stores, outside any round. Each takes its turn among the shard's updates.

// Plane is one of the arrays that servers keep for a key.
type Plane int

// The planes of a State have the key's shape, but for row-wise state. The optimizer's slots follow FirstSlotPlane.
const (
	ValuePlane Plane = iota
	MasterPlane
	FirstSlotPlane
	StatePlanes = FirstSlotPlane + optim.MaxSlots
)

// ResidualPlane is what compressing a dense key's sums has left over. IDPlane has the ids of the rows in a delta.
const (
	ResidualPlane = StatePlanes + iota
	IDPlane
)

// IsSlot reports whether the plane is optimizer state.
func (p Plane) IsSlot() bool { return p >= FirstSlotPlane && p < StatePlanes }

// Valid reports whether the State of a key of the given type can have the plane.
func (p Plane) Valid(key tensor.DType) bool {
	return p < StatePlanes && (p != MasterPlane || key.IsHalf())
}

// DType is the element type of a dense key's plane.
func (p Plane) DType(key tensor.DType) tensor.DType {
	if p == ValuePlane {
		return key
	}
	return key.Accumulator()
}

// Describe asks for a shard's State.
type Describe struct{}

func (*Describe) code(*codec) {}

// State says what a shard keeps.
type State struct {
	// Class is that of the optimizer that made the slots, and Steps counts its updates.
	Class  string
	Steps  uint64
	Planes []Plane
	// Table is nil for a dense key. It has the first values that are in force, which may no longer be the layout's.
	Table *table.Spec
	Stats table.Stats
}

func (m *State) code(c *codec) {
	c.text(&m.Class)
	number(c, &m.Steps)
	var present uint8
	for _, plane := range m.Planes {
		present |= 1 << plane
	}
	number(c, &present)
	form := Form{Spec: tensor.Spec{DType: tensor.Float32}, Table: m.Table}
	c.form(&form)
	for _, count := range []*int64{&m.Stats.Rows, &m.Stats.Candidates, &m.Stats.Evicted, &m.Stats.Bytes, &m.Stats.Fetched, &m.Stats.Stalls} {
		number(c, count)
	}
	if !c.reading {
		return
	}
	m.Table = form.Table
	m.Planes = nil
	for plane := range StatePlanes {
		if present&(1<<plane) != 0 {
			m.Planes = append(m.Planes, plane)
		}
	}
}

// Reset gives a shard the class and steps of State. A dense key keeps only its value. A table loses its rows,
// and gets State's slots.
type Reset struct {
	State State
	// Loading hides the shard from readers until Loaded.
	Loading bool
}

func (m *Reset) code(c *codec) {
	m.State.code(c)
	c.flag(&m.Loading)
}

// Loaded tells a shard that every key of a checkpoint is in place.
type Loaded struct{}

func (*Loaded) code(*codec) {}

// Export asks for a chunk of a plane, at a size of Bytes. The reply is Done, in which no data stands for zeros.
type Export struct {
	Plane        Plane
	Chunk, Bytes int
}

func (m *Export) code(c *codec) {
	number(c, &m.Plane)
	number(c, &m.Chunk)
	number(c, &m.Bytes)
}

// Import replaces a chunk of a plane.
type Import struct {
	Plane Plane
	Chunk int
	Data  []byte
}

func (m *Import) code(c *codec) {
	number(c, &m.Plane)
	number(c, &m.Chunk)
	c.data(&m.Data)
}

// DescribeResidual asks for a chunk's Residual.
type DescribeResidual struct{ Chunk int }

func (m *DescribeResidual) code(c *codec) { number(c, &m.Chunk) }

// Residual says which codec last compressed a chunk's sum, at what learning rate, and whether that left anything over.
type Residual struct {
	Codec   string
	Rate    float64
	Present bool
}

func (m *Residual) code(c *codec) {
	c.text(&m.Codec)
	// A rate is never negative, so its bits fit a number.
	bits := math.Float64bits(m.Rate) & math.MaxInt64
	number(c, &bits)
	m.Rate = math.Float64frombits(bits)
	c.flag(&m.Present)
}

// SetResidual replaces a chunk's residual. No data stands for zeros.
type SetResidual struct {
	Chunk    int
	Residual Residual
	Data     []byte
}

func (m *SetResidual) code(c *codec) {
	number(c, &m.Chunk)
	m.Residual.code(c)
	c.data(&m.Data)
}

// DropResiduals frees a shard's residuals.
type DropResiduals struct{}

func (*DropResiduals) code(*codec) {}

// UndoResiduals takes the last round out of a shard's residuals.
type UndoResiduals struct{}

func (*UndoResiduals) code(*codec) {}

// Page is a piece of a snapshot. Or it is some of a table's rows, and the Cursor that follows them. It is empty after the last entry.
// More says that another Page follows in reply to the same request.
type Page struct {
	Cursor int
	More   bool
	Data   []byte
}

func (m *Page) code(c *codec) {
	number(c, &m.Cursor)
	c.flag(&m.More)
	c.data(&m.Data)
}

// ImportHeadBytes is an entry's id and age, as little-endian int64s.
const ImportHeadBytes = 16

// ImportTable adds saved entries to a table. Data has each row's weights and slots, or each candidate's count as an int64.
type ImportTable struct {
	Candidates  bool
	Heads, Data []byte
	// DType is that of the weights in Data, which need not be the table's.
	DType table.Precision
}

func (m *ImportTable) code(c *codec) {
	c.flag(&m.Candidates)
	number(c, &m.DType)
	if m.DType > table.BFloat16 {
		c.check(wire.Malformed("saved rows are of an unknown type"))
	}
	c.bytes(&m.Heads)
	c.data(&m.Data)
}

// ImportEnd follows a table's last ImportTable.
type ImportEnd struct{}

func (*ImportEnd) code(*codec) {}

// Initialize gives a table the first values of Table.
type Initialize struct{ Table *table.Spec }

func (m *Initialize) code(c *codec) {
	form := Form{Table: m.Table}
	c.form(&form)
	m.Table = form.Table
	if m.Table == nil {
		c.check(wire.Malformed("first values came without their table"))
	}
}
