package rdma

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"testing"
	"unsafe"

	"github.com/gradwire/gradwire/core/transport/seal"
	"github.com/gradwire/gradwire/core/wire"
)

func sealedEnds(opened []byte) (sender, receiver layout) {
	return newSealedLayout(seal.Secrets{Send: seal.Secret{1}}, nil), newSealedLayout(seal.Secrets{Receive: seal.Secret{1}}, opened)
}

func frameOf(metaBytes, payloadBytes int) *wire.Frame {
	frame := &wire.Frame{Header: wire.Header{Service: wire.ServiceLoop, Ticket: 0x1122334455667788}}
	frame.Meta, frame.Payload = make([]byte, metaBytes), make([]byte, payloadBytes)
	random := rand.NewChaCha8([32]byte{})
	_, _ = random.Read(frame.Meta)
	_, _ = random.Read(frame.Payload)
	return frame
}

func TestFramesOfEverySizeFitTheirSlotAndComeBack(t *testing.T) {
	sizes := [][2]int{{wire.MaxMetaBytes, wire.MaxPayloadBytes}, {wire.MaxMetaBytes - 1, wire.MaxPayloadBytes - 1}, {0, wire.MaxPayloadBytes}}
	for size := range 130 {
		sizes = append(sizes, [2]int{size, 0}, [2]int{0, size}, [2]int{size, 129 - size})
	}
	sealer, opener := sealedEnds(make([]byte, maxSlotBytes))
	for sealed, ends := range map[bool][2]layout{false: {plainLayout{}, plainLayout{}}, true: {sealer, opener}} {
		slot := make([]byte, maxSlotBytes)
		for _, size := range sizes {
			sent, got := frameOf(size[0], size[1]), new(wire.Frame)
			put := ends[0].put(slot, sent)
			taken, err := ends[1].get(slot[:put], got)
			if err != nil || taken != put || put%alignment != 0 || got.Header != sent.Header || !bytes.Equal(got.Meta, sent.Meta) ||
				!bytes.Equal(got.Payload, sent.Payload) || size[1] > 0 && uintptr(unsafe.Pointer(&got.Payload[0]))%alignment != 0 {
				t.Fatalf("sealed %v, sizes %v: %d bytes were put and %d taken, %v", sealed, size, put, taken, err)
			}
			for _, part := range [][]byte{{0x88, 0x77, 0x66, 0x55, 0x44, 0x33, 0x22, 0x11}, sent.Meta, sent.Payload} {
				if len(part) >= 8 && bytes.Contains(slot[:put], part[:8]) == sealed {
					t.Fatalf("sealed %v, sizes %v: the ring says otherwise", sealed, size)
				}
			}
		}
	}
}

func TestASealedFrameThatIsChangedRepeatedOrCutShortIsAnError(t *testing.T) {
	const used = wire.HeaderBytes + 10 + 100 + 3*seal.TagBytes
	opened, slot, got := make([]byte, maxSlotBytes), make([]byte, aligned(used)), new(wire.Frame)
	for position := range used {
		sender, receiver := sealedEnds(opened)
		sender.put(slot, frameOf(10, 100))
		slot[position] ^= 1
		if _, err := receiver.get(slot, got); !errors.Is(err, seal.ErrAltered) {
			t.Fatalf("byte %d: %v", position, err)
		}
	}
	sender, receiver := sealedEnds(opened)
	sender.put(slot, frameOf(10, 100))
	if _, err := receiver.get(slot, got); err != nil {
		t.Fatal(err)
	}
	if _, err := receiver.get(slot, got); !errors.Is(err, seal.ErrAltered) {
		t.Errorf("a stale frame: %v", err)
	}
	for arrived := alignment; arrived < used; arrived += alignment {
		_, receiver := sealedEnds(opened)
		if _, err := receiver.get(slot[:arrived], got); err == nil {
			t.Errorf("%d bytes were taken for a frame", arrived)
		}
	}
}
