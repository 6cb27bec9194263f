package protocol

import (
	"bytes"
	"testing"

	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/placement"
)

const fuzzServers = 3

type encodable interface{ Append(wire.Fields) wire.Fields }

type fullTerms Terms

func (t fullTerms) Append(fields wire.Fields) wire.Fields {
	return fields.Bytes(t.Optimizer).Bytes(t.Codec).Int(int(t.Nonce)).Int(int(t.Op))
}

func fromReader[T encodable](read func(*wire.Reader) T) func([]byte) (encodable, error) {
	return func(meta []byte) (encodable, error) {
		reader := wire.Read(meta)
		decoded := read(&reader)
		return decoded, reader.Err()
	}
}

// FuzzMeta requires whatever a decoder accepts to survive being encoded and decoded again.
func FuzzMeta(f *testing.F) {
	spec := tensor.Spec{DType: tensor.Float32, Shape: []int64{1000, 300}}
	state := State{Class: "adam", Steps: 3, Planes: []Plane{ValuePlane, FirstSlotPlane}}
	formats := []struct {
		seed encodable
		read func([]byte) (encodable, error)
	}{
		{Greeting{Members: []int{0, 1}, Servers: []int{2}}, func(meta []byte) (encodable, error) { return ReadGreeting(meta) }},
		{&Layout{Name: "3", Spec: spec, Parts: make(placement.Balancer, fuzzServers).Place(spec)},
			func(meta []byte) (encodable, error) { return ReadLayout(meta, fuzzServers) }},
		{fullTerms{Codec: []byte("codec"), Nonce: 5, Op: reduce.Mean}, func(meta []byte) (encodable, error) {
			terms, err := ReadTerms(&wire.Frame{Header: wire.Header{Flags: FullTerms}, Meta: meta})
			return fullTerms(terms), err
		}},
		{state, fromReader(ReadState)},
		{TableState{State: state}, fromReader(ReadTableState)},
		{Feedback{Codec: "topk", Rate: 0.1}, fromReader(ReadFeedback)},
	}
	for index, format := range formats {
		meta := format.seed.Append(nil)
		if _, err := format.read(meta); err != nil {
			f.Fatalf("%+v: %v", format.seed, err)
		}
		f.Add(uint8(index), []byte(meta))
	}
	f.Fuzz(func(t *testing.T, index uint8, meta []byte) {
		read := formats[int(index)%len(formats)].read
		first, err := read(meta)
		if err != nil {
			return
		}
		if second, err := read(first.Append(nil)); err != nil || !bytes.Equal(first.Append(nil), second.Append(nil)) {
			t.Fatalf("%+v came back as %+v, %v", first, second, err)
		}
	})
}

func FuzzRows(f *testing.F) {
	f.Add(true, true, uint16(16), uint32(3), uint16(88))
	f.Fuzz(func(t *testing.T, ids, counts bool, rowBytes uint16, rows uint32, payloadBytes uint16) {
		format := RowFormat{IDs: ids, Counts: counts, RowBytes: int(rowBytes)}
		frame := wire.Frame{Header: wire.Header{Chunk: rows}, Payload: tensor.BytesOf(make([]int64, payloadBytes/8+1))[:payloadBytes]}
		if format.Bytes(1) == 0 || format.Check(&frame) != nil {
			return
		}
		batch, count := format.View(frame.Payload, int(rows)), int(rows)
		if ids && len(batch.IDs) != count || counts && len(batch.Counts) != count || len(batch.Rows) != count*format.RowBytes {
			t.Fatalf("%+v misread %d rows", format, count)
		}
	})
}
