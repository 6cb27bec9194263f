package protocol

import (
	"math"
	"slices"
	"sort"
	"strings"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// Messages that make and drop keys. The directory is the owner of DirectoryPartition.

// DirectoryPartition holds the names and layouts of a group's keys.
const DirectoryPartition = 0

// MaxKeys bounds a store's keys, those behind all-reduces included. Only a test changes it.
var MaxKeys = 1 << 24

// ReductionPrefix begins the name of a key that stands behind an all-reduce. No user's key is written so.
const ReductionPrefix = "allreduce "

// Form is what a key holds.
type Form struct {
	Spec tensor.Spec
	// Table is nil for a dense key.
	Table *table.Spec
}

// TableForm describes a table, which stands behind an empty dense key of its width.
func TableForm(of table.Spec) Form {
	return Form{tensor.Spec{DType: tensor.Float32, Shape: []int64{0, int64(of.Dim)}}, &of}
}

// HasRows reports whether the key can be pushed and pulled by rows.
func (f Form) HasRows() bool {
	shape := f.Spec.Shape
	return len(shape) == 2 && shape[1] >= 1 && shape[1] <= table.MaxWidth
}

// Width is the number of elements in a row.
func (f Form) Width() int {
	if shape := f.Spec.Shape; len(shape) > 1 {
		return max(1, int(shape[len(shape)-1]))
	}
	return 1
}

// Agrees reports whether two workers mean the same.
func (f Form) Agrees(other Form) bool {
	if f.Table != nil || other.Table != nil {
		return f.Table != nil && other.Table != nil && f.Table.Agrees(*other.Table)
	}
	return f.Spec.Equal(other.Spec)
}

func (f Form) String() string {
	if f.Table != nil {
		return f.Table.String()
	}
	return f.Spec.String()
}

// Append encodes the form.
func (f Form) Append(fields wire.Fields) wire.Fields {
	if f.Table != nil {
		return f.Table.Append(fields.Bool(true))
	}
	return fields.Bool(false).Spec(f.Spec)
}

// ReadForm undoes Append.
func ReadForm(reader *wire.Reader) (Form, error) {
	if !reader.Bool() {
		return Form{Spec: reader.Spec()}, reader.Err()
	}
	of, err := table.ReadSpec(reader)
	return TableForm(of), err
}

func (c *codec) form(form *Form) {
	if !c.reading {
		c.fields = form.Append(c.fields)
		return
	}
	var err error
	*form, err = ReadForm(&c.reader)
	c.check(err)
}

// Layout says where a key is. It never changes.
type Layout struct {
	// Name is the key as users write it, which tells 3 from "3".
	Name string
	ID   uint32
	Form
	Grid placement.Grid
	// Parts cover the chunks in order. The first is the key's coordinator.
	Parts []placement.Part
}

// IsReduction reports whether the key stands behind an all-reduce. Such a key has rounds in any type of store.
func (l *Layout) IsReduction() bool { return strings.HasPrefix(l.Name, ReductionPrefix) }

// PartIn returns the position in Parts of the one in a partition, or -1.
func (l *Layout) PartIn(partition int) int {
	return slices.IndexFunc(l.Parts, func(part placement.Part) bool { return part.Partition == partition })
}

// PartOfChunk returns a position in Parts.
func (l *Layout) PartOfChunk(chunk int) int {
	return sort.Search(len(l.Parts)-1, func(part int) bool { return chunk < l.Parts[part].End() })
}

// PartOfRow returns a position in Parts.
func (l *Layout) PartOfRow(id int64) int {
	switch {
	case len(l.Parts) == 1:
		return 0
	case l.Table != nil:
		return table.Home(id, len(l.Parts))
	}
	return l.PartOfChunk(int(id) * l.Width() / l.Grid.ChunkElements)
}

// MayRefuse reports whether one part of the key may have to refuse an update that the others could take.
func (l *Layout) MayRefuse() bool {
	return len(l.Parts) > 1 && l.Table != nil && (l.Table.Budgeted() && !l.Table.Evict || l.Table.Tiered())
}

// Staged reports whether a push counts only once every part has all of it. That matters where a store outlives a
// member that dies while it pushes. It also gives the parts of an asynchronous table one order in which to vote.
func (l *Layout) Staged(group *GroupSpec) bool { return group.Elastic || group.Async && l.MayRefuse() }

// Voted reports whether the parts of a replicated key prepare each update, and then decide on it together.
// Otherwise a member and a server that are lost at once could leave its push in some parts only.
func (l *Layout) Voted(group *GroupSpec) bool {
	return len(l.Parts) > 1 && l.Staged(group) || l.MayRefuse()
}

// layout puts the parts in the payload, since a large job has many.
func (c *codec) layout(field **Layout) {
	if c.reading {
		*field = new(Layout)
	}
	layout := *field
	c.text(&layout.Name)
	number(c, &layout.ID)
	c.form(&layout.Form)
	whole := layout.Grid.Chunks == 1
	c.flag(&whole)
	if c.reading {
		layout.Grid = placement.GridOf(layout.Spec, whole)
		c.check(layout.readParts(wire.Read(c.payload)))
		return
	}
	var parts wire.Fields
	for _, part := range layout.Parts {
		parts = parts.Int(part.Partition).Int(part.Chunks)
	}
	c.payload = parts
}

func (l *Layout) readParts(reader wire.Reader) error {
	end := 0
	for len(reader.Rest()) > 0 {
		part := placement.Part{Partition: reader.Int(math.MaxInt32), First: end, Chunks: reader.Int(l.Grid.Chunks)}
		if part.Chunks == 0 {
			return wire.Malformed("a part of key %s is empty", l.Name)
		}
		l.Parts = append(l.Parts, part)
		end = part.End()
	}
	if end == 0 || l.Table == nil && end != l.Grid.Chunks {
		return wire.Malformed("a layout does not cover key %s", l.Name)
	}
	return nil
}

// Declare tells the directory of a member's init. The answer is Placed.
type Declare struct {
	Name string
	Form Form
}

func (m *Declare) code(c *codec) {
	c.text(&m.Name)
	c.form(&m.Form)
}

// Placed gives a member a key's layout. The creator gets it first, and the others after its Commit.
type Placed struct {
	Layout  *Layout
	Creator bool
	// Progress is what the member gave in its Release of the key, if it has made one.
	Progress Progress
}

func (m *Placed) code(c *codec) {
	c.layout(&m.Layout)
	c.flag(&m.Creator)
	m.Progress.code(c)
}

// Progress is how far a member has got with a key. Other members may keep a key that it forgets, and go on counting.
type Progress struct {
	// Next is the round of its next push, and Pushes is the count that its codec's nonce comes from.
	Next   Round
	Pushes uint64
}

func (p *Progress) code(c *codec) {
	c.round(&p.Next)
	number(c, &p.Pushes)
}

// Create makes a shard. A Fill follows for each of its chunks.
type Create struct{ Layout *Layout }

func (m *Create) code(c *codec) { c.layout(&m.Layout) }

// Fill is the first value of a shard's next chunk, which is the Index-th of its part. No data stands for zeros.
type Fill struct {
	Index int
	// Loading is as in Reset.
	Loading bool
	Data    []byte
}

func (m *Fill) code(c *codec) {
	number(c, &m.Index)
	c.flag(&m.Loading)
	c.data(&m.Data)
}

// Commit tells the directory that every part has its first value.
type Commit struct {
	Name string
	ID   uint32
}

func (m *Commit) code(c *codec) {
	c.text(&m.Name)
	number(c, &m.ID)
}

// Release tells the directory that a member has forgotten a key.
type Release struct {
	Name     string
	Progress Progress
}

func (m *Release) code(c *codec) {
	c.text(&m.Name)
	m.Progress.code(c)
}

// Detach tells a shard that a member has forgotten its key, and will count its credit from zero again.
type Detach struct{}

func (*Detach) code(*codec) {}

// Drop, from the directory, frees a shard of a key that every member has released, or whose creator left it unfinished.
type Drop struct{}

func (*Drop) code(*codec) {}
