package snapshot

import (
	"encoding/binary"
	"io"
	"slices"

	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/checkpoint"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

var tablePlanes = map[string]protocol.Plane{
	checkpoint.IDs: protocol.IDPlane, checkpoint.Ages: protocol.AgePlane, checkpoint.CandidateIDs: protocol.CandidateIDPlane,
	checkpoint.CandidateCounts: protocol.CandidateCountPlane, checkpoint.CandidateAges: protocol.CandidateAgePlane,
}

// readTable scans one part after another. Nothing pushes meanwhile, so every plane comes in the same order.
func (s *Stream) readTable(key *protocol.Layout, name, class string, out io.Writer) error {
	plane, found := tablePlanes[name]
	if !found {
		plane = PlaneNamed(name, class)
	}
	for part := range key.Parts {
		next := protocol.ExportTable{Plane: plane, Class: class}
		for ended := false; !ended; {
			s.resize(0)
			err := Ask(s.Servers, key, []Request{{part, new(next)}}, func(_ int, page *protocol.Page) error {
				next.Cursor = page.Cursor
				ended = len(page.Data) == 0
				s.batch = append(s.batch, page.Data...)
				return nil
			})
			if err == nil {
				_, err = out.Write(s.batch)
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// column is a saved plane that has the same number of bytes for each entry.
type column struct {
	plane *checkpoint.Plane
	bytes int
	batch []byte
}

func (c *column) at(entry int) []byte { return c.batch[entry*c.bytes:][:c.bytes] }

// WriteTable replaces all that the servers hold of a table, with the checkpoint's key at index.
func (s *Stream) WriteTable(key *protocol.Layout, reader *checkpoint.Reader, index int) error {
	saved, rowBytes := &reader.Contents.Keys[index], 4*key.Width()
	read := func(plane string, bytes int) *column { return &column{plane: reader.Plane(index, plane), bytes: bytes} }
	rows := []*column{read(checkpoint.IDs, 8), read(checkpoint.Ages, 8), read(checkpoint.Value, rowBytes)}
	state, slotBytes := protocol.State{Class: saved.StateClass, Steps: saved.Steps}, rowBytes
	if optim.RowWise(saved.StateClass) {
		slotBytes = 4
	}
	for _, slot := range optim.SlotNames(saved.StateClass) {
		if slices.Contains(saved.Planes, slot) {
			rows = append(rows, read(slot, slotBytes))
			state.Planes = append(state.Planes, PlaneNamed(slot, saved.StateClass))
		}
	}
	candidates := []*column{read(checkpoint.CandidateIDs, 8), read(checkpoint.CandidateAges, 8), read(checkpoint.CandidateCounts, 8)}

	begin := slices.Concat(ToEveryPart(key, &protocol.Reset{State: state}), ToEveryPart(key, &protocol.Initialize{Table: &saved.Table.Options}))
	if err := s.Servers.Tell(key, begin); err != nil {
		return err
	}
	if err := s.importEntries(key, false, int(saved.Table.Rows), rows); err != nil {
		return err
	}
	if err := s.importEntries(key, true, int(saved.Table.Candidates), candidates); err != nil {
		return err
	}
	return Ask[*protocol.Done](s.Servers, key, ToEveryPart(key, new(protocol.ImportEnd)), nil)
}

// importEntries sends rows or candidates to their parts. The first two columns are their ids and ages.
func (s *Stream) importEntries(key *protocol.Layout, candidates bool, count int, columns []*column) error {
	bodyBytes := 0
	for _, c := range columns[2:] {
		bodyBytes += c.bytes
	}
	byPart := make([]protocol.ImportTable, len(key.Parts))
	for count > 0 {
		entries := min(count, batchBytes/2/(protocol.ImportHeadBytes+bodyBytes))
		count -= entries
		if err := deal(key, columns, entries, byPart); err != nil {
			return err
		}
		// This takes its turn behind the batch before, which the servers stored while this one was read.
		if _, err := s.Describe(key); err != nil {
			return err
		}
		if err := s.Servers.Tell(key, cut(byPart, candidates, bodyBytes)); err != nil {
			return err
		}
	}
	return nil
}

// deal reads the next entries, and gives each to its part.
func deal(key *protocol.Layout, columns []*column, entries int, byPart []protocol.ImportTable) error {
	for _, c := range columns {
		c.batch = slices.Grow(c.batch[:0], entries*c.bytes)[:entries*c.bytes]
		if err := c.plane.Next(c.batch); err != nil {
			return err
		}
	}
	for part := range byPart {
		byPart[part].Heads = byPart[part].Heads[:0]
		byPart[part].Data = byPart[part].Data[:0]
	}
	for entry := range entries {
		id, age := columns[0].at(entry), columns[1].at(entry)
		to := &byPart[key.PartOfRow(int64(binary.LittleEndian.Uint64(id)))]
		to.Heads = append(append(to.Heads, id...), age...)
		for _, c := range columns[2:] {
			to.Data = append(to.Data, c.at(entry)...)
		}
	}
	return nil
}

// cut makes requests that each fit a frame.
func cut(byPart []protocol.ImportTable, candidates bool, bodyBytes int) (requests []Request) {
	const headBytes = protocol.ImportHeadBytes
	most := min(wire.MaxMetaBytes/headBytes-1, wire.MaxPayloadBytes/bodyBytes)
	for part, all := range byPart {
		for first, entries := 0, len(all.Heads)/headBytes; first < entries; first += most {
			end := min(first+most, entries)
			requests = append(requests, Request{part, &protocol.ImportTable{
				Candidates: candidates, Heads: all.Heads[first*headBytes : end*headBytes], Data: all.Data[first*bodyBytes : end*bodyBytes],
			}})
		}
	}
	return requests
}
