package reads

import (
	"cmp"
	"time"

	"github.com/gradwire/gradwire/core/gateway"
	"github.com/gradwire/gradwire/kvstore/versions"
)

// Requests about published versions. The primary of protocol.DirectoryPartition answers Latest.

// Latest asks for the newest version, and waits a while if that is not after NewerThan. The reply is Found.
type Latest struct {
	At
	NewerThan int64
	// Within shortens the wait, unless it is zero.
	Within time.Duration `json:",omitempty"`
}

// Wait is how long the host may wait.
func (l *Latest) Wait() time.Duration {
	return min(cmp.Or(l.Within, gateway.LongestWait), gateway.LongestWait)
}

// Found has a Number of 0 if nothing is published. That may also be at or below what was asked for.
type Found struct {
	versions.Head
	// Partitions hold its blocks in turn: block i is in Partitions[i%len(Partitions)].
	Partitions []int
}

// MostPlanned bounds the blocks of one Plan.
const MostPlanned = 4096

// MostDeltas bounds a Recipe. With that many for each block, the reply to the largest Plan still fits a gateway's message.
const MostDeltas = 12

// Plan asks how to bring some of a partition's blocks to a version. The reply is Planned.
//
// It also pins that version's part for the session, if there is room. The pin ends with the session, with its Plan of another
// version, with Unpin, or when the session has been idle and another wants the room.
type Plan struct {
	At
	Version uint64
	Blocks  []Held
}

// Held is what a reader has in one block. A zero Fingerprint stands for nothing.
type Held struct {
	Block       int
	Fingerprint versions.Fingerprint `json:",omitzero"`
}

// Planned has a Recipe for each block that was asked about, unless the version is Gone.
type Planned struct {
	Gone    bool
	Recipes []Recipe
}

// Recipe is nothing for a block that the reader has, or deltas to apply in order, or else the whole block.
type Recipe struct {
	Result versions.Fingerprint
	Pieces []Piece `json:",omitempty"`
	Deltas bool    `json:",omitempty"`
}

// Piece describes a block or a delta.
type Piece struct {
	Digest versions.Digest
	Bytes  int
}

// Take asks for pieces of a Recipe, of at most gateway.MaxReplyBytes in all. The reply is Taken, with their bytes end to end.
type Take struct {
	At
	Version uint64
	Pieces  []Wanted
}

// Wanted names a piece.
type Wanted struct {
	Block  int
	Digest versions.Digest
}

// Taken has no data if the version is Gone.
type Taken struct{ Gone bool }

// Unpin ends all of a session's pins.
type Unpin struct{}
