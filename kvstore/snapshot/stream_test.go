package snapshot

import (
	"bytes"
	"cmp"
	"math/rand/v2"
	"testing"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage"
)

// parts serves requests from storage directly, and notes the most data that one batch moved.
type parts struct {
	held    []*storage.Dense
	largest int
}

func (p *parts) Tell(key *protocol.Layout, requests []Request) error {
	return p.Ask(key, requests, func(int, protocol.Message) error { return nil })
}

func (p *parts) Ask(_ *protocol.Layout, requests []Request, take func(int, protocol.Message) error) (err error) {
	p.largest = max(p.largest, len(requests)*wire.MaxPayloadBytes)
	for i, request := range requests {
		var reply protocol.Message = new(protocol.Done)
		served := p.held[request.Part].Serve(request.Message, func(message protocol.Message, _ *buffer.Buffer) { reply = message })
		err = cmp.Or(err, served, take(i, reply))
	}
	return err
}

func place(t *testing.T, spec tensor.Spec, loops ...int) (*protocol.Layout, *parts) {
	key := &protocol.Layout{Form: protocol.Form{Spec: spec}, Grid: placement.GridOf(spec, false), Parts: placement.NewBalancer(placement.NewMap(loops)).Place(placement.GridOf(spec, false), spec.DType)}
	servers, pool := new(parts), new(buffer.Pool)
	t.Cleanup(pool.Close)
	for _, part := range key.Parts {
		dense := storage.NewDense(pool, key, part)
		for range part.Chunks {
			if err := dense.Fill(nil); err != nil {
				t.Fatal(err)
			}
		}
		servers.held = append(servers.held, dense)
	}
	return key, servers
}

func TestAPlaneMovesBetweenLayoutsInBoundedBatches(t *testing.T) {
	spec := tensor.Spec{DType: tensor.Float32, Shape: []int64{2501, 1000}}
	original := make([]byte, spec.Bytes())
	_, _ = rand.NewChaCha8([32]byte{1}).Read(original)
	data := original
	for _, loops := range [][]int{{1}, {2, 8, 1}} {
		key, servers := place(t, spec, loops...)
		stream := Stream{Servers: servers}
		var value, absent bytes.Buffer
		err := cmp.Or(stream.WritePlane(key, protocol.ValuePlane, "", bytes.NewReader(data)),
			stream.ReadPlane(key, protocol.ValuePlane, "", &value), stream.ReadPlane(key, protocol.FirstSlotPlane, "adam", &absent))
		data = value.Bytes()
		if err != nil || !bytes.Equal(data, original) || !bytes.Equal(absent.Bytes(), make([]byte, len(original))) || servers.largest > batchBytes {
			t.Fatalf("on loops %v, in batches of up to %d bytes, the planes differ: %v", loops, servers.largest, err)
		}
	}
}
