package protocol

import (
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/ids"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

func roundTrip(t *testing.T, message Message) Message {
	var encoder Encoder
	var decoder Decoder
	var frame wire.Frame
	to := Address{Group: 1, Epoch: 2, Key: 3, Partition: 4, Ticket: 5}
	encoder.Encode(&frame, wire.ServiceKeyServer, to, message)
	address, decoded, err := decoder.Decode(&frame)
	if err != nil || address != to {
		t.Fatalf("%T came back at %+v: %v", message, address, err)
	}
	return decoded
}

// populate gives every field of a message a value that is not zero, so that one which code leaves out shows.
func populate(field reflect.Value) {
	spec := tensor.Spec{DType: tensor.Float32, Shape: []int64{1000, 300}}
	special := map[reflect.Type]any{
		reflect.TypeFor[error]():           &status.Error{Code: status.Mismatch, Message: "no"},
		reflect.TypeFor[Message]():         &Fill{Index: 1, Data: []byte{2}},
		reflect.TypeFor[Form]():            Form{Spec: spec},
		reflect.TypeFor[*table.Spec]():     &table.Spec{Dim: 3, MaxRows: 7},
		reflect.TypeFor[table.Precision](): table.BFloat16,
		reflect.TypeFor[*Layout](): &Layout{Name: "w", ID: 9, Form: Form{Spec: spec}, Grid: placement.GridOf(spec, false),
			Parts: placement.NewBalancer(placement.NewMap([]int{1, 2})).Place(placement.GridOf(spec, false), spec.DType)},
	}
	if value, found := special[field.Type()]; found {
		field.Set(reflect.ValueOf(value))
		return
	}
	switch field.Kind() {
	case reflect.Struct:
		for i := range field.NumField() {
			populate(field.Field(i))
		}
	case reflect.Slice:
		field.Set(reflect.MakeSlice(field.Type(), 1, 1))
		populate(field.Index(0))
	case reflect.Array:
		for i := range field.Len() {
			populate(field.Index(i))
		}
	case reflect.Bool:
		field.SetBool(true)
	case reflect.String:
		field.SetString("text")
	default:
		field.Set(reflect.ValueOf(3).Convert(field.Type()))
	}
}

// The greeting once listed its nodes one by one, and from about 8,000 workers on it overflowed its frame.
func TestAGreetingFitsAFrameInAnyJob(t *testing.T) {
	shuffled := rand.New(rand.NewPCG(1, 2)).Perm(ids.Limit)
	inOrder := slices.Sorted(slices.Values(shuffled))
	for _, c := range []struct {
		spec      GroupSpec
		mostBytes int
	}{
		{GroupSpec{Members: inOrder[:8500], Servers: inOrder[:8500]}, 32},
		{GroupSpec{Members: inOrder[:60000], Servers: inOrder[60000:]}, 32},
		{GroupSpec{Members: shuffled, Servers: shuffled}, wire.MaxPayloadBytes},
	} {
		var frame wire.Frame
		greeting := &Greet{GroupSpec: c.spec}
		new(Encoder).Encode(&frame, wire.ServiceKeyServer, Address{}, greeting)
		if len(frame.Meta) > wire.MaxMetaBytes || len(frame.Meta)+len(frame.Payload) > c.mostBytes {
			t.Errorf("with %d members it has %d bytes of fields and %d of data", len(c.spec.Members), len(frame.Meta), len(frame.Payload))
		}
		if !reflect.DeepEqual(roundTrip(t, greeting), greeting) {
			t.Errorf("with %d members it came back changed", len(c.spec.Members))
		}
	}
}

func sample(kind int) Message {
	message := newMessage(kind)
	populate(reflect.ValueOf(message).Elem())
	return message
}

func TestEveryFieldOfEveryMessageTravels(t *testing.T) {
	for kind := range kinds {
		for _, copied := range []Message{roundTrip(t, sample(kind)), Clone(sample(kind))} {
			if !reflect.DeepEqual(copied, sample(kind)) {
				t.Errorf("%T: sent %+v, got %+v", copied, sample(kind), copied)
			}
		}
	}
}

// FuzzMessages requires whatever the decoder accepts to survive being encoded and decoded again.
func FuzzMessages(f *testing.F) {
	for kind := range kinds {
		var frame wire.Frame
		new(Encoder).Encode(&frame, wire.ServiceKeyServer, Address{}, sample(kind))
		f.Add(frame.Kind, frame.Meta, frame.Payload)
	}
	f.Fuzz(func(t *testing.T, kind uint8, meta, payload []byte) {
		_, first, err := new(Decoder).Decode(&wire.Frame{Header: wire.Header{Kind: kind}, Meta: meta, Payload: payload})
		if err != nil {
			return
		}
		var before, after wire.Frame
		second := roundTrip(t, first)
		new(Encoder).Encode(&before, 0, Address{}, second)
		new(Encoder).Encode(&after, 0, Address{}, roundTrip(t, second))
		if !reflect.DeepEqual(before, after) {
			t.Fatalf("%+v did not come back", first)
		}
	})
}

func FuzzRows(f *testing.F) {
	f.Add(true, true, uint16(16), uint32(3), uint16(88))
	f.Fuzz(func(t *testing.T, ids, counts bool, rowBytes uint16, rows uint32, payloadBytes uint16) {
		format, count := RowFormat{IDs: ids, Counts: counts, RowBytes: int(rowBytes)}, int(rows)
		if format.Bytes(1) == 0 {
			return
		}
		batch, err := format.Read(tensor.BytesOf(make([]int64, payloadBytes/8+1))[:payloadBytes], count)
		if err == nil && (ids && len(batch.IDs) != count || counts && len(batch.Counts) != count || len(batch.Rows) != count*format.RowBytes) {
			t.Fatalf("%+v misread %d rows", format, count)
		}
	})
}
