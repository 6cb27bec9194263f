package wire

import (
	"bytes"
	"errors"
	"math"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/tensor"
)

func FuzzFrame(f *testing.F) {
	seed := Frame{Header: Header{Service: ServiceKeyServer, Kind: 5, Group: 7, Turn: 9}, Meta: []byte("abc"), Payload: make([]byte, 24)}
	encoded := make([]byte, Measure(len(seed.Meta), len(seed.Payload), 64).End)
	seed.PutHeader(encoded)
	f.Add(encoded, uint8(3))
	f.Add(bytes.Repeat([]byte{0xff}, HeaderBytes), uint8(0))
	f.Fuzz(func(t *testing.T, encoded []byte, shift uint8) {
		if len(encoded) < HeaderBytes {
			return
		}
		alignment := 8 << (shift % 4)
		extent, err := ReadExtent(encoded, alignment)
		if err != nil {
			return
		}
		if extent.End > MaxFrameBytes || extent.PayloadStart%alignment != 0 {
			t.Fatalf("%+v was accepted", extent)
		}
		var frame Frame
		frame.Parse(append(slices.Clip(encoded), make([]byte, extent.End)...)[:extent.End:extent.End], extent)
		again := make([]byte, HeaderBytes)
		if frame.PutHeader(again); !bytes.Equal(again, encoded[:HeaderBytes]) {
			t.Fatalf("the header % x came back as % x", encoded[:HeaderBytes], again)
		}
	})
}

// rewriters each read one kind of field and write it again.
var rewriters = []func(*Reader, Fields) Fields{
	func(r *Reader, f Fields) Fields { return f.Int(r.Int(math.MaxInt)) },
	func(r *Reader, f Fields) Fields { return f.Bool(r.Bool()) },
	func(r *Reader, f Fields) Fields { return f.Text(r.Text()) },
	func(r *Reader, f Fields) Fields { return f.Ints(r.Ints(1000)) },
	func(r *Reader, f Fields) Fields { return f.Spec(r.Spec()) },
	func(r *Reader, f Fields) Fields { return f.Failure(r.Failure()) },
}

func FuzzFields(f *testing.F) {
	spec := tensor.Spec{DType: tensor.Float32, Shape: []int64{3, 4}}
	f.Add([]byte{0, 1, 2, 3, 4, 5}, []byte(Fields(nil).Int(300).Bool(true).Text("key").Ints([]int{1, 2}).Spec(spec).Failure(errors.New("no"))))
	f.Fuzz(func(t *testing.T, kinds, encoded []byte) {
		rewrite := func(encoded []byte) (fields Fields, err error) {
			reader := Read(encoded)
			for _, kind := range kinds {
				fields = rewriters[int(kind)%len(rewriters)](&reader, fields)
			}
			return fields, reader.Err()
		}
		first, err := rewrite(encoded[:min(len(encoded), maxMessageBytes)])
		if err != nil {
			return
		}
		if second, err := rewrite(first); err != nil || !bytes.Equal(first, second) {
			t.Fatalf("% x came back as % x, %v", first, second, err)
		}
	})
}
