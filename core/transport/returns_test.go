package transport_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/shm"
	"github.com/gradwire/gradwire/core/wire"
)

// The asker numbers its frames. The other end answers some in place, some by a frame, and some not at all.
func TestAnswersInPlaceArriveWholeAndBeforeLaterFrames(t *testing.T) {
	const count = 400
	asker, other := connectShared(shm.MinRingBytes)(t)
	defer asker.Close()
	random := rand.New(rand.NewPCG(1, 0))
	payload := func(number uint32, answered byte) []byte {
		return bytes.Repeat([]byte{byte(number) + answered}, 1+int(number)*7919%(100<<10))
	}
	var inPlace, byFrame []uint32
	sent, taken, returned := uint32(0), 0, 0
	answer := func() {
		var frame wire.Frame
		if arrived, err := other.Receive(&frame); !arrived || !other.Ready() {
			must(t, err)
			return
		}
		number := frame.Chunk
		if !bytes.Equal(frame.Payload, payload(number, 0)) || frame.Returnable != (number%4 != 0) {
			t.Fatalf("frame %d arrived changed", number)
		}
		if frame.Returnable && number%3 != 0 {
			copy(frame.Payload, payload(number, 1))
			frame.Kind, inPlace = 1, append(inPlace, number)
			other.(transport.Neighbor).Return(&frame)
		}
		if other.Consume(); number%5 == 0 {
			other.Send(&wire.Frame{Header: wire.Header{Service: wire.ServiceEngine, Chunk: number}}, nil)
			byFrame = append(byFrame, number)
		}
		taken++
	}
	collect := func() error {
		var frame wire.Frame
		arrived, err := asker.Receive(&frame)
		switch {
		case !arrived:
			return err
		case frame.Kind == 1 && frame.Chunk == inPlace[0] && bytes.Equal(frame.Payload, payload(frame.Chunk, 1)):
			inPlace, returned = inPlace[1:], returned+1
		case frame.Kind == 0 && frame.Chunk == byFrame[0] && (len(inPlace) == 0 || inPlace[0] > frame.Chunk):
			byFrame = byFrame[1:]
		default:
			t.Fatalf("the answer to frame %d is wrong, or out of turn", frame.Chunk)
		}
		asker.Consume()
		return nil
	}
	for turn := 0; taken < count; turn++ {
		switch choice := random.IntN(3); {
		case turn > 100*count:
			t.Fatalf("the link is stuck after %d frames", taken)
		case choice == 0 && sent < count && asker.Ready():
			asker.Send(&wire.Frame{Header: wire.Header{Service: wire.ServiceEngine, Chunk: sent}, Payload: payload(sent, 0), Returnable: sent%4 != 0}, nil)
			sent++
		case choice == 1:
			answer()
		default:
			must(t, collect())
		}
	}
	other.Close()
	var err error
	for asker.Notify(); err == nil; asker.Notify() {
		err = collect()
	}
	if !errors.Is(err, transport.ErrClosed) || len(inPlace)+len(byFrame) > 0 || returned < count/3 {
		t.Errorf("%d answers came in place, %d never came, and the link ended with %v", returned, len(inPlace)+len(byFrame), err)
	}
}
