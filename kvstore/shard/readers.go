package shard

import (
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// Processes outside the job read a shard between its steps. They are no members: they take no turn in its queue, hold no
// round back and cause no effects. They see what is stored, which in a replicated shard is what has committed.

// serve is storage.Part.Serve, which also follows the course of a load.
func (c *contents) serve(request protocol.Message, loading *bool, reply storage.Reply) error {
	switch request := request.(type) {
	case *protocol.Loaded:
		*loading = false
		return nil
	case *protocol.Reset:
		if request.Loading {
			*loading = true
			c.EndWatches()
		}
	case *protocol.Import:
		if request.Plane == protocol.ValuePlane {
			c.EndWatches()
		}
	}
	return c.storage.Serve(request, reply)
}

// precede comes before each update of a chunk.
func (c *contents) precede(chunk int, of protocol.Origin) {
	if !of.Async {
		c.dense.Precede(chunk, of.Round)
	}
}

func (q *queue) precedeUpdate(u *update) {
	if u.round != nil {
		q.dense.Precede(u.chunk, u.round.Round)
	}
}

// EndWatches drops the part's watchers.
func (c *contents) EndWatches() {
	if c.dense != nil {
		c.dense.EndWatches()
	}
}

// Whole reports whether the shard has its first values, and no load is replacing them.
func (s *Shard) Whole() bool {
	if s.replicated() {
		return !s.failed && s.copy.ledger.Filled == s.part.Chunks && !s.copy.ledger.Loading
	}
	return !s.failed && s.filled == s.part.Chunks && !s.queue.loading
}

// PeekRows copies rows of a shard that is Whole. While it is not done, it is called again whenever one of the disk's transfers ends.
func (s *Shard) PeekRows(wait *table.Peek, ids []int64, into []byte) (done bool, err error) {
	if len(into) != s.layout.ValueFormat().Bytes(len(ids)) {
		return true, wire.Malformed("the rows of key %s are of another size", s.layout.Name)
	}
	if s.table != nil {
		done = s.table.Peek(wait, ids, into)
		return done, s.table.Err()
	}
	if err := s.storage.CheckIDs(ids); err != nil {
		return true, err
	}
	s.storage.ReadRows(ids, into)
	return true, nil
}

// Watch returns a dense shard's values, and a round such that none from there on has replaced any.
func (s *Shard) Watch(w storage.Watcher) (values *storage.Dense, next protocol.Round, err error) {
	if s.dense == nil {
		return nil, next, wire.Malformed("key %s has no chunks", s.layout.Name)
	}
	next = s.dense.Watch(w)
	if s.replicated() { // A copy that was filled from a snapshot has not seen the rounds before that.
		committed := &s.copy.ledger
		if next = committed.Next; committed.Sealed > 0 {
			next = next.Next()
		}
	}
	return s.dense, next, nil
}

// Reached reports whether a chunk has had every round before bound.
func (s *Shard) Reached(chunk int, bound protocol.Round) bool {
	y, hasRounds := s.policy.(*synchronous)
	if !hasRounds || bound == (protocol.Round{}) {
		return true
	}
	if s.replicated() {
		committed := &s.copy.ledger
		if !committed.Next.Before(bound) || chunk < committed.Sealed && committed.Next.Next() == bound {
			return true
		}
	}
	return y.tracker.Sealed(bound, chunk) && s.queue.settled(chunk, chunk)
}
