package server

import (
	"maps"
	"slices"

	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/replica"
	"github.com/gradwire/gradwire/kvstore/shard"
	"github.com/gradwire/gradwire/kvstore/storage/scratch"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// disk runs the transfers of one loop's tables, off that loop. It implements table.Disk.
type disk struct {
	server *Server
	// waiting has the shards that asked for a step once a transfer has ended.
	waiting []*hosted
	// peeks are readers' waits, at most one for each session.
	peeks []*peek
}

// Create implements table.Disk.
func (d *disk) Create() (table.File, error) {
	file, err := scratch.Create(d.server.site.Node.Config.Storage)
	if err != nil {
		return nil, err
	}
	return file, nil
}

// NewIndex implements table.Disk.
func (d *disk) NewIndex() table.Index { return scratch.NewIndex(d.server.site.Node.Config.Storage) }

// Start implements table.Disk. A table runs only a few transfers at a time, which bounds the goroutines.
func (d *disk) Start(run, finish func()) {
	site := d.server.site
	site.Node.Go(site.Node.Stop, func() {
		run()
		site.Loop.Do(func() {
			finish()
			d.wake()
		})
	})
}

func (d *disk) await(h *hosted) {
	if !h.awaitsDisk {
		h.awaitsDisk = true
		d.waiting = append(d.waiting, h)
	}
}

func (d *disk) wake() {
	d.peeks = slices.DeleteFunc(d.peeks, (*peek).advance)
	waiting := d.waiting
	d.waiting = nil
	for _, h := range waiting {
		h.awaitsDisk = false
		h.resumeReads()
		h.notify(0, shard.Changed{})
	}
	for _, id := range slices.Sorted(maps.Keys(d.server.replicated)) {
		d.server.replicated[id].log.Resume()
	}
}

type waitingRead struct {
	member  int
	peer    *loop.Peer
	ticket  uint64
	request *protocol.ReadSnapshot
}

// fetch reports whether a read's rows are in memory, and otherwise has resumeReads called.
func (h *hosted) fetch(request *protocol.ReadSnapshot) bool {
	if view := h.shard.View(request.Mark); view != nil && !view.Fetch(request) {
		h.group.server.disk.await(h)
		return false
	}
	return true
}

func (h *hosted) resumeReads() {
	for !h.freed && h.group.failure == nil && h.reads.Len() > 0 && h.fetch(h.reads.At(0).request) {
		read := h.reads.Pop()
		if h.group.members[read.member].peer != read.peer {
			continue
		}
		if err := h.readSnapshot(read.member, read.ticket, read.request); err != nil {
			read.peer.Break(err)
		}
	}
}

func (c *copies) part(number int, object uint64) *shard.Copy {
	if object < firstKeyObject {
		return nil
	}
	return c.partition(number).parts[uint32(object-firstKeyObject)]
}

// Prepared implements replica.Pacer.
func (c *copies) Prepared(number int, record replica.Record) bool {
	part := c.part(number, record.Object)
	return part == nil || part.Prepared(shard.Record{Meta: record.Meta, Payload: record.Payload})
}

// Congested implements replica.Pacer.
func (c *copies) Congested(number int, object uint64) bool {
	part := c.part(number, object)
	return part != nil && part.Congested()
}
