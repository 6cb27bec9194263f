// Package shard is one partition's share of one key, as a pure state machine: events go in, and effects come out.
// It has no I/O, lock or goroutine, and it reads the time from its events. Package server is the shell around it.
//
// Its invariants:
//   - A synchronous round changes a chunk once, after every member has contributed to it or skipped it.
//   - A pull gets the value that the rounds before it left. No later round changes a chunk that it has yet to read.
//   - A staged push counts on every part of its key, or on none. So does a round that one part may have to refuse.
//   - Updates and requests take effect in the order in which they were queued, chunk by chunk.
//   - In a replicated group, only a committed record changes a Copy, and what is sent again takes effect once.
package shard

import (
	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// Event is one input.
type Event struct {
	// Member is the one that the event comes from or is about. Messages between parts have none.
	Member int
	// Ticket, unless it is zero, asks for a reply.
	Ticket uint64
	// Now is in nanoseconds, from any origin but zero. Only a push needs it.
	Now int64
	// Body is a protocol.Message, or one of the types below.
	Body any
}

// The events that are not messages.
type (
	// Writable says that the member's link can take a piece of an answer.
	Writable struct{}
	// Departed says that nothing more will come from the member's present process.
	Departed struct{}
	// Joining says that the member is a replacement, and is about to become present.
	Joining struct{}
	// Changed follows any change of the group's membership, and Effects.AwaitsDisk.
	Changed struct{}
	// Updated returns an Offer, with the new weights written over its Gradient.
	Updated struct{ Offer *Offer }
)

// The events of a replicated shard that are not messages.
type (
	// Applied says that the oldest of the shard's records has been applied to its Copy.
	Applied struct{ Refusal error }
	// Recover has the shard settle what earlier epochs left undecided. Effects.Resolved follows, in this step or later.
	Recover struct{}
	// Recovered says that every shard of the loop is resolved, and that the membership is known.
	Recovered struct{}
	// Settle asks for a count in Effects.Settled, once all that is queued has committed.
	Settle struct{}
)

// Effects are what the shell must do after a step, in the order of the fields.
type Effects struct {
	// Answer follows Writable, if Memory is not nil. That holds its data, and is the shell's to release.
	Answer protocol.Value
	Memory *buffer.Buffer
	// Sends must overtake later answers.
	Sends    []Send
	Readable []Readable
	Offers   []*Offer
	// AwaitsDisk asks for a Changed once a transfer of the workspace's Disk has ended.
	AwaitsDisk bool
	// Records are for the partition's log, which takes their buffers. Each is followed by an Applied.
	Records  []Record
	Resolved bool
	Settled  int
	// Failure means that the shard can no longer vouch for its values, and takes no more events.
	Failure      error
	ClosedRounds int
}

// Reset empties the effects, and keeps their memory.
func (e *Effects) Reset() {
	clear(e.Sends)
	clear(e.Offers)
	clear(e.Records)
	*e = Effects{Sends: e.Sends[:0], Readable: e.Readable[:0], Offers: e.Offers[:0], Records: e.Records[:0]}
}

// Send is a message for a member, or with ToPart for a part of the same key.
type Send struct {
	To      int
	ToPart  bool
	Ticket  uint64
	Message protocol.Message
	// Memory, unless it is nil, holds the message's data, and is the shell's to release.
	Memory *buffer.Buffer
}

// Readable asks for Writable events until one brings no answer. Begins is set for the first of a pull.
type Readable struct {
	Member   int
	Priority int32
	Begins   bool
}

// Offer is an update of a chunk that is left to the server's program. Both buffers are of the accumulator's type.
// They stay the shard's, and must not be touched once it is freed.
type Offer struct {
	Gradient, Weights *buffer.Buffer
	// Offset is the chunk's first element in its key.
	Offset int
	// Sender is the member whose push it is, or -1 for a round's sum.
	Sender int

	update update
}
