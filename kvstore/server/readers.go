package server

import (
	"fmt"
	"slices"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/gateway"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/reads"
	"github.com/gradwire/gradwire/kvstore/relay/tracker"
)

// readers answers a node's readers. Its methods run on the gateway's goroutines, and take a loop's lock only for a
// bounded piece of work, never while they wait or write.
type readers struct{ node *node.Node }

// InstallReaders gives a node's gateway its handlers. It is for node.Process.Install.
func InstallReaders(n *node.Node) {
	readers{n}.installVersions(n.Readers)
	tracker.Install(n.Readers)
	readers{n}.installKeys(n.Readers)
}

// onGroup runs work under the lock of the loop that serves a partition. The group is nil if no member has used that loop yet.
func (r readers) onGroup(at reads.At, work func(*group) error) error {
	var err error = &gateway.NotHere{Reason: fmt.Sprintf("partition %d is not being served in epoch %d", at.Partition, at.Epoch)}
	r.node.OnLoop(at.Loop, func(own node.Server) {
		s, serves := own.(*Server)
		if !serves || at.Partition < 0 || s.site.IsDissolved(at.Group) {
			return
		}
		g := s.groups[at.Group]
		c := s.replicated[at.Group]
		if c != nil && c.epoch.phase == serving {
			g = c.epoch.group
		}
		switch {
		case g == nil && (at.Epoch == protocol.StaticEpoch || c != nil && c.isUnused(at)):
			err = work(nil)
		case g == nil || g.routes.Epoch != at.Epoch || !g.owns(at.Partition):
		case g.failure != nil:
			err = status.Errorf(status.PeerLost, "%v", g.failure)
		default:
			err = work(g)
		}
	})
	return err
}

// isUnused reports whether this loop leads a directory that has committed no key and no version. An epoch is served only
// once every member has used the store, which readers need not wait for to hear that it is empty.
func (c *copies) isUnused(at reads.At) bool {
	if at.Partition != protocol.DirectoryPartition || c.epoch.routes.Epoch != at.Epoch || !slices.Contains(c.epoch.led, at.Partition) || !c.log.IsReady(at.Partition) {
		return false
	}
	held := c.partition(at.Partition)
	return held.catalog.Empty() && held.published.Latest().Number == 0
}
