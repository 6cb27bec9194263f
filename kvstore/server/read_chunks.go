package server

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/gradwire/gradwire/core/gateway"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/reads"
)

// watching is a session's watches. What they point to is touched only under its loop's lock.
type watching struct {
	node   *node.Node
	heard  atomic.Int64
	byLoop map[int]*watch
	parts  map[reads.Part]partInReading
	// unfixed has the keys whose round the reader has yet to name.
	unfixed map[uint32]bool
}

type partInReading struct {
	*watchedPart
	layout *protocol.Layout
	place  placement.Part
}

// Close implements gateway.State.
func (s *watching) Close() {
	for index, w := range s.byLoop {
		s.node.OnLoop(index, func(node.Server) { w.end() })
	}
	s.byLoop, s.parts, s.unfixed = map[int]*watch{}, map[reads.Part]partInReading{}, map[uint32]bool{}
}

func (r readers) watchingOf(session *gateway.Session) *watching {
	s := gateway.StateOf[watching](session)
	s.node = r.node
	s.heard.Store(time.Now().UnixNano())
	return s
}

func (r readers) watch(session *gateway.Session, request *reads.Watch, _ []byte) (gateway.Reply, error) {
	s := r.watchingOf(session)
	s.Close()
	err := checkParts(len(request.Parts))
	var watched reads.Watched
	for i := 0; err == nil && i < len(request.Parts); i++ {
		part := request.Parts[i]
		err = r.onPart(part, func(h *hosted) error {
			if _, repeated := s.parts[part]; repeated { // It would count twice towards what the loop may keep.
				return wire.Malformed("a reader asked twice to watch a part of key %d", part.Key)
			}
			if s.byLoop[part.Loop] == nil {
				s.byLoop[part.Loop] = h.group.server.watches.begin(&s.heard)
			}
			added, err := s.byLoop[part.Loop].add(h)
			if err != nil {
				return err
			}
			layout := h.shard.Layout()
			s.parts[part] = partInReading{added, layout, layout.Parts[layout.PartIn(part.Partition)]}
			s.unfixed[part.Key] = true
			watched.Next = append(watched.Next, added.before)
			return nil
		})
	}
	if err != nil {
		s.Close()
	}
	return gateway.Reply{Fields: watched}, err
}

// measure checks a request, and gives the size of its reply.
func (s *watching) measure(runs []reads.Run) (bytes int, err error) {
	for _, run := range runs {
		part, watched := s.parts[run.Part]
		if !watched || run.First < part.place.First || run.Count < 1 || run.Count > part.place.End()-run.First {
			return 0, wire.Malformed("a reader asked for chunks of key %d that it does not watch", run.Key)
		}
		first, _ := part.layout.Grid.Span(run.First)
		_, end := part.layout.Grid.Span(run.First + run.Count - 1)
		bytes += (end - first) * part.layout.Spec.DType.Size()
	}
	return bytes, checkParts(len(runs))
}

// fix tells all of each key's parts its round at once, so that those which are read last keep no other meanwhile.
func (s *watching) fix(runs []reads.Run) {
	rounds := map[uint32]protocol.Round{}
	for _, run := range runs {
		if s.unfixed[run.Key] {
			rounds[run.Key] = run.Before
			delete(s.unfixed, run.Key)
		}
	}
	if len(rounds) == 0 {
		return
	}
	for index, w := range s.byLoop {
		s.node.OnLoop(index, func(node.Server) {
			for _, part := range w.parts {
				if before, named := rounds[part.key]; named {
					part.fix(before)
				}
			}
		})
	}
}

func (r readers) readChunks(session *gateway.Session, request *reads.ReadChunks, _ []byte) (reply gateway.Reply, err error) {
	s := r.watchingOf(session)
	defer func() {
		if err != nil || len(s.parts) == 0 {
			s.Close()
		}
	}()
	bytes, err := s.measure(request.Runs)
	if err != nil {
		return reply, err
	}
	s.fix(request.Runs)
	into, err := session.Buffer(bytes)
	if err != nil {
		return reply, err
	}
	reply.Data = [][]byte{into}
	deadline := time.Now().Add(gateway.LongestWait)
	for _, run := range request.Runs {
		part := s.parts[run.Part]
		for chunk := run.First; chunk < run.First+run.Count; chunk++ {
			if part.layout == nil {
				return reply, wire.Malformed("a reader asked twice for chunks of key %d", run.Key)
			}
			size := part.layout.Grid.Length(chunk) * part.layout.Spec.DType.Size()
			if err := r.readChunk(run.Part, part, chunk, into[:size], deadline); err != nil {
				return reply, err
			}
			into = into[size:]
		}
		if run.First+run.Count == part.place.End() {
			delete(s.parts, run.Part)
		}
	}
	return reply, nil
}

// readChunk polls for a round that another part has begun to apply. That is seldom long, and training pays nothing for it.
func (r readers) readChunk(at reads.Part, part partInReading, chunk int, into []byte, deadline time.Time) error {
	const firstPause, longestPause = 50 * time.Microsecond, 5 * time.Millisecond
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		read := false
		err := r.onPart(at, func(h *hosted) error {
			switch {
			case part.values == nil:
				return &gateway.NotHere{Reason: fmt.Sprintf("key %s has changed by more than its server keeps for readers", part.layout.Name)}
			case chunk != part.place.First+part.unread:
				return wire.Malformed("a reader asked for chunk %d of key %s out of turn", chunk, part.layout.Name)
			}
			read = part.readNext(h, into)
			return nil
		})
		if read || err != nil {
			return err
		}
		if time.Now().After(deadline) {
			return &gateway.NotHere{Reason: fmt.Sprintf("key %s is in the middle of a round, which waits for a worker's push", part.layout.Name)}
		}
		time.Sleep(pause)
	}
}
