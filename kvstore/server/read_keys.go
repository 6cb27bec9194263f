package server

import (
	"fmt"
	"slices"

	"github.com/gradwire/gradwire/core/gateway"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/reads"
	"github.com/gradwire/gradwire/kvstore/server/directory"
)

// lookupsAtOnce bounds the names that are found under one hold of a loop's lock.
const lookupsAtOnce = 512

func (r readers) installKeys(g *gateway.Gateway) {
	gateway.Handle(g, r.listKeys)
	gateway.Handle(g, r.lookup)
	gateway.Handle(g, r.readRows)
	gateway.Handle(g, r.watch)
	gateway.Handle(g, r.readChunks)
}

// onDirectory does nothing if no member has used the store yet.
func (r readers) onDirectory(at reads.At, work func(*directory.Directory) error) error {
	return r.onGroup(at, func(g *group) error {
		switch {
		case g == nil:
			return nil
		case g.directory == nil:
			return wire.Malformed("a request for the directory came to another loop")
		}
		return work(g.directory)
	})
}

// onPart runs work on a shard that readers may see.
func (r readers) onPart(part reads.Part, work func(*hosted) error) error {
	return r.onGroup(part.At, func(g *group) error {
		var h *hosted
		if g != nil {
			h = g.shards[idOf(part.Key, part.Partition)]
		}
		if h == nil || !protocol.IsUserKey(h.shard.Layout().Name) {
			return &gateway.NotHere{Reason: fmt.Sprintf("partition %d has no part of key %d", part.Partition, part.Key)}
		}
		if err := h.checkWhole(); err != nil {
			return err
		}
		return work(h)
	})
}

func (h *hosted) checkWhole() error {
	if !h.shard.Whole() {
		return &gateway.NotHere{Reason: fmt.Sprintf("key %s is being loaded or moved", h.shard.Layout().Name)}
	}
	return nil
}

func checkParts(count int) error {
	if count > reads.MostParts {
		return wire.Malformed("a reader named more than the limit of %d parts", reads.MostParts)
	}
	return nil
}

func (r readers) listKeys(_ *gateway.Session, request *reads.ListKeys, _ []byte) (gateway.Reply, error) {
	var listed reads.Listed
	err := r.onDirectory(request.At, func(d *directory.Directory) error {
		bytes := 0
		for position, name := range d.Names(request.Cursor) {
			bytes += len(name) + reads.NameOverhead
			if bytes > reads.MostListedBytes && len(listed.Names) > 0 {
				listed.Next = position
				break
			}
			listed.Names = append(listed.Names, name)
		}
		return nil
	})
	return gateway.Reply{Fields: listed}, err
}

// lookup encodes outside the lock, since a layout never changes.
func (r readers) lookup(_ *gateway.Session, request *reads.Lookup, _ []byte) (gateway.Reply, error) {
	var data []byte
	for names := range slices.Chunk(request.Names, lookupsAtOnce) {
		layouts := make([]*protocol.Layout, len(names))
		err := r.onDirectory(request.At, func(d *directory.Directory) error {
			for i, name := range names {
				var begun bool
				if layouts[i], begun = d.Lookup(name); begun {
					return &gateway.NotHere{Reason: fmt.Sprintf("key %s is being made", name)}
				}
			}
			return nil
		})
		if err != nil {
			return gateway.Reply{}, err
		}
		for _, layout := range layouts {
			// The gateway's budget does not count this reply, so it stays small.
			if data = reads.AppendLayout(data, layout); len(data) >= reads.MostListedBytes {
				return gateway.Reply{Data: [][]byte{data}}, nil
			}
		}
	}
	return gateway.Reply{Data: [][]byte{data}}, nil
}
