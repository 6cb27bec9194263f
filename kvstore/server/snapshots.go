package server

import (
	"fmt"
	"slices"
	"sync"

	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/checkpoint"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// A snapshot does not change, so its reads need no turn among the shard's updates.

// batches has the memory of reads. It is not the loop's, so a write to a slow disk may outlast the loop.
// The saving worker bounds how many there are.
var batches = sync.Pool{New: func() any { return new([]byte) }}

func (h *hosted) describeSnapshot(member int, ticket uint64, request *protocol.DescribeSnapshot) {
	var reply protocol.Message = &protocol.SnapshotRead{Lost: true}
	if view := h.shard.View(request.Mark); view != nil {
		reply = view.Describe()
	}
	h.group.post(member, h.address(ticket), reply)
}

func (h *hosted) readSnapshot(member int, ticket uint64, request *protocol.ReadSnapshot) error {
	reply := func(message protocol.Message) { h.group.post(member, h.address(ticket), message) }
	view := h.shard.View(request.Mark)
	if view == nil || request.Delta && !view.Describe().HasDelta {
		reply(&protocol.SnapshotRead{Lost: true})
		return nil
	}
	batch := batches.Get().(*[]byte)
	columns, err := carve(batch, request)
	if err != nil {
		return err
	}
	switch err = view.Read(request, columns); {
	case err != nil:
		err = fmt.Errorf("%s could not read its snapshot of key %s: %w", h.group.Server, h.shard.Layout().Name, err)
	case request.Folder != "":
		h.writeColumns(member, reply, protocol.Clone(request).(*protocol.ReadSnapshot), columns, batch)
		return nil
	default:
		for page := range slices.Chunk(*batch, wire.MaxPayloadBytes) {
			reply(&protocol.Page{More: true, Data: page})
		}
	}
	batches.Put(batch)
	reply(&protocol.SnapshotRead{Failure: err})
	return nil
}

// carve makes batch the request's columns, end to end.
func carve(batch *[]byte, request *protocol.ReadSnapshot) (columns [][]byte, err error) {
	bytes := 0
	for _, column := range request.Columns {
		if column.Bytes > protocol.MaxSnapshotRead-bytes || request.Count > protocol.MaxSnapshotRead {
			return nil, wire.Malformed("a read of a snapshot is over the limit of %d bytes", protocol.MaxSnapshotRead)
		}
		bytes += column.Bytes
	}
	*batch = slices.Grow((*batch)[:0], bytes)[:bytes]
	rest := *batch
	for _, column := range request.Columns {
		columns, rest = append(columns, rest[:column.Bytes]), rest[column.Bytes:]
	}
	return columns, nil
}

// writeColumns keeps the disk off the loop. Whatever stops it, the worker then writes the columns itself, and reports what it finds.
func (h *hosted) writeColumns(member int, reply func(protocol.Message), request *protocol.ReadSnapshot, columns [][]byte, batch *[]byte) {
	g := h.group
	site, peer := g.server.site, g.members[member].peer
	finish := func(sums []uint32) {
		site.Loop.Do(func() {
			if !h.freed && g.failure == nil && g.members[member].peer == peer {
				reply(&protocol.SnapshotRead{Sums: sums})
			}
		})
	}
	site.Node.Go(func(error) { finish(nil) }, func() {
		defer batches.Put(batch)
		sums := make([]uint32, len(columns))
		for i, column := range request.Columns {
			var err error
			to := checkpoint.Target{Folder: request.Folder, Machine: request.Machine, File: column.File, Identity: column.Identity, Offset: column.Offset}
			if sums[i], err = checkpoint.WriteInto(to, columns[i]); err != nil {
				site.Node.Log.Debug("a checkpoint goes through the worker", "because", err)
				finish(nil)
				return
			}
		}
		finish(sums)
	})
}
