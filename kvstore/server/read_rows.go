package server

import (
	"time"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/gateway"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/reads"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// One hold of a loop's lock reads at most so many rows, of as many bytes as a frame has.
const rowsAtOnce = 1024

func (r readers) readRows(session *gateway.Session, request *reads.ReadRows, data []byte) (reply gateway.Reply, err error) {
	ids := tensor.View[int64](data[:len(data)&^7])
	rowBytes, total, err := r.measureRows(request, len(ids))
	if err != nil {
		return reply, err
	}
	into, err := session.Buffer(total)
	if err != nil {
		return reply, err
	}
	reply.Data = [][]byte{into}
	for i, part := range request.Parts {
		for left := part.Count; left > 0; {
			count := min(left, rowsAtOnce, max(1, wire.MaxPayloadBytes/rowBytes[i]))
			if err := r.peekRows(session, part.Part, ids[:count], into[:count*rowBytes[i]]); err != nil {
				return reply, err
			}
			ids, into, left = ids[count:], into[count*rowBytes[i]:], left-count
		}
	}
	return reply, nil
}

// measureRows gives the size of a row of each part, and that of the reply.
func (r readers) measureRows(request *reads.ReadRows, ids int) (rowBytes []int, total int, err error) {
	if err := checkParts(len(request.Parts)); err != nil {
		return nil, 0, err
	}
	rowBytes = make([]int, len(request.Parts))
	for i, part := range request.Parts {
		if part.Count < 0 || part.Count > ids {
			return nil, 0, wire.Malformed("a reader sent fewer ids than it counted")
		}
		if i > 0 && part.Key == request.Parts[i-1].Key {
			rowBytes[i] = rowBytes[i-1]
		} else if err := r.onPart(part.Part, func(h *hosted) error {
			rowBytes[i] = h.shard.Layout().ValueFormat().RowBytes
			return nil
		}); err != nil {
			return nil, 0, err
		}
		ids -= part.Count
		total += part.Count * rowBytes[i]
	}
	return rowBytes, total, nil
}

// peek is a read of rows. One that needs the disk goes on under the loop's lock as each transfer ends, while its session waits.
type peek struct {
	hosted *hosted
	wait   table.Peek
	ids    []int64
	into   []byte
	// done is nil unless it has had to wait, and then takes the outcome.
	done      chan error
	abandoned bool
}

func (p *peek) try() (done bool, err error) {
	if err := p.hosted.checkWhole(); err != nil {
		return true, err
	}
	done, err = p.hosted.shard.PeekRows(&p.wait, p.ids, p.into)
	return done || err != nil, err
}

// advance reports whether a peek that waited has ended.
func (p *peek) advance() bool {
	if p.abandoned {
		return true
	}
	done, err := p.try()
	if done {
		p.done <- err
	}
	return done
}

func (r readers) peekRows(session *gateway.Session, part reads.Part, ids []int64, into []byte) error {
	p := &peek{ids: ids, into: into}
	err := r.onPart(part, func(h *hosted) error {
		p.hosted = h
		done, err := p.try()
		if !done {
			p.done = make(chan error, 1)
			h.group.server.disk.peeks = append(h.group.server.disk.peeks, p)
		}
		return err
	})
	if p.done == nil {
		return err
	}
	// A reader gives a silent host more time with each try, up to this, so a slow disk is no failure.
	timeout := time.NewTimer(r.node.Config.PeerTimeout)
	defer timeout.Stop()
	select {
	case err = <-p.done:
		return err
	case <-timeout.C:
	case <-session.Context.Done():
	}
	r.node.OnLoop(part.Loop, func(node.Server) { p.abandoned = true })
	return &gateway.NotHere{Reason: "its disk has yet to give the rows"}
}
