package reads

import (
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// Requests about keys and rows. The primary of protocol.DirectoryPartition answers ListKeys and Lookup.
//
// A name is a protocol.Layout's, such as 3 or "3" with its quotes. Layouts, key IDs and cursors hold for one epoch. A host
// that answers in an epoch uses that epoch's keys, and a reader makes its whole call again after any gateway.NotHere. So no
// call mixes two epochs. Readers never see a hidden key, or one that is half made or half loaded.
//
// A request that names several partitions goes to a host that is the primary of them all, and is answered whole or not at
// all. One that breaks a rule here gets a wire.Malformed error.

// MostListedBytes bounds the names in a Listed or a Lookup, when each counts NameOverhead more than its length.
const (
	MostListedBytes = 32 << 10
	NameOverhead    = 4
)

// ListKeys asks for the names from a cursor on. The first cursor is 0. The reply is Listed.
type ListKeys struct {
	At
	Cursor int
}

// Listed has names in any order that stays the same for the epoch.
type Listed struct {
	Names []string
	// Next is the cursor of the rest, or 0 if there is no more.
	Next int
}

// Lookup asks for layouts. The reply has no fields. Its data is AppendLayout of each name in turn, and may stop after any
// but must have the first. The reader asks again for the rest.
type Lookup struct {
	At
	Names []string
}

// AppendLayout takes nil for a key that does not exist. The layout's Grid must come from placement.GridOf, and its Parts
// must cover that. A table's part has one chunk.
func AppendLayout(data []byte, layout *protocol.Layout) []byte {
	fields := wire.Fields(data).Bool(layout != nil)
	if layout == nil {
		return fields
	}
	return protocol.Append(fields, &protocol.Create{Layout: layout})
}

// ReadLayouts undoes a series of AppendLayout.
func ReadLayouts(data []byte) (layouts []*protocol.Layout, err error) {
	reader := wire.Read(data)
	for len(reader.Rest()) > 0 && reader.Err() == nil {
		found := new(protocol.Create)
		if reader.Bool() {
			if found, err = protocol.Read[*protocol.Create](&reader); err != nil {
				return nil, err
			}
		}
		layouts = append(layouts, found.Layout)
	}
	return layouts, reader.Err()
}

// MostParts bounds the list in a ReadRows, a Watch or a ReadChunks.
const MostParts = 512

// Part is a key's part in one partition. Key is its layout's ID.
type Part struct {
	At
	Key uint32
}

// ReadRows asks for rows of tables and of 2-D keys. Its data is the little-endian int64 ids of each of Parts in turn, which
// may repeat. The reply has no fields. Its data is the rows in that order, in each key's ValueFormat, so a table's are
// float32. An id with no row in a table reads as it does for a worker: as its first value, or as zeros if it is not admitted.
//
// Each id of a 2-D key lies in the part that is named. The rows fit gateway.MaxReplyBytes.
type ReadRows struct {
	Parts []Rows
	// Continues is set after a call's first request to a host. A checkpoint then answers from that request's save, even if
	// it has been replaced. Otherwise a call that takes longer than the time between saves would never end.
	Continues bool `json:",omitempty"`
}

// Rows is so many of a request's ids.
type Rows struct {
	Part
	Count int
}

// Watch has parts of dense keys keep the values that later rounds replace, so that ReadChunks can read every part of a key
// as of one round. It ends the session's earlier watches, so with no parts it does only that. The reply is Watched.
//
// A host whose values do not change within an epoch keeps nothing, and replies with zero rounds.
type Watch struct{ Parts []Part }

// Watched has, for each part, a round such that it has applied none from there on. The latest among a key's parts is
// ReadChunks's Before.
type Watched struct{ Next []protocol.Round }

// ReadChunks asks for values of dense keys, of at most gateway.MaxReplyBytes in all. The reply has no fields. Its data is the
// chunks in order, in each key's own type.
//
// A part is read once after each Watch, in the order of its chunks, and the watch of it ends with its last. The host waits
// a while for rounds that have yet to arrive. It answers gateway.NotHere if they do not, or if it has had to end the watch.
type ReadChunks struct{ Runs []Run }

// Run is consecutive chunks of a part. First counts from the start of the key, as in placement.Grid.Span.
type Run struct {
	Part
	First, Count int
	// Before asks for the values after every earlier round, and no other.
	Before protocol.Round
}
