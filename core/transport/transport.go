// Package transport is the contract between a node's loop and the ways of moving frames.
// The suite in this package's tests holds every implementation to it.
package transport

import (
	"github.com/gradwire/gradwire/core/arena"
	"github.com/gradwire/gradwire/core/wire"
)

// Lender owns a payload that a link has borrowed.
type Lender interface {
	// Release is called exactly once, when the link has stopped reading the payload. It may be called
	// from any of the link's methods, and must not call back into the link.
	Release()
}

// NoCore is a Neighbor's core when that is unknown.
const NoCore = -1

// Neighbor is a Link whose ends share memory.
type Neighbor interface {
	// View is the peer's memory, until the link closes.
	View() *arena.View
	// The ends tell each other which core they last polled on.
	SetCore(core int)
	PeerCore() int
}

// Encrypted reports whether a link seals its frames. Only those that can leave the host have a way to.
func Encrypted(link Link) bool {
	outward, ok := link.(interface{ Encrypted() bool })
	return ok && outward.Encrypted()
}

// Link carries frames to and from one peer, whole, in order and exactly once.
// No method but Close and Reclaim blocks, and the caller makes one call at a time. After an error, only Close is left.
type Link interface {
	// Ready reports whether the credit window has room for a frame of any legal size.
	Ready() bool
	// WindowBytes is the size of that window, which may follow the link's rate.
	WindowBytes() int
	// Send takes a frame, after Ready. It copies Meta. It borrows Payload from lender, or copies it if lender is nil.
	// The frame's Service is not wire.ServiceLink, and its Sequence and Acknowledged are the link's to overwrite.
	Send(frame *wire.Frame, lender Lender)
	// Flush puts what was sent, and the credit for what was consumed, on its way.
	Flush() error

	// Receive lends the next frame, if a whole one has arrived, until Consume. Its bytes may be read-only.
	Receive(frame *wire.Frame) (bool, error)
	// Consume ends the loan.
	Consume()

	// Reclaim copies every borrowed payload and releases its lender. The frames are still delivered.
	// A link may keep a lender that is a pool's buffer, since no caller is waiting for that.
	// A Payload that Receive has lent may be the lender's own memory, so it must not be read afterwards.
	// If another thread of this process is reading such a payload, Reclaim waits for its Consume.
	Reclaim()

	// Descriptor becomes readable when a sleeping loop must look at the link. It is -1 if that never happens.
	// A link that waits for room in a socket signals that here too, so a loop never watches for writability.
	Descriptor() int
	// Polled reports whether Receive finds new frames by itself. If not, it finds them only after Notify.
	Polled() bool
	// Notify says that Descriptor was found ready.
	Notify()
	// Arm asks that Descriptor signal the next frame, and the next credit if wantsRoom.
	// It returns false if either is already there, in which case the caller must not sleep.
	Arm(wantsRoom bool) bool
	// Disarm spares the peer the cost of signalling.
	Disarm()

	// Name is the transport's name, as users see it.
	Name() string
	// Close frees the link and releases every lender. The peer's Receive fails once it has drained
	// what reached it. Frames still on their way may be lost, so to deliver them, first wait for a reply.
	Close()
}
