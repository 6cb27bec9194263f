package shm

import (
	"github.com/gradwire/gradwire/core/arena"
	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/wire"
)

// receiver is a link's incoming direction.
type receiver struct {
	*ends
	queue queue
	// These are private copies of the counters, so that the peer's cache lines are read only when they must be.
	consumed, peerWritten uint64

	lentBytes int            // of the queue
	copied    *buffer.Buffer // the payload of the next frame, if that is not read where it lies

	// A piecemeal frame leaves the queue as it comes.
	assembling bool
	head       wire.Held
	assembled  int
}

// unread returns the entries that have arrived.
func (r *receiver) unread() ([]byte, error) {
	if r.consumed == r.peerWritten {
		r.peerWritten = r.peer.written.Load()
	}
	count := r.peerWritten - r.consumed
	if count > queueBytes || count%alignment != 0 {
		return nil, wire.Malformed("a queue of shared memory claims to hold %d bytes", count)
	}
	return r.queue.at(r.consumed)[:count], nil
}

func (r *receiver) receive(frame *wire.Frame) (bool, error) {
	if r.assembling {
		return r.assemble(frame)
	}
	entry, err := r.unread()
	if len(entry) == 0 {
		return false, err
	}
	extent, err := wire.ReadExtent(entry, alignment)
	if err != nil {
		return false, err
	}
	where, payloadBytes := reference(referenceIn(entry).Load()), extent.PayloadBytes()
	if where.way() != inline {
		extent = extent.WithoutPayload()
	}
	if extent.End > len(entry) || where.way() > piecemeal || where.way() != inline && payloadBytes == 0 {
		return false, wire.Malformed("an entry of %d bytes, sent in way %d, lies in %d bytes of shared memory", extent.End, where.way(), len(entry))
	}
	frame.Parse(entry, extent)
	r.lentBytes = extent.End
	switch where.way() {
	case inline:
		return true, nil
	case piecemeal:
		return r.beginAssembly(frame, payloadBytes)
	}
	frame.Payload, err = r.follow(entry, where, payloadBytes)
	return err == nil, err
}

// follow returns the payload that an entry refers to.
func (r *receiver) follow(entry []byte, where reference, bytes int) (payload []byte, err error) {
	if where.way() == allocated {
		if payload, err = r.fetch(where, bytes); err != nil {
			return nil, err
		}
		arena.Fence()
	}
	if now := reference(referenceIn(entry).Load()); now.way() == inPlace {
		payload, err = r.view.Resolve(arena.Ref(now.place()), bytes)
	} else if now != where {
		err = wire.Malformed("a reference to shared memory changed from %#x to %#x", where, now)
	}
	if err != nil {
		return nil, err
	}
	return payload, nil
}

// fetch copies a caller's memory.
func (r *receiver) fetch(where reference, bytes int) ([]byte, error) {
	if err := r.makeRoom(bytes); err != nil {
		return nil, err
	}
	original, err := r.view.Resolve(arena.Ref(where.place()), bytes)
	buffer.Copy(r.copied.Data, original)
	return r.copied.Data, err
}

func (r *receiver) makeRoom(bytes int) (err error) {
	r.copied.Release()
	r.copied, err = r.staging.own.Get(bytes)
	return err
}

func (r *receiver) beginAssembly(frame *wire.Frame, payloadBytes int) (bool, error) {
	if err := r.makeRoom(payloadBytes); err != nil {
		return false, err
	}
	r.head = wire.Hold(frame)
	r.assembling = true
	r.advance(r.lentBytes)
	r.lentBytes = 0
	return r.assemble(frame)
}

func (r *receiver) assemble(frame *wire.Frame) (bool, error) {
	for r.assembled < len(r.copied.Data) {
		piece, err := r.unread()
		if len(piece) == 0 {
			return false, err
		}
		count := copy(r.copied.Data[r.assembled:], piece)
		r.assembled += count
		r.advance(padded(count))
	}
	*frame = r.head.Frame
	frame.Payload = r.copied.Data
	return true, nil
}

func (r *receiver) advance(bytes int) {
	r.consumed += uint64(bytes)
	r.own.consumed.Store(r.consumed)
	r.news |= awaitsRoom
}

func (r *receiver) consume() {
	r.advance(r.lentBytes)
	r.drop()
}

// drop frees what has been copied of the next frame.
func (r *receiver) drop() {
	if r.copied == nil {
		return
	}
	r.copied.Release()
	r.copied = nil
	r.head.Drop()
	r.assembling = false
	r.assembled = 0
}

// idle is false if receive has something to do.
func (r *receiver) idle() bool {
	return r.peer.written.Load() == r.consumed && (!r.assembling || r.assembled < len(r.copied.Data))
}
