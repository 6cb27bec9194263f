// Package protocol defines the frames between a store's workers and its servers.
//
// Header.Key is the ID that the directory gave a key, Chunk counts within the server's part of it,
// and Step and Turn are a round unless the kind says otherwise.
package protocol

import (
	"math"

	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/round"
	"github.com/gradwire/gradwire/kvstore/table"
)

// MaxOpenRounds is how far a worker's pushes of one key may run ahead of the slowest.
const MaxOpenRounds = 2

// MaxKeys bounds a store's keys, those behind all-reduces included. Only a test changes it.
var MaxKeys = 1 << 24

// From a worker to a server. The directory is the group's first server.
const (
	Greet    = iota // Meta: Greeting. It precedes a member's other frames.
	Declare         // to the directory. Meta: name, form. Answered by Placed, for all but the Creator once the key is committed.
	Create          // Chunk of the first value, or empty for zeros. Meta, on chunk 0: Layout.
	Commit          // to the directory: every server has the first value. Meta: name.
	Push            // Chunk of a contribution. On chunk 0, Meta: Terms; Ticket: barriers begun.
	Pull            // the value left by the rounds before this one
	Forfeit         // instead of a push that does not fit the key. Meta: the failure. Ticket: barriers begun.
	Inquire         // Answered by Awaited.
	EndStep         // Step counts the steps that the member has ended.
	Command         // Key is its head. Answered by Reply.
	Describe        // Answered by a Reply with the State of the part's first chunk.
	Export          // Chunk of the plane in Flags. Meta: its bytes. Answered by a Reply, whose payload is empty for zeros.
	Reset           // drops every plane but the value. Meta: class, steps.
	Import          // Chunk of the plane in Flags
	PushRows        // Chunk counts its rows, in PushFormat. The Last has Meta and Ticket as in Push.
	PullRows        // Chunk counts its ids. Answered by Values that hold their rows.
	Forget          // drops the key's residuals
	Reserve         // A replacement is about to join. Answered by a Reply with the step that is held for it.
	Admit           // It joins at Step.
)

// From a server to a worker.
const (
	Placed   = iota // Meta: Layout
	Value           // Chunk of the oldest pull's answer. Turn is as in Credit.
	Credit          // Turn counts the member's pushes whose rounds have closed, or its chunks applied if asynchronous.
	Fault           // This round failed. Meta and Ticket: as in Forfeit. It precedes every Value that it concerns. If asynchronous, Turn is the Credit that ends the push.
	Stranded        // Credit will never exceed Turn. Meta: the failure.
	Awaited         // Meta: node IDs
	Failure         // The member's store must fail. Meta: the failure.
	Reply           // Ticket and Chunk are the request's. Meta: a failure or none, then fields.
)

// Flags of pushes and pulls.
const (
	// ThenPull, on chunk 0, is a Pull of the round's result.
	ThenPull = 1 << iota
	// Widened marks a payload in the accumulator's type.
	Widened
	// Last ends a push or pull of rows.
	Last
	// Encoded marks a codec's payload. A Value that has it names the codec in Meta.
	Encoded
	// FullTerms marks a Meta that has all of Terms.
	FullTerms
)

// Creator flags the Placed of the member whose value is to be stored.
const Creator = 1

// Refusal flags a Fault that is one server's alone.
const Refusal = 1

// RoundOf reads a header's round.
func RoundOf(header *wire.Header) round.Round {
	return round.Round{Step: header.Step, Turn: header.Turn}
}

// Greeting tells a server about a group.
type Greeting struct {
	Members, Servers              []int
	CustomerID                    int64
	Deterministic, Async, Elastic bool
	// Staleness is negative if it is unbounded.
	Staleness int
}

// Append encodes the greeting.
func (g Greeting) Append(fields wire.Fields) wire.Fields {
	return fields.Ints(g.Members).Ints(g.Servers).Int(int(g.CustomerID)).Bool(g.Deterministic).Bool(g.Async).Bool(g.Elastic).Int(g.Staleness + 1)
}

// ReadGreeting decodes a greeting.
func ReadGreeting(meta []byte) (Greeting, error) {
	reader := wire.Read(meta)
	greeting := Greeting{
		Members: reader.Ints(config.MaxNodes), Servers: reader.Ints(config.MaxNodes), CustomerID: int64(reader.Int(math.MaxInt)),
		Deterministic: reader.Bool(), Async: reader.Bool(), Elastic: reader.Bool(),
		Staleness: reader.Int(math.MaxUint32) - 1,
	}
	return greeting, reader.Err()
}

// Layout says where a key is.
type Layout struct {
	// Name is the key as users write it, which tells 3 from "3".
	Name string
	ID   uint32
	Spec tensor.Spec
	// Table is set for a hash table, which has one empty chunk on every server, in the servers' order.
	Table *table.Spec
	Parts []placement.Part
}

// PlaceTable makes the parts of a table.
func PlaceTable(servers int) []placement.Part {
	parts := make([]placement.Part, servers)
	for server := range parts {
		parts[server] = placement.Part{Server: server, Chunks: 1}
	}
	return parts
}

// Append encodes the layout.
func (l *Layout) Append(fields wire.Fields) wire.Fields {
	fields = AppendForm(fields.Text(l.Name).Int(int(l.ID)), l.Spec, l.Table).Int(len(l.Parts))
	for _, part := range l.Parts {
		fields = fields.Int(part.Server).Int(part.Chunks)
	}
	return fields
}

// ReadLayout decodes a layout whose parts cover the key exactly.
func ReadLayout(meta []byte, servers int) (*Layout, error) {
	reader := wire.Read(meta)
	layout := &Layout{Name: reader.Text(), ID: uint32(reader.Int(math.MaxUint32))}
	var err error
	if layout.Spec, layout.Table, err = ReadForm(&reader); err != nil {
		return nil, err
	}
	if layout.Table != nil {
		layout.Parts = PlaceTable(servers)
		return layout, nil
	}
	chunks, first := placement.GridOf(layout.Spec).Chunks, 0
	for range reader.Int(servers) {
		part := placement.Part{Server: reader.Int(servers - 1), First: first, Chunks: reader.Int(chunks - first)}
		if part.Chunks == 0 {
			break
		}
		layout.Parts, first = append(layout.Parts, part), first+part.Chunks
	}
	if reader.Err() != nil || first != chunks {
		return nil, wire.Malformed("a layout does not cover its key")
	}
	return layout, nil
}
