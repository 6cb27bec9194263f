package protocol

import "github.com/gradwire/gradwire/kvstore/storage/table"

// Messages of a save. Every copy of a part takes the snapshot, and the primary is read.

// HoldSnapshot has a part fix its state under the name Mark, and let go of any earlier snapshot. Since is an earlier Mark, or 0.
type HoldSnapshot struct{ Mark, Since uint64 }

func (m *HoldSnapshot) code(c *codec) {
	number(c, &m.Mark)
	number(c, &m.Since)
}

// ReleaseSnapshot frees a snapshot, if the part has it.
type ReleaseSnapshot struct{ Mark uint64 }

func (m *ReleaseSnapshot) code(c *codec) { number(c, &m.Mark) }

// DescribeSnapshot asks for Held. A part that lacks the snapshot answers with a SnapshotRead that is Lost.
type DescribeSnapshot struct{ Mark uint64 }

func (m *DescribeSnapshot) code(c *codec) { number(c, &m.Mark) }

// Held is a part as its snapshot has it. With HasDelta, Changes are all that it went through since the earlier mark.
type Held struct {
	State    State
	HasDelta bool
	Changes  table.Counts
}

func (m *Held) code(c *codec) {
	m.State.code(c)
	c.flag(&m.HasDelta)
	for list := range m.Changes.Entries {
		number(c, &m.Changes.Entries[list])
	}
	number(c, &m.Changes.Rounds)
}

// MaxSnapshotRead bounds the bytes of all the columns of one ReadSnapshot.
const MaxSnapshotRead = 8 << 20

// ReadSnapshot asks for Count entries from the position First, which counts within the part. A dense key's entries are its
// chunks, or in a delta its changed rows. A read may repeat the part's last, or skip ahead, and frees what lies before it.
//
// With a Folder, the server writes the columns to their files. Otherwise they come in Pages, end to end. A SnapshotRead follows.
type ReadSnapshot struct {
	Mark         uint64
	List         table.List
	Delta        bool
	First, Count int
	// Class is that of the optimizer whose slots are among the columns.
	Class   string
	Columns []Column
	// Folder is an absolute path, on the host whose boot ID is Machine.
	Folder, Machine string
}

// Column is one plane of the entries. The fields after Bytes matter only with a folder.
type Column struct {
	// Plane matters only for a dense key. A table's columns follow from the list.
	Plane Plane
	Bytes int
	// File is a name within the folder, and Identity is how the worker's host knows it.
	File, Identity string
	Offset         int64
}

func (m *ReadSnapshot) code(c *codec) {
	number(c, &m.Mark)
	number(c, &m.List)
	c.flag(&m.Delta)
	number(c, &m.First)
	number(c, &m.Count)
	c.text(&m.Class)
	list(c, &m.Columns, func(c *codec, column *Column) {
		number(c, &column.Plane)
		number(c, &column.Bytes)
		c.text(&column.File)
		c.text(&column.Identity)
		number(c, &column.Offset)
	})
	c.text(&m.Folder)
	c.text(&m.Machine)
}

// SnapshotRead ends the answer to a ReadSnapshot.
type SnapshotRead struct {
	// Lost says that this copy lacks the snapshot or its delta, since it was filled later.
	Lost    bool
	Failure error
	// Sums has the CRC-32C of each column, if the server wrote them all. If it could not, the worker asks for Pages instead.
	Sums []uint32
}

func (m *SnapshotRead) code(c *codec) {
	c.flag(&m.Lost)
	c.failure(&m.Failure)
	list(c, &m.Sums, number[uint32])
}
