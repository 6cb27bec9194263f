//go:build rdma

package rdma

import (
	"cmp"
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/wire"
)

const (
	ringBytes = 1 << 20
	// Each write uses up one of the peer's receives, so the window bounds writes as well as bytes.
	windowWrites = 128
	// Credit rides on the next write going back. It goes alone once this much is owed.
	creditBytes, creditWrites = ringBytes / 8, windowWrites / 4
	// queueDepth holds a window of writes, all the lone credits that one window can earn, and the first probe.
	queueDepth = windowWrites + ringBytes/creditBytes + windowWrites/creditWrites + 1
	// One Send and the Flush after it post at most this many writes.
	turnWrites = 2
	// probeBytes is many packets of any MTU.
	probeBytes = 64 << 10
)

// rail is one end of a reliable connection between two ports. A frame is laid out in the outgoing ring, and written to
// the same place in the peer's incoming ring. Every write's immediate holds the sender's posted and consumed counters,
// so it announces frames and returns credit at once. Credit also frees the outgoing ring, since what the peer has
// consumed has surely left.
type rail struct {
	pair *pair

	// Bytes ever laid out, posted to the device, and credited by the peer.
	written, posted, peerConsumed uint64
	// Bytes ever announced by the peer, consumed, and credited to it.
	peerPosted, consumed, credited uint64
	// Where each write ends that is not yet credited, and each of the peer's that is not yet consumed.
	sentEnds, arrivedEnds fifo.Queue[uint64]
	owedWrites            int

	failure error
}

// probe writes as much as a frame would, and announces nothing. A fabric may pass small packets and lose full ones.
func (r *rail) probe() { r.failure = r.pair.write(0, probeBytes, 0) }

func (r *rail) hasRoom() bool {
	return r.written-r.peerConsumed <= ringBytes-maxSlotBytes && r.sentEnds.Len()+turnWrites <= windowWrites && r.canPost()
}

func (r *rail) canPost() bool { return r.pair.unfinished+turnWrites <= queueDepth }

// room is where the next frame goes.
func (r *rail) room() []byte { return r.pair.outgoing[r.written%ringBytes:] }

// fill takes a frame that has been laid out in room.
func (r *rail) fill(bytes int) {
	r.written += uint64(bytes)
	if r.written/ringBytes != r.posted/ringBytes { // the next frame will not adjoin this one
		r.post()
	}
}

func (r *rail) flush() {
	if r.written != r.posted || r.canCredit() {
		r.post()
	}
}

func (r *rail) canCredit() bool {
	return (r.consumed-r.credited >= creditBytes || r.owedWrites >= creditWrites) && r.canPost()
}

// unread begins with the next frame, or is empty.
func (r *rail) unread() []byte {
	slot := r.pair.incoming[r.consumed%ringBytes:]
	return slot[:min(uint64(len(slot)), r.peerPosted-r.consumed)]
}

func (r *rail) consume(bytes int) {
	r.consumed += uint64(bytes)
	r.owedWrites += popThrough(&r.arrivedEnds, r.consumed)
}

// An immediate has 16 bits for each counter, in units of alignment. That spans more than a ring,
// which is the most by which a counter can have moved.
func abridge(counter uint64) uint16 { return uint16(counter / alignment) }

func advance(counter uint64, abridged uint16) uint64 {
	return counter + uint64(abridged-abridge(counter))*alignment
}

func (r *rail) post() {
	if r.failure == nil {
		r.failure = r.pair.write(r.posted%ringBytes, r.written-r.posted, uint32(abridge(r.written))<<16|uint32(abridge(r.consumed)))
	}
	if r.written != r.posted {
		r.sentEnds.Push(r.written)
	}
	r.posted = r.written
	r.credited = r.consumed
	r.owedWrites = 0
}

func (r *rail) poll() {
	if r.failure == nil {
		r.failure = r.pair.poll(r.arrived)
	}
}

func (r *rail) arrived(immediate uint32) error {
	posted, consumed := advance(r.peerPosted, uint16(immediate>>16)), advance(r.peerConsumed, uint16(immediate))
	if posted-r.credited > ringBytes || consumed > r.posted {
		return wire.Malformed("an RDMA write overruns its window, or credits bytes that were never sent")
	}
	if posted != r.peerPosted {
		r.arrivedEnds.Push(posted)
	}
	r.peerPosted, r.peerConsumed = posted, consumed
	popThrough(&r.sentEnds, consumed)
	return nil
}

func popThrough(ends *fifo.Queue[uint64], position uint64) (count int) {
	for ; ends.Len() > 0 && *ends.At(0) <= position; count++ {
		ends.Pop()
	}
	return count
}

func (r *rail) armAndPoll(writesToo bool) {
	r.failure = cmp.Or(r.failure, r.pair.arm(writesToo))
	r.poll()
}

var errUnacknowledged = errors.New("a write was not acknowledged in time")

// settle waits until the peer's device has every write. It gives up early if socket, which may be -1, is readable.
func (r *rail) settle(deadline time.Time, socket int) error {
	watched := []unix.PollFd{{Fd: int32(r.pair.signals), Events: unix.POLLIN}, {Fd: int32(socket), Events: unix.POLLIN}}
	for ; ; r.pair.takeSignals() {
		r.armAndPoll(true)
		if r.failure != nil || r.pair.unfinished == 0 {
			return r.failure
		}
		left := time.Until(deadline)
		if left <= 0 || watched[1].Revents != 0 {
			return errUnacknowledged
		}
		_, _ = unix.Poll(watched, int(left.Milliseconds())+1)
	}
}
