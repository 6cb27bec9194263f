package wire

import (
	"bytes"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
)

// A change to this layout needs a new Protocol.
func TestHeaderLayout(t *testing.T) {
	frame := Frame{
		Header: Header{
			Sequence: 0x0b0a0908, Acknowledged: 0x0f0e0d0c, Service: 0x10, Kind: 0x11, Flags: 0x1312, Priority: 0x17161514,
			Group: 0x1f1e1d1c1b1a1918, Ticket: 0x2726252423222120, Key: 0x2b2a2928, Chunk: 0x2f2e2d2c,
			Turn: 0x3736353433323130, Step: 0x3b3a3938, Partition: 0x3f3e3d3c, Epoch: 0x0706,
		},
		Meta: []byte("abc"), Payload: []byte("12345"),
	}
	want := []byte{5, 0, 0, 0, 3, 0}
	for len(want) < HeaderBytes {
		want = append(want, byte(len(want)))
	}
	got := make([]byte, HeaderBytes)
	if frame.PutHeader(got); !bytes.Equal(got, want) {
		t.Errorf("got %x, want %x", got, want)
	}
	encoded := append(want, "abc.....12345..."...)
	extent, err := ReadExtent(encoded, 8)
	if err != nil || extent.End != len(encoded) {
		t.Fatal(extent, err)
	}
	var parsed Frame
	if parsed.Parse(encoded, extent); parsed.Header != frame.Header || string(parsed.Meta) != "abc" || string(parsed.Payload) != "12345" {
		t.Errorf("parsed %+v", parsed)
	}
}

func TestLimits(t *testing.T) {
	if end := Measure(MaxMetaBytes, MaxPayloadBytes, 64).End; end != MaxFrameBytes {
		t.Errorf("the largest frame has %d bytes", end)
	}
	for _, lengths := range []string{"\x01\x00\x04\x00\x00\x00\x00\x00", "\x00\x00\x00\x00\x01\x80\x00\x00", strings.Repeat("\xff", 8)} {
		if _, err := ReadExtent([]byte(lengths), 8); err == nil {
			t.Errorf("%x was accepted", lengths)
		}
	}
}

func TestFieldsRoundTripAndEveryTruncationFails(t *testing.T) {
	spec := tensor.Spec{DType: tensor.BFloat16, Shape: []int64{0, 1 << 40}}
	encoded := Fields{}.Int(math.MaxInt).Text("clé").Bytes([]byte{0}).Ints([]int{300, 0}).Spec(spec).
		Failure(nil).Failure(status.Errorf(status.Mismatch, "why"))
	for length := range len(encoded) + 1 {
		r := Read(encoded[:length])
		same := r.Int(math.MaxInt) == math.MaxInt && r.Text() == "clé" && bytes.Equal(r.Bytes(), []byte{0}) &&
			slices.Equal(r.Ints(300), []int{300, 0}) && r.Spec().Equal(spec) && r.Failure() == nil
		failure := r.Failure()
		same = same && status.CodeOf(failure) == status.Mismatch && failure.Error() == "why"
		if whole := length == len(encoded); same != whole || (r.Err() == nil) != whole || len(r.Rest()) > 0 {
			t.Errorf("with %d of %d bytes: same is %v, and the error is %v", length, len(encoded), same, r.Err())
		}
	}
}

func TestReadersKeepTheirBoundsOnNoise(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 20000 {
		noise := make([]byte, random.IntN(16))
		for i := range noise {
			noise[i] = byte(random.Uint32()) >> random.IntN(8)
		}
		r := Read(noise)
		if r.Spec().Check() != nil || len(r.Ints(9)) > len(noise) || r.Int(5) > 5 || len(r.Bytes()) > len(noise) {
			t.Fatalf("%x broke a bound", noise)
		}
	}
}

func TestALongFailureIsCutBetweenCharacters(t *testing.T) {
	encoded := Fields{}.Failure(errors.New(strings.Repeat("€", MaxMetaBytes)))
	r := Read(encoded)
	if err := r.Failure(); len(encoded) > MaxMetaBytes/2 || status.CodeOf(err) != status.Internal || !utf8.ValidString(err.Error()) {
		t.Errorf("%d bytes: %.20v", len(encoded), err)
	}
}

func TestHeldOwnsItsBytes(t *testing.T) {
	frame := Frame{Header: Header{Key: 7}, Meta: []byte("meta"), Payload: []byte("payload")}
	held := Hold(&frame)
	clear(frame.Meta)
	clear(frame.Payload)
	if held.Key != 7 || string(held.Meta) != "meta" || string(held.Payload) != "payload" {
		t.Errorf("it holds %+v", held.Frame)
	}
	held.Drop()
	held.Drop()
}
