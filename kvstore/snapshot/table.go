package snapshot

import (
	"encoding/binary"
	"io"
	"slices"

	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/checkpoint"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// column is a saved plane that has the same number of bytes for each entry.
type column struct {
	plane io.Reader
	bytes int
	batch []byte
}

func (c *column) at(entry int) []byte { return c.batch[entry*c.bytes:][:c.bytes] }

// WriteTable replaces all that the servers hold of a table, by playing its history in a checkpoint. A Loaded must follow.
func WriteTable(servers *Pipeline, key *protocol.Layout, history []checkpoint.Version) error {
	latest := history[len(history)-1]
	state := protocol.State{Class: latest.StateClass, Steps: latest.Steps}
	for _, slot := range latest.Planes[1:] {
		state.Planes = append(state.Planes, PlaneNamed(slot, latest.StateClass))
	}
	begin := slices.Concat(ToEveryPart(key, &protocol.Reset{State: state, Loading: true}), ToEveryPart(key, &protocol.Initialize{Table: &latest.Table.Options}))
	if err := servers.Tell(key, begin); err != nil {
		return err
	}
	for i, version := range history {
		t := tableImport{servers: servers, key: key, from: version, byPart: make([]protocol.ImportTable, len(key.Parts))}
		for _, later := range history[i+1:] {
			t.older += later.Delta.Rounds
		}
		rows, candidates, removed := version.Entries()
		// An id that was removed may have come back.
		err := t.importList(table.Removed, int(removed))
		if err == nil {
			err = t.importList(table.Rows, int(rows))
		}
		if err == nil {
			err = t.importList(table.Candidates, int(candidates))
		}
		if err != nil {
			return err
		}
	}
	return servers.Tell(key, ToEveryPart(key, new(protocol.ImportEnd)))
}

// tableImport sends one save's entries of a table to their parts.
type tableImport struct {
	servers *Pipeline
	key     *protocol.Layout
	from    checkpoint.Version
	older   int64 // rounds that later saves add to each age
	byPart  []protocol.ImportTable
}

func (t *tableImport) importList(list table.List, count int) error {
	if count == 0 {
		return nil
	}
	var columns []*column
	bytes := 0
	for _, plane := range planesOf(t.from.Key, list) {
		columns = append(columns, &column{plane: t.from.Plane(plane), bytes: entryBytes(t.from.Key, plane)})
		bytes += columns[len(columns)-1].bytes
	}
	for count > 0 {
		entries := min(count, batchBytes/4/bytes)
		count -= entries
		for _, c := range columns {
			c.batch = slices.Grow(c.batch[:0], entries*c.bytes)[:entries*c.bytes]
			if _, err := io.ReadFull(c.plane, c.batch); err != nil {
				return err
			}
		}
		var requests []Request
		if t.from.Delta != nil {
			requests = t.deletions(columns[0], entries)
		}
		if list != table.Removed {
			t.deal(columns, entries)
			requests = append(requests, cut(t.byPart, list == table.Candidates, bytes-protocol.ImportHeadBytes)...)
		}
		if err := t.servers.Tell(t.key, requests); err != nil {
			return err
		}
	}
	return nil
}

func (t *tableImport) partOf(id []byte) int {
	return t.key.PartOfRow(int64(binary.LittleEndian.Uint64(id)))
}

// deletions drops what earlier saves have of some ids.
func (t *tableImport) deletions(ids *column, entries int) (requests []Request) {
	byPart := make([][]byte, len(t.key.Parts))
	for entry := range entries {
		part := t.partOf(ids.at(entry))
		byPart[part] = append(byPart[part], ids.at(entry)...)
	}
	for part, all := range byPart {
		for data := range slices.Chunk(all, protocol.IDFormat.Bytes(protocol.IDFormat.PerFrame())) {
			requests = append(requests, Request{part, &protocol.DeleteRows{Data: data}})
		}
	}
	return requests
}

// deal gives each entry to its part. The first two columns are the ids and the ages.
func (t *tableImport) deal(columns []*column, entries int) {
	for part := range t.byPart {
		t.byPart[part].DType = t.from.Table.Options.DType
		t.byPart[part].Heads = t.byPart[part].Heads[:0]
		t.byPart[part].Data = t.byPart[part].Data[:0]
	}
	for entry := range entries {
		id, age := columns[0].at(entry), binary.LittleEndian.Uint64(columns[1].at(entry))
		to := &t.byPart[t.partOf(id)]
		to.Heads = binary.LittleEndian.AppendUint64(append(to.Heads, id...), age+uint64(t.older))
		for _, c := range columns[2:] {
			to.Data = append(to.Data, c.at(entry)...)
		}
	}
}

// cut makes requests that each fit a frame.
func cut(byPart []protocol.ImportTable, candidates bool, bodyBytes int) (requests []Request) {
	const headBytes = protocol.ImportHeadBytes
	most := min(wire.MaxMetaBytes/headBytes-1, wire.MaxPayloadBytes/bodyBytes)
	for part, all := range byPart {
		for first, entries := 0, len(all.Heads)/headBytes; first < entries; first += most {
			end := min(first+most, entries)
			requests = append(requests, Request{part, &protocol.ImportTable{
				Candidates: candidates, DType: all.DType, Heads: all.Heads[first*headBytes : end*headBytes], Data: all.Data[first*bodyBytes : end*bodyBytes],
			}})
		}
	}
	return requests
}
