package server

import (
	"time"

	"github.com/gradwire/gradwire/core/gateway"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/published"
	"github.com/gradwire/gradwire/kvstore/reads"
	"github.com/gradwire/gradwire/kvstore/versions"
)

// takeStepBytes is about the most that a Take copies each time that it has a loop's lock.
const takeStepBytes = 2 * versions.BlockBytes

func (r readers) installVersions(g *gateway.Gateway) {
	gateway.Handle(g, r.latest)
	gateway.Handle(g, r.plan)
	gateway.Handle(g, r.take)
	gateway.Handle(g, func(session *gateway.Session, _ *reads.Unpin, _ []byte) (gateway.Reply, error) {
		gateway.StateOf[pins](session).Close()
		return gateway.Reply{}, nil
	})
}

// nextVersion closes once this loop numbers a version, of any store.
func (s *Server) nextVersion() <-chan struct{} {
	if s.versionAwaited == nil {
		s.versionAwaited = make(chan struct{})
	}
	return s.versionAwaited
}

func (s *Server) announceVersion() {
	if s.versionAwaited != nil {
		close(s.versionAwaited)
		s.versionAwaited = nil
	}
}

func (r readers) latest(session *gateway.Session, request *reads.Latest, _ []byte) (gateway.Reply, error) {
	if request.Partition != protocol.DirectoryPartition {
		return gateway.Reply{}, wire.Malformed("a reader asked partition %d for the newest version", request.Partition)
	}
	patience := time.NewTimer(request.Wait())
	defer patience.Stop()
	for {
		var next <-chan struct{}
		r.node.OnLoop(request.Loop, func(own node.Server) {
			if s, serves := own.(*Server); serves {
				next = s.nextVersion()
			}
		})
		var found reads.Found
		err := r.onPublished(request.At, func(part *published.Part) { found = part.Latest() })
		if err != nil || found.Number > request.NewerThan {
			return gateway.Reply{Fields: found}, err
		}
		select {
		case <-next:
		case <-patience.C:
			return gateway.Reply{Fields: found}, nil
		case <-session.Context.Done():
			return gateway.Reply{}, session.Context.Err()
		}
	}
}

// onPublished is onGroup for a partition's versions. It skips the work if no member has used the loop.
func (r readers) onPublished(at reads.At, work func(*published.Part)) error {
	return r.onGroup(at, func(g *group) error {
		if g != nil {
			work(g.publishedIn(at.Partition))
		}
		return nil
	})
}

// pins are a session's, all of one version.
type pins struct {
	node    *node.Node
	version uint64
	held    map[pinPlace]*published.Pin
}

type pinPlace struct{ loop, partition int }

// Close implements gateway.State.
func (p *pins) Close() {
	for place, pin := range p.held {
		p.node.OnLoop(place.loop, func(node.Server) { pin.Release() })
	}
	p.held = nil
}

func (r readers) plan(session *gateway.Session, request *reads.Plan, _ []byte) (gateway.Reply, error) {
	if len(request.Blocks) > reads.MostPlanned {
		return gateway.Reply{}, wire.Malformed("a reader asked about more than the limit of %d blocks", reads.MostPlanned)
	}
	own := gateway.StateOf[pins](session)
	if own.held == nil || own.version != request.Version {
		own.Close()
		*own = pins{r.node, request.Version, map[pinPlace]*published.Pin{}}
	}
	var blocks []*published.Block
	var held bool
	err := r.onPublished(request.At, func(part *published.Part) {
		place := pinPlace{request.Loop, request.Partition}
		earlier := own.held[place]
		own.held[place] = part.Pin(request.Version, time.Now())
		earlier.Release()
		blocks, held = part.Blocks(request.Version, request.Blocks)
	})
	planned := reads.Planned{Gone: !held, Recipes: make([]reads.Recipe, len(blocks))}
	for i, block := range blocks {
		if block == nil {
			return gateway.Reply{}, wire.Malformed("a reader asked partition %d for block %d, which it does not hold", request.Partition, request.Blocks[i].Block)
		}
		planned.Recipes[i] = block.Recipe(request.Blocks[i].Fingerprint)
	}
	return gateway.Reply{Fields: planned}, err
}

// take copies the pieces into the gateway's memory, so that a reader which stops reading holds none of the loop's.
// It finds them by their digests, so those that a newer version shares are still there when the reader's is gone.
func (r readers) take(session *gateway.Session, request *reads.Take, _ []byte) (gateway.Reply, error) {
	gone := gateway.Reply{Fields: reads.Taken{Gone: true}}
	bytes, found := 0, 0
	err := r.onPublished(request.At, func(part *published.Part) {
		part.Touch(request.Version, time.Now())
		for _, wanted := range request.Pieces {
			if piece := part.Piece(wanted.Digest); piece != nil {
				bytes += len(piece)
				found++
			}
		}
	})
	if err != nil || found < len(request.Pieces) {
		return gone, err
	}
	data, err := session.Buffer(bytes)
	if err != nil {
		return gone, err
	}
	for left, rest := request.Pieces, data; len(left) > 0; {
		before := len(rest)
		err := r.onPublished(request.At, func(part *published.Part) {
			for len(left) > 0 && before-len(rest) < takeStepBytes {
				piece := part.Piece(left[0].Digest)
				if piece == nil {
					return
				}
				left, rest = left[1:], rest[copy(rest, piece):]
			}
		})
		if err != nil || len(rest) == before {
			return gone, err
		}
	}
	return gateway.Reply{Fields: reads.Taken{}, Data: [][]byte{data}}, nil
}
