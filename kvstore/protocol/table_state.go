package protocol

import (
	"math"

	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/table"
)

// A table has no chunks, so it gives the frames of state other meanings:
//
//	Describe  is answered with a TableState.
//	Export    Meta: a cursor, from 0, and the class whose slots are meant. It is answered by ExportReplies replies,
//	          each with the next cursor and the next rows of the plane in Flags. Those after the last row are empty.
//	Reset     empties the table. Meta: State.
//	Import    is one of ImportRows and its kin, as Flags says.

// ExportReplies bounds the memory that one Export of a table takes at either end.
const ExportReplies = 16

// The int64 planes that only tables have.
const (
	IDPlane = PlaneCount + iota
	AgePlane
	CandidateIDPlane
	CandidateCountPlane
	CandidateAgePlane
)

// Flags of a table's Import. Meta has an id and an age for each entry, in ImportHeadBytes.
const (
	ImportRows       = iota // Payload: each row's weights, then its slots
	ImportCandidates        // Payload: each one's count, as an int64
	ImportEnd               // follows the last entry
)

// ImportHeadBytes is two little-endian int64s.
const ImportHeadBytes = 16

// TableState says what one server keeps for a table.
type TableState struct {
	State
	table.Stats
}

// Append encodes the state.
func (s TableState) Append(fields wire.Fields) wire.Fields {
	return s.State.Append(fields).Int(int(s.Rows)).Int(int(s.Candidates)).Int(int(s.Evicted)).Int(int(s.Bytes))
}

// ReadTableState decodes a table's state.
func ReadTableState(reader *wire.Reader) TableState {
	count := func() int64 { return int64(reader.Int(math.MaxInt)) }
	return TableState{ReadState(reader), table.Stats{Rows: count(), Candidates: count(), Evicted: count(), Bytes: count()}}
}
