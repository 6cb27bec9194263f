package wire

import "github.com/valyala/bytebufferpool"

var heldBytes bytebufferpool.Pool

// Held is a small frame that owns its bytes, for queues that outlive the memory it was built from.
type Held struct {
	Frame
	storage *bytebufferpool.ByteBuffer
}

// Hold copies frame. The caller must Drop the result.
func Hold(frame *Frame) Held {
	held := Held{Frame: Frame{Header: frame.Header}}
	if len(frame.Meta)+len(frame.Payload) == 0 {
		return held
	}
	// The payload goes first, where the allocation is aligned.
	held.storage = heldBytes.Get()
	held.storage.B = append(append(held.storage.B, frame.Payload...), frame.Meta...)
	held.Payload, held.Meta = held.storage.B[:len(frame.Payload)], held.storage.B[len(frame.Payload):]
	return held
}

// Drop frees the copy. Dropping a zero Held does nothing.
func (h *Held) Drop() {
	if h.storage != nil {
		heldBytes.Put(h.storage)
	}
	*h = Held{}
}
