package kvstore

import (
	"encoding/binary"
	"slices"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/checkpoint"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/table"
)

// importBatchBytes is how much of a table is in flight at once.
const importBatchBytes = 4 << 20

// sameRows reports whether two tables give each id the same meaning and first value, whatever their limits.
func sameRows(a, b table.Spec) bool {
	return a.Dim == b.Dim && a.Height == b.Height &&
		a.Initializer == b.Initializer && a.Mean == b.Mean && a.Scale == b.Scale && a.Seed == b.Seed
}

// column is a saved plane that has the same number of bytes for each entry.
type column struct {
	plane *checkpoint.Plane
	bytes int
	batch []byte
}

func (c *column) at(entry int) []byte { return c.batch[entry*c.bytes:][:c.bytes] }

// installTable replaces all that the servers hold of a table.
func (e *errand) installTable(reader *checkpoint.Reader, index int) error {
	saved := &reader.Contents.Keys[index]
	key, rowBytes := e.keys[keyOf(saved)], 4*saved.Table.Options.Dim
	read := func(plane string, bytes int) *column { return &column{plane: reader.Plane(index, plane), bytes: bytes} }
	rows := []*column{read(checkpoint.IDs, 8), read(checkpoint.Ages, 8), read(checkpoint.Value, rowBytes)}
	state, slotBytes := protocol.State{Class: saved.StateClass, Steps: saved.Steps}, rowBytes
	if optim.RowWise(saved.StateClass) {
		slotBytes = 4
	}
	for _, slot := range optim.SlotNames(saved.StateClass) {
		if slices.Contains(saved.Planes, slot) {
			rows, state.Planes = append(rows, read(slot, slotBytes)), append(state.Planes, planeNamed(slot, saved.StateClass))
		}
	}
	candidates := []*column{read(checkpoint.CandidateIDs, 8), read(checkpoint.CandidateAges, 8), read(checkpoint.CandidateCounts, 8)}

	if err := e.tellServers(key, protocol.Reset, 0, state.Append(nil)); err != nil {
		return err
	}
	if err := e.importEntries(key, protocol.ImportRows, int(saved.Table.Rows), rows); err != nil {
		return err
	}
	if err := e.importEntries(key, protocol.ImportCandidates, int(saved.Table.Candidates), candidates); err != nil {
		return err
	}
	if err := e.tellServers(key, protocol.Import, protocol.ImportEnd, nil); err != nil {
		return err
	}
	_, err := e.describeTable(key) // so that a server's failure is the load's
	return err
}

func (e *errand) tellServers(key *entry, kind uint8, flags uint16, meta []byte) error {
	return e.do(func() (*core.Request, error) {
		frame := wire.Frame{Header: e.header(kind, key.layout.ID), Meta: meta}
		frame.Flags = flags
		for i := range key.channels {
			key.channels[i].peer.Post(&frame)
		}
		return nil, nil
	})
}

// parcel is one server's entries of a batch: their ids and ages, and the rest of each.
type parcel struct{ heads, bodies []byte }

// importEntries sends rows or candidates to their homes. The first two columns are their ids and ages.
func (e *errand) importEntries(key *entry, kind uint16, count int, columns []*column) error {
	entryBytes := 0
	for _, c := range columns {
		entryBytes += c.bytes
	}
	parcels := make([]parcel, len(key.channels))
	for count > 0 {
		batch := min(count, importBatchBytes/entryBytes)
		count -= batch
		if err := readBatch(columns, batch, parcels); err != nil {
			return err
		}
		// This takes its turn behind the batch before, which the servers stored while this one was read.
		if _, err := e.describeTable(key); err != nil {
			return err
		}
		err := e.do(func() (*core.Request, error) {
			for home := range parcels {
				parcels[home].post(&key.channels[home], kind, entryBytes-protocol.ImportHeadBytes)
			}
			return nil, nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// readBatch deals the next entries into the servers' parcels.
func readBatch(columns []*column, entries int, parcels []parcel) error {
	for _, c := range columns {
		c.batch = slices.Grow(c.batch[:0], entries*c.bytes)[:entries*c.bytes]
		if err := c.plane.Next(c.batch); err != nil {
			return err
		}
	}
	for entry := range entries {
		id, age := columns[0].at(entry), columns[1].at(entry)
		p := &parcels[table.Home(int64(binary.LittleEndian.Uint64(id)), len(parcels))]
		p.heads = append(append(p.heads, id...), age...)
		for _, c := range columns[2:] {
			p.bodies = append(p.bodies, c.at(entry)...)
		}
	}
	return nil
}

// post sends the parcel in as many frames as it takes, and empties it.
func (p *parcel) post(to *channel, kind uint16, bodyBytes int) {
	const headBytes = protocol.ImportHeadBytes
	frame := wire.Frame{Header: to.key.store.header(protocol.Import, to.key.layout.ID)}
	frame.Flags = kind
	entries, mostInFrame := len(p.heads)/headBytes, min(wire.MaxMetaBytes/headBytes, wire.MaxPayloadBytes/bodyBytes)
	for first := 0; first < entries; first += mostInFrame {
		end := min(first+mostInFrame, entries)
		frame.Meta, frame.Payload = p.heads[first*headBytes:end*headBytes], p.bodies[first*bodyBytes:end*bodyBytes]
		to.peer.Post(&frame)
	}
	p.heads, p.bodies = p.heads[:0], p.bodies[:0]
}
