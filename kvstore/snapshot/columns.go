package snapshot

import (
	"slices"

	"github.com/gradwire/gradwire/kvstore/checkpoint"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// planesOf names the columns of one of a saved key's lists, in the order in which a part gives and takes them.
func planesOf(saved *checkpoint.Key, list table.List) []string {
	switch {
	case list == table.Candidates:
		return []string{checkpoint.CandidateIDs, checkpoint.CandidateAges, checkpoint.CandidateCounts}
	case list == table.Removed:
		return []string{checkpoint.RemovedIDs}
	case saved.Table != nil:
		slots := slices.DeleteFunc(slices.Clone(optim.SlotNames(saved.StateClass)), func(slot string) bool { return !slices.Contains(saved.Planes, slot) })
		return append([]string{checkpoint.IDs, checkpoint.Ages, checkpoint.Value}, slots...)
	case saved.Delta != nil:
		return append([]string{checkpoint.IDs}, saved.Planes...)
	}
	return saved.Planes
}

// entryBytes is the size of one row, candidate or removed id in a plane that has any.
func entryBytes(saved *checkpoint.Key, plane string) int {
	spec := saved.PlaneSpec(plane)
	return spec.Bytes() / int(spec.Shape[0])
}

// nextRead asks for as much of the part's present list as a read may have.
func (c *copier) nextRead(p *part) read {
	layout, saved := c.Keys[p.key], &c.Contents.Keys[p.key]
	planes := planesOf(saved, p.list)
	// offset is where one of the part's entries begins in a plane.
	offset := func(plane string, entry int) int64 {
		return (p.before[p.list] + int64(entry)) * int64(entryBytes(saved, plane))
	}
	if saved.Table == nil && saved.Delta == nil {
		offset = func(plane string, chunk int) int64 {
			elements := min((layout.Parts[p.index].First+chunk)*layout.Grid.ChunkElements, layout.Grid.Elements)
			return int64(planeBytes(layout, PlaneNamed(plane, saved.StateClass), saved.StateClass, elements))
		}
	}
	each := int64(0)
	for _, plane := range planes {
		each += offset(plane, p.next+1) - offset(plane, p.next)
	}
	count := int(min(p.entries[p.list]-int64(p.next), readEntries, max(1, int64(ReadBytes)/each)))
	r := read{part: p, request: protocol.ReadSnapshot{
		Mark: c.Draft.Mark(), List: p.list, Delta: saved.Delta != nil, First: p.next, Count: count, Class: saved.StateClass,
	}}
	for _, plane := range planes {
		column := protocol.Column{Plane: PlaneNamed(plane, saved.StateClass), Bytes: int(offset(plane, p.next+count) - offset(plane, p.next))}
		if plane == checkpoint.IDs {
			column.Plane = protocol.IDPlane
		}
		extent := c.Draft.Extent(p.key, plane)
		extent.Offset += offset(plane, p.next)
		r.request.Columns, r.extents = append(r.request.Columns, column), append(r.extents, extent)
		r.bytes += column.Bytes
	}
	return r
}
