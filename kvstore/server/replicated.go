package server

import (
	"slices"

	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/replica"
)

// early has the frames of one group that have overtaken its map. A sender waits for an answer before it sends more.
type early struct {
	frames  []earlyFrame
	backlog wire.Backlog
}

type earlyFrame struct {
	from *loop.Peer
	wire.Waiting
}

// Remapped implements node.MapWatcher.
func (s *Server) Remapped(id uint64) {
	if s.replicated[id] == nil {
		s.replicated[id] = newCopies(s, id)
	}
	s.replicated[id].remap(s.site.Map(id))
	s.takeEarly(id, func(held *earlyFrame) {
		if held.from.Broken() {
			return
		}
		if err := s.receiveReplicated(held.from, &held.Frame); err != nil {
			held.from.Break(err)
		}
	})
}

func (s *Server) takeEarly(id uint64, take func(*earlyFrame)) {
	held := s.early[id]
	delete(s.early, id)
	for i := 0; held != nil && i < len(held.frames); i++ {
		take(&held.frames[i])
		held.frames[i].Drop()
	}
}

func (s *Server) hold(from *loop.Peer, frame *wire.Frame) error {
	if s.early[frame.Group] == nil {
		s.early[frame.Group] = new(early)
	}
	held := s.early[frame.Group]
	held.frames = append(held.frames, earlyFrame{from, held.backlog.Hold(frame)})
	if held.backlog.Bytes > wire.MaxBacklogBytes {
		return wire.Malformed("more than %d bytes came for an epoch that has not begun", wire.MaxBacklogBytes)
	}
	return nil
}

// receiveReplicated drops the frames of earlier epochs, which fences a member or a part that has yet to hear of this one.
func (s *Server) receiveReplicated(from *loop.Peer, frame *wire.Frame) error {
	if s.site.IsDissolved(frame.Group) {
		return nil
	}
	c := s.replicated[frame.Group]
	if c == nil || int16(frame.Epoch-c.epoch.routes.Epoch) > 0 {
		return s.hold(from, frame)
	}
	address, message, err := s.decoder.Decode(frame)
	if err != nil {
		return err
	}
	if failure, fails := message.(*protocol.Failure); fails {
		c.fail(failure.Cause)
		return nil
	}
	if address.Epoch != c.epoch.routes.Epoch {
		return nil
	}
	return c.epoch.receive(from, address, message)
}

func (s *Server) receiveRecords(from *loop.Peer, frame *wire.Frame) error {
	if c := s.replicated[frame.Group]; c != nil {
		return c.log.Receive(replica.Place{Node: from.ID, Loop: from.Loop}, frame)
	}
	return nil
}

// Fingerprints hashes what each of this loop's copies of a group has committed, by partition. Copies that have applied
// the same records have the same.
func (s *Server) Fingerprints(id uint64) map[int]uint64 {
	hashes := map[int]uint64{}
	if c := s.replicated[id]; c != nil {
		self := replica.Place{Node: s.site.Node.ID, Loop: s.site.Loop.Index}
		for number, partition := range s.site.Map(id).Partitions {
			if slices.Contains(partition.Copies(), self) {
				hashes[number] = c.fingerprint(number)
			}
		}
	}
	return hashes
}
