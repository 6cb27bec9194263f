package kvstore

import (
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/engine"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// workers routes servers' frames to a node's stores.
type workers struct {
	stores map[uint64]*Store
}

// Departed implements core.Service. Only a server knows whether a departed member is still needed.
func (*workers) Departed(uint64) {}

// Dissolved implements core.Service. A store goes when it is abandoned.
func (*workers) Dissolved(uint64) {}

func (w *workers) handle(from *engine.Peer, frame *wire.Frame) error {
	s := w.stores[frame.Group]
	if s == nil {
		return nil
	}
	reader := wire.Read(frame.Meta)
	switch frame.Kind {
	case protocol.Placed:
		return s.takeLayout(frame)
	case protocol.Awaited:
		s.awaited = reader.Ints(config.MaxNodes)
		return reader.Err()
	case protocol.Value, protocol.Credit:
		return s.takeData(from, frame)
	case protocol.Reply:
		if asked := s.queries[frame.Ticket]; asked != nil {
			return asked.takeReply(from, frame)
		}
		return nil // it was withdrawn
	}
	failure := reader.Failure()
	switch channel := s.channel(frame.Key, from); {
	case failure == nil:
		return wire.Malformed("a worker got a frame of kind %d with no failure", frame.Kind)
	case frame.Kind == protocol.Fault && channel != nil && channel.key.async():
		channel.refuse(frame.Turn, failure)
	case frame.Kind == protocol.Fault:
		s.takeFault(channel, frame, failure)
	case frame.Kind == protocol.Stranded && channel != nil:
		channel.stranded, channel.ceiling = failure, frame.Turn
		channel.stream.Wake()
	default:
		s.Fail(failure)
	}
	return nil
}

func (s *Store) channel(id uint32, server *engine.Peer) *channel {
	if key := s.placed[id]; key != nil {
		for i := range key.channels {
			if key.channels[i].peer == server {
				return &key.channels[i]
			}
		}
	}
	return nil
}

func (s *Store) takeLayout(frame *wire.Frame) error {
	layout, err := protocol.ReadLayout(frame.Meta, len(s.Servers))
	if err != nil {
		return err
	}
	key := s.placing[layout.Name]
	if key == nil {
		return wire.Malformed("key %s was placed unasked", layout.Name)
	}
	key.place(layout, frame.Flags&protocol.Creator != 0)
	return nil
}

func (s *Store) takeData(from *engine.Peer, frame *wire.Frame) error {
	channel := s.channel(frame.Key, from)
	switch {
	case channel == nil:
		return wire.Malformed("key %d is not on the server that answered for it", frame.Key)
	case frame.Kind == protocol.Value:
		return channel.takeValue(frame)
	}
	channel.grant(frame.Turn)
	return nil
}

// takeFault takes a nil channel for a key whose layout has yet to come.
func (s *Store) takeFault(channel *channel, frame *wire.Frame, failure error) {
	known, failed := s.faultsOf(frame.Key), fault{protocol.RoundOf(&frame.Header), failure, frame.Ticket}
	hear := known.hear
	if frame.Flags&protocol.Refusal != 0 {
		hear = known.hearRefusal
	}
	switch {
	case !hear(failed.round):
	case channel == nil:
		known.keep(failed)
	default:
		channel.key.faults = known
		channel.takeFault(failed)
	}
}
