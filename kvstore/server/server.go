// Package server is the shell around the shards: it turns frames into their events, and their effects into frames.
//
// Each loop of each node runs one Server, which holds that loop's partitions of every group. Servers share nothing,
// and a loop's lock guards its own. A server learns of a group from the first member that greets it, or from the
// first map of one that is replicated.
package server

import (
	"iter"
	"maps"
	"slices"
	"time"

	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/shard"
)

// Server is one loop's share of every group's keys.
type Server struct {
	site   *node.Site
	groups map[uint64]*group // that have one copy
	// The replicated groups, from their first maps on.
	replicated map[uint64]*copies
	early      map[uint64]*early
	program    *Program // nil unless a server program started this node

	disk    disk
	watches watches
	decoder protocol.Decoder
	// An answer is encoded while other messages are posted, so each has its own encoder.
	posts, answers protocol.Encoder
	effects        shard.Effects
	closedRounds   uint64
	deltaScratch   []byte
	// versionAwaited is nil unless a reader has asked for the newest version since that was numbered.
	versionAwaited chan struct{}
	// storedBytes stands for the sum over all parts until storedUntil.
	storedBytes int
	storedUntil time.Time
}

// Install is for node.Process.InstallServer.
func Install(site *node.Site) node.Server { return install(site, nil) }

func install(site *node.Site, program *Program) *Server {
	s := &Server{site: site, groups: map[uint64]*group{}, replicated: map[uint64]*copies{}, early: map[uint64]*early{}, program: program}
	s.disk.server = s
	site.Loop.Handle(wire.ServiceReplica, s.receiveRecords)
	site.Loop.Handle(wire.ServiceKeyServer, s.receive)
	return s
}

func (s *Server) receive(from *loop.Peer, frame *wire.Frame) error {
	g := s.groups[frame.Group]
	if g == nil && frame.Epoch > protocol.StaticEpoch {
		return s.receiveReplicated(from, frame)
	}
	address, message, err := s.decoder.Decode(frame)
	if err != nil {
		return err
	}
	if greeting, greets := message.(*protocol.Greet); greets && !s.site.IsDissolved(address.Group) {
		if g == nil {
			if g, err = newStaticGroup(s, address.Group, greeting.GroupSpec); err != nil {
				return err
			}
			s.groups[g.id] = g
		}
		return g.greet(from, greeting)
	}
	if g == nil {
		return nil // These are the last frames of a group that has dissolved.
	}
	return g.receive(from, address, message)
}

// Departed implements node.Server.
func (s *Server) Departed(id uint64) {
	for _, each := range slices.Sorted(maps.Keys(s.groups)) {
		if id == node.AllGroups || id == each {
			s.groups[each].findDeparted()
		}
	}
	for _, each := range slices.Sorted(maps.Keys(s.replicated)) {
		if id == node.AllGroups || id == each {
			s.replicated[each].epoch.departed()
		}
	}
}

// Dissolved implements node.Server.
func (s *Server) Dissolved(id uint64) {
	if g := s.groups[id]; g != nil {
		g.free()
		delete(s.groups, id)
	}
	if c := s.replicated[id]; c != nil {
		c.free()
		delete(s.replicated, id)
	}
	s.takeEarly(id, func(*earlyFrame) {})
}

// Close implements node.Server.
func (s *Server) Close() {
	for _, id := range slices.Concat(slices.Collect(maps.Keys(s.groups)), slices.Collect(maps.Keys(s.replicated))) {
		s.Dissolved(id)
	}
}

// StoredBytes implements node.Server. It counts backups too. Monitors ask every second, and adding up a million parts can
// take that long. So a sum of many parts is reused, until it has cost a hundredth of the loop's time.
func (s *Server) StoredBytes() (bytes int) {
	const manyParts = 1 << 16
	begun, parts := s.site.Now(), 0
	if begun.Before(s.storedUntil) {
		return s.storedBytes
	}
	for _, g := range s.groups {
		parts += len(g.shards)
		for _, h := range g.shards {
			bytes += h.shard.Bytes()
		}
		for _, part := range g.published {
			bytes += part.Bytes()
		}
	}
	for _, c := range s.replicated {
		for _, p := range c.partitions {
			parts += len(p.parts)
		}
		bytes += c.storedBytes()
	}
	if parts >= manyParts {
		s.storedBytes = bytes
		s.storedUntil = begun.Add(100 * s.site.Now().Sub(begun))
	}
	return bytes
}

// ClosedRounds implements node.Server. A key's round counts once for each of its parts.
func (s *Server) ClosedRounds() uint64 { return s.closedRounds }

// mostInspected bounds the shards of a group that one call of OpenRounds asks, since it runs at every tick and holds the loop up.
const mostInspected = 4096

// OpenRounds implements node.Server.
func (s *Server) OpenRounds() iter.Seq[scheduler.Wait] {
	return func(yield func(scheduler.Wait) bool) {
		groups := slices.Collect(maps.Values(s.groups))
		for _, c := range s.replicated {
			if c.epoch.group != nil {
				groups = append(groups, c.epoch.group)
			}
		}
		for _, g := range groups {
			g.pruneActive()
			for i, inspected := 0, 0; g.failure == nil && i < len(g.active) && inspected < mostInspected; i++ {
				if !g.active[i].shard.Active() {
					continue
				}
				inspected++
				if wait := g.active[i].wait(); len(wait.Awaiting) > 0 && !yield(wait) {
					return
				}
			}
		}
	}
}
