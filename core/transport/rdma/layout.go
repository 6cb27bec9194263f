package rdma

import (
	"github.com/gradwire/gradwire/core/transport/seal"
	"github.com/gradwire/gradwire/core/wire"
)

const (
	alignment = 64
	// maxSlotBytes is the most of a ring that one frame takes. One unit of alignment holds a sealed frame's three tags.
	maxSlotBytes = wire.MaxFrameBytes + alignment
)

// A layout is how frames lie in a ring.
type layout interface {
	// put writes frame to the front of slot, and returns how much of the ring it takes.
	put(slot []byte, frame *wire.Frame) int
	// get lends the frame at the front of what has arrived, until the next get. It is called once for each frame.
	get(arrived []byte, frame *wire.Frame) (int, error)
}

func errCutShort(frameBytes, arrivedBytes int) error {
	return wire.Malformed("a frame of %d bytes lies in %d bytes of RDMA writes", frameBytes, arrivedBytes)
}

// plainLayout has frames read where they lie.
type plainLayout struct{}

func (plainLayout) put(slot []byte, frame *wire.Frame) int {
	extent := wire.Measure(len(frame.Meta), len(frame.Payload), alignment)
	frame.PutHeader(slot)
	copy(slot[wire.HeaderBytes:], frame.Meta)
	copy(slot[extent.PayloadStart:], frame.Payload)
	return extent.End
}

func (plainLayout) get(arrived []byte, frame *wire.Frame) (int, error) {
	extent, err := wire.ReadExtent(arrived, alignment)
	if err != nil {
		return 0, err
	}
	if extent.End > len(arrived) {
		return 0, errCutShort(extent.End, len(arrived))
	}
	frame.Parse(arrived, extent)
	return extent.End, nil
}

// sealedLayout seals a frame's header, fields and payload in turn, in place of the copy into the ring.
//
// A write's counters are not sealed. A false one leads to bytes that are not the next message, which fail to open.
type sealedLayout struct {
	sender, receiver *seal.Cipher
	header           [wire.HeaderBytes]byte // plain bytes never lie in the ring, where a write could send them
	opened           []byte
}

// newSealedLayout borrows opened, which is aligned and has maxSlotBytes.
func newSealedLayout(secrets seal.Secrets, opened []byte) *sealedLayout {
	return &sealedLayout{sender: seal.NewCipher(secrets.Send), receiver: seal.NewCipher(secrets.Receive), opened: opened}
}

func aligned(bytes int) int { return (bytes + alignment - 1) &^ (alignment - 1) }

func (s *sealedLayout) put(slot []byte, frame *wire.Frame) int {
	frame.PutHeader(s.header[:])
	end := 0
	for _, part := range [...][]byte{s.header[:], frame.Meta, frame.Payload} {
		if len(part) > 0 {
			end += s.sender.Seal(slot[end:], part)
		}
	}
	return aligned(end)
}

func (s *sealedLayout) get(arrived []byte, frame *wire.Frame) (int, error) {
	end := 0
	// The fabric can still write to the ring, so each part is checked where it cannot change.
	open := func(start, bytes int) error {
		if bytes == 0 {
			return nil
		}
		sealed := s.opened[start : start+bytes+seal.TagBytes]
		if end+len(sealed) > len(arrived) {
			return errCutShort(end+len(sealed), len(arrived))
		}
		end += copy(sealed, arrived[end:])
		return s.receiver.Open(sealed, sealed)
	}
	if err := open(0, wire.HeaderBytes); err != nil {
		return 0, err
	}
	extent, err := wire.ReadExtent(s.opened, alignment)
	if err != nil {
		return 0, err
	}
	frame.Parse(s.opened, extent)
	if err := open(wire.HeaderBytes, len(frame.Meta)); err != nil {
		return 0, err
	}
	if err := open(extent.PayloadStart, len(frame.Payload)); err != nil {
		return 0, err
	}
	return aligned(end), nil
}
