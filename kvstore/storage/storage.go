// Package storage holds the values and optimizer state of one part of a key, and applies updates to them.
// It knows nothing of members or rounds, does no I/O and takes no locks.
//
// A dense value that a reader has borrowed is never written: an update puts a new buffer in its place.
// So a link can send it at leisure, and no chunk is ever read torn.
//
// Every operation is a function of the part's state and its arguments alone, on any CPU, so copies that are given the same
// updates stay alike. There are two exceptions: memory can run out (see Refused), and CPUs differ in the bits of a NaN.
package storage

import (
	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// Rule says how a gradient changes the weights.
type Rule struct {
	// Optimizer is nil if the gradient replaces the weights or, with Adds, is added to them.
	Optimizer *optim.Settings
	Adds      bool
	// Contributors is how many gradients were summed.
	Contributors int
}

func (r Rule) replaces() bool { return r.Optimizer == nil && !r.Adds }

// slotWidth is the number of elements that a row of the given width has in one slot of the optimizer's state.
func (r Rule) slotWidth(slot, width int) int {
	if r.Optimizer == nil || r.Optimizer.Slots()&(1<<slot) == 0 {
		return 0
	}
	return classWidth(r.Optimizer.Class(), width)
}

func classWidth(class string, width int) int {
	if optim.RowWise(class) {
		return 1
	}
	return width
}

// Reply takes one reply to a request, and the reference to the buffer that holds its data, which may be nil.
type Reply func(message protocol.Message, memory *buffer.Buffer)

// Part is what dense chunks and tables have in common.
type Part interface {
	// CheckIDs refuses ids that are another part's.
	CheckIDs(ids []int64) error
	// ReadRows copies rows, in the key's own type.
	ReadRows(ids []int64, into []byte)
	// UpdateRows changes the rows of sum in place, and spoils sum. If it fails, no row has changed.
	UpdateRows(sum *RowSum, rule Rule) error
	// Serve handles one of protocol's requests for stored state. It replies only to those that return data, or to refuse.
	// After an error the state is undefined.
	Serve(request protocol.Message, reply Reply) error
	// Bytes is the size of the values.
	Bytes() int
	// Snapshot fixes the present state, and copies no data. Any number may be open.
	Snapshot() Snapshot
	// View is the one that a HoldSnapshot with the given mark made, or nil.
	View(mark uint64) View
	// Restore is for a part that has just been made, from the same layout as the snapshot's.
	Restore() Restorer
	Free()
}

// Refused reports whether an error means that a table is full, as every copy of it then finds. Any other error, such as
// memory running out, may befall one copy alone.
func Refused(err error) bool { return table.IsFull(err) }

// readRows reads a payload of whole rows in the given format, and checks that they are the part's.
func readRows(part Part, format protocol.RowFormat, data []byte) (protocol.RowBatch, error) {
	batch, err := format.Read(data, len(data)/format.Bytes(1))
	if err != nil {
		return batch, err
	}
	return batch, part.CheckIDs(batch.IDs)
}

func errUnknown(request protocol.Message) error {
	return wire.Malformed("a request of type %T does not fit its key", request)
}
