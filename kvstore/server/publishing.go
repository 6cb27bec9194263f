package server

import (
	"fmt"
	"maps"
	"slices"

	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/published"
	"github.com/gradwire/gradwire/kvstore/replica"
	"github.com/gradwire/gradwire/kvstore/versions"
)

// publishedIn gives the versions of a partition that the loop owns.
func (g *group) publishedIn(partition int) *published.Part {
	if g.epoch != nil {
		return g.epoch.copies.partition(partition).published
	}
	if g.published[partition] == nil {
		g.published[partition] = published.New()
	}
	return g.published[partition]
}

// changeVersions takes the record's buffers, and calls then once it is committed.
func (g *group) changeVersions(partition int, record published.Record, then func()) error {
	if g.epoch != nil {
		g.epoch.copies.log.Propose(partition, replica.Record{Object: versionsObject, Meta: record.Meta, Payload: record.Payload}, then)
		return nil
	}
	defer record.Release()
	if err := g.publishedIn(partition).Apply(record); err != nil {
		return err
	}
	then()
	return nil
}

func (g *group) checkVersionsAt(partition int, numbers bool) error {
	if !g.owns(partition) || numbers && partition != protocol.DirectoryPartition {
		return wire.Malformed("a message about a version came to the wrong partition, %d", partition)
	}
	return nil
}

// receiveFromPublisher takes a PutBlock, a Publish or a Numbered.
func (g *group) receiveFromPublisher(sender int, address protocol.Address, message protocol.Message) error {
	publish, numbers := message.(*protocol.Publish)
	if err := g.checkVersionsAt(address.Partition, numbers); err != nil {
		return err
	}
	if put, puts := message.(*protocol.PutBlock); puts {
		return g.putBlock(sender, address, put)
	}
	record := published.RecordOf(g.session(sender), message)
	if !numbers {
		return g.changeVersions(address.Partition, record, g.replier(sender, address.Ticket))
	}
	if len(publish.Partitions) == 0 || slices.Max(publish.Partitions) >= len(g.routes.Primaries) {
		return wire.Malformed("a version is in partitions that do not exist")
	}
	id, peer := publish.Head.ID, g.members[sender].peer
	return g.changeVersions(address.Partition, record, func() {
		if g.members[sender].peer == peer {
			g.post(sender, protocol.Address{Ticket: address.Ticket}, new(g.publishedIn(address.Partition).NumberOf(sender, id)))
		}
		g.server.announceVersion()
	})
}

// putBlock refuses a block for which there is no memory, and the store goes on.
func (g *group) putBlock(sender int, address protocol.Address, put *protocol.PutBlock) error {
	if len(put.Data) == 0 || len(put.Data) > versions.BlockBytes {
		return wire.Malformed("a block of a version has %d bytes", len(put.Data))
	}
	if g.server.deltaScratch == nil {
		g.server.deltaScratch = make([]byte, versions.BlockBytes)
	}
	session := g.session(sender)
	record, err := g.publishedIn(address.Partition).RecordOfBlock(session, *put, g.Pool, g.server.deltaScratch)
	if err == nil && g.epoch != nil {
		// The log would make this copy itself, and stop if it could not.
		err = g.Pool.Unshare(&record.Payload[0])
	}
	if err != nil {
		record.Release()
		g.post(sender, protocol.Address{Ticket: address.Ticket}, &protocol.Done{Refusal: fmt.Errorf("%s has no room for it: %w", g.Server, err)})
		return nil
	}
	reply := g.replier(sender, address.Ticket)
	return g.changeVersions(address.Partition, record, func() {
		reply()
		if g.hasDeparted(session) {
			g.findOrphans()
		}
	})
}

func (g *group) hasDeparted(session protocol.Session) bool {
	return g.server.site.HasDeparted(g.id, g.Members[session.Member], session.Incarnation)
}

// orphan is one partition's draft of a version whose publisher has departed.
type orphan struct {
	partition int
	version   uint64
}

// findOrphans asks for the fate of each, unless this epoch is asking already. Its publisher may have had it numbered.
func (g *group) findOrphans() {
	partitions := slices.Sorted(maps.Keys(g.published))
	if g.epoch != nil {
		partitions = g.epoch.led
	}
	for _, partition := range partitions {
		for _, draft := range g.publishedIn(partition).Drafts() {
			if found := (orphan{partition, draft.Version}); !g.orphans[found] && g.hasDeparted(draft.Publisher) {
				g.orphans[found] = true
				draft.Partition = partition
				g.postToPartition(0, protocol.DirectoryPartition, &draft)
			}
		}
	}
}

// decideOrphan answers only once it is committed that the publisher can number nothing more.
func (g *group) decideOrphan(partition int, asked protocol.Orphaned) error {
	if err := g.checkVersionsAt(partition, true); err != nil {
		return err
	}
	if asked.Partition >= len(g.routes.Primaries) {
		return wire.Malformed("partition %d does not exist, and asked about a version", asked.Partition)
	}
	return g.changeVersions(partition, published.RecordOf(protocol.Session{}, &asked), func() {
		g.postToPartition(0, asked.Partition, &protocol.Fate{Numbered: g.publishedIn(partition).NumberOf(asked.Publisher.Member, asked.Version)})
	})
}

func (g *group) settleOrphan(partition int, fate protocol.Numbered) error {
	if err := g.checkVersionsAt(partition, false); err != nil {
		return err
	}
	// A block that is still on its way makes a new draft, which is asked about again.
	return g.changeVersions(partition, published.RecordOf(protocol.Session{}, &fate), func() { delete(g.orphans, orphan{partition, fate.Version}) })
}

// Published gives the versions of a partition that this loop is serving, or nil. It is for the simulator's checks.
func (s *Server) Published(id uint64, partition int) *published.Part {
	g := s.groups[id]
	if c := s.replicated[id]; c != nil {
		g = c.epoch.group
	}
	if g == nil || !g.owns(partition) {
		return nil
	}
	return g.publishedIn(partition)
}
