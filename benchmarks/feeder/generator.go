package main

import (
	"slices"

	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/loopback"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// generator is a link that replays frames from memory. Of what it is sent, it keeps only the data of a reply.
type generator struct {
	loopback.Link // for the methods that do nothing
	prepared      []wire.Frame
	playing       []wire.Frame
	done          chan []byte
}

func (g *generator) add(to protocol.Address, message protocol.Message) {
	var frame wire.Frame
	new(protocol.Encoder).Encode(&frame, wire.ServiceKeyServer, to, message)
	g.prepared = append(g.prepared, frame)
}

// start needs the loop's lock.
func (g *generator) start() { g.playing, g.prepared = g.prepared, nil }

func (g *generator) Receive(frame *wire.Frame) (bool, error) {
	if len(g.playing) == 0 {
		return false, nil
	}
	*frame = g.playing[0]
	return true, nil
}

func (g *generator) Consume()      { g.playing = g.playing[1:] }
func (g *generator) Arm(bool) bool { return len(g.playing) == 0 }

func (g *generator) Send(frame *wire.Frame, _ transport.Lender) {
	if frame.Ticket != 0 {
		g.done <- slices.Clone(frame.Payload)
	}
}
