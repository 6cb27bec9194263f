package server

import (
	"encoding/binary"
	"math"

	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/table"
)

// handleTableState acts at once, since a table's updates are never queued.
func (s *shard) handleTableState(sender int, frame *wire.Frame) error {
	switch frame.Kind {
	case protocol.Describe:
		s.group.reply(sender, frame.Header, s.describeTable().Append(nil), nil)
		return nil
	case protocol.Export:
		return s.exportTable(sender, frame)
	case protocol.Reset:
		return s.resetTable(frame.Meta)
	}
	switch frame.Flags {
	case protocol.ImportRows:
		widths := s.table.State().Widths
		return s.importEntries(frame, 4*(s.layout.Table.Dim+widths[0]+widths[1]+widths[2]), s.restoreRow)
	case protocol.ImportCandidates:
		return s.importEntries(frame, 8, s.restoreCandidate)
	case protocol.ImportEnd:
		s.table.Restored()
		return nil
	}
	return wire.Malformed("table %s has no import of kind %d", s.name, frame.Flags)
}

func (s *shard) describeTable() protocol.TableState {
	held := s.table.State()
	state := protocol.State{Class: held.Class, Steps: s.table.Steps, Planes: []protocol.Plane{protocol.ValuePlane}}
	for slot, width := range held.Widths {
		if width > 0 {
			state.Planes = append(state.Planes, protocol.FirstSlotPlane+protocol.Plane(slot))
		}
	}
	return protocol.TableState{State: state, Stats: s.table.Stats()}
}

// slotWidth is the floats that a class keeps in one slot for each of a table's rows.
func (s *shard) slotWidth(class string) int {
	if optim.RowWise(class) {
		return 1
	}
	return s.layout.Table.Dim
}

// A pager appends at most a payload of one plane, from a cursor, and returns the next cursor.
type pager func(page []byte, cursor int) ([]byte, int)

func (s *shard) exportTable(to int, frame *wire.Frame) error {
	reader := wire.Read(frame.Meta)
	cursor, class := reader.Int(math.MaxInt32), reader.Text()
	next := s.pagerOf(protocol.Plane(frame.Flags), class)
	if next == nil || reader.Err() != nil {
		return wire.Malformed("table %s cannot export plane %d", s.name, frame.Flags)
	}
	scratch, err := s.pool().Get(wire.MaxPayloadBytes)
	if err != nil {
		s.fail(err)
		return nil
	}
	defer scratch.Release()
	for range protocol.ExportReplies {
		var page []byte
		page, cursor = next(scratch.Data[:0], cursor)
		s.group.reply(to, frame.Header, wire.Fields(nil).Int(cursor), page)
	}
	return nil
}

// pagerOf is nil for a plane that no table has.
func (s *shard) pagerOf(plane protocol.Plane, class string) pager {
	t := s.table
	switch plane {
	case protocol.ValuePlane:
		return floatPager(t, s.layout.Table.Dim, t.Weights)
	case protocol.IDPlane:
		return numberPager(t.Scan, t.ID)
	case protocol.AgePlane:
		return numberPager(t.Scan, t.Age)
	case protocol.CandidateIDPlane:
		return numberPager(t.ScanCandidates, func(c table.Candidate) int64 { return c.ID })
	case protocol.CandidateCountPlane:
		return numberPager(t.ScanCandidates, func(c table.Candidate) int64 { return c.Count })
	case protocol.CandidateAgePlane:
		return numberPager(t.ScanCandidates, func(c table.Candidate) int64 { return c.Age })
	}
	which, width := int(plane-protocol.FirstSlotPlane), s.slotWidth(class)
	if which < 0 || which >= optim.MaxSlots {
		return nil
	}
	if held := t.State(); held.Class != class || held.Widths[which] != width {
		// Other servers have this state, but this one had no room for it.
		zeros := make([]float32, width)
		return floatPager(t, width, func(int32) []float32 { return zeros })
	}
	return floatPager(t, width, func(row int32) []float32 { return t.Slot(which, row) })
}

func floatPager(t *table.Table, width int, floats func(row int32) []float32) pager {
	return newPager(t.Scan, 4*width, func(page []byte, row int32) []byte { return append(page, tensor.BytesOf(floats(row))...) })
}

func numberPager[T any](scan func(int, []T) (int, int), number func(T) int64) pager {
	return newPager(scan, 8, func(page []byte, found T) []byte {
		return binary.LittleEndian.AppendUint64(page, uint64(number(found)))
	})
}

func newPager[T any](scan func(int, []T) (int, int), entryBytes int, appendEntry func([]byte, T) []byte) pager {
	entries := make([]T, wire.MaxPayloadBytes/entryBytes)
	return func(page []byte, cursor int) ([]byte, int) {
		filled, next := scan(cursor, entries)
		for _, found := range entries[:filled] {
			page = appendEntry(page, found)
		}
		return page, next
	}
}

// resetTable frees the old rows first, so that a load never holds two tables' memory.
func (s *shard) resetTable(meta []byte) error {
	reader := wire.Read(meta)
	saved := protocol.ReadState(&reader)
	if err := reader.Err(); err != nil {
		return err
	}
	state := table.State{Class: saved.Class}
	for _, plane := range saved.Planes {
		if plane >= protocol.FirstSlotPlane {
			state.Widths[plane-protocol.FirstSlotPlane] = s.slotWidth(saved.Class)
		}
	}
	s.table.Free()
	if err := s.table.SetState(state); err != nil {
		s.fail(err)
	}
	s.table.Steps = saved.Steps
	return nil
}

func (s *shard) importEntries(frame *wire.Frame, bodyBytes int, restore func(id, age int64, body []byte) error) error {
	count := len(frame.Meta) / protocol.ImportHeadBytes
	if len(frame.Meta) != count*protocol.ImportHeadBytes || len(frame.Payload) != count*bodyBytes {
		return wire.Malformed("an import of table %s does not hold whole entries", s.name)
	}
	for i := range count {
		head := frame.Meta[i*protocol.ImportHeadBytes:]
		if err := restore(readInt64(head), readInt64(head[8:]), frame.Payload[i*bodyBytes:][:bodyBytes]); err != nil {
			s.fail(err)
			break
		}
	}
	return nil
}

func readInt64(data []byte) int64 { return int64(binary.LittleEndian.Uint64(data)) }

func (s *shard) restoreRow(id, age int64, body []byte) error {
	row, err := s.table.Restore(id, age)
	if err != nil {
		return err
	}
	body = body[copy(tensor.BytesOf(s.table.Weights(row)), body):]
	for which, width := range s.table.State().Widths {
		if width > 0 {
			body = body[copy(tensor.BytesOf(s.table.Slot(which, row)), body):]
		}
	}
	return nil
}

// restoreCandidate fits a count to this table's admit_after, which may differ from the saved one.
func (s *shard) restoreCandidate(id, age int64, body []byte) error {
	needed := s.layout.Table.AdmitAfter
	if needed <= 1 {
		return nil
	}
	return s.table.RestoreCandidate(table.Candidate{ID: id, Count: min(readInt64(body), needed), Age: age})
}
