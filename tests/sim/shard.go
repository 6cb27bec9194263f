package sim

import (
	"fmt"

	"github.com/gradwire/gradwire/kvstore/round"
)

// sums is an open round's data, by chunk.
type sums map[int]uint64

// shard mirrors kvstore/server's shard.go, sync.go and client.go. It implements round.Sink.
type shard struct {
	*server
	key     int
	values  []uint64 // by chunk
	ledger  round.Ledger[sums]
	clients []*client // by member
	history history
}

type client struct {
	worker  *worker
	pulls   []round.Round
	sent    int // chunks of the oldest pull
	sending bool
}

func (s *server) newShard(key int) *shard {
	chunks := s.keys[key].chunks[s.rank]
	if chunks == 0 {
		return nil
	}
	made := &shard{server: s, key: key, values: make([]uint64, chunks), ledger: round.New[sums](chunks, s.roll), history: newHistory()}
	for range s.size.Workers {
		made.clients = append(made.clients, new(client))
	}
	return made
}

func (s *shard) String() string { return fmt.Sprintf("key %d on %v", s.key, s.server) }

func (s *shard) receive(from *worker, f frame) {
	member := from.node.node
	c := s.clients[member]
	switch c.worker = from; {
	case f.kind == pullFrame:
		c.pulls = append(c.pulls, f.Round)
	case f.thenPull:
		c.pulls = append(c.pulls, f.Next())
	}
	if s.hold(member); f.kind == pushFrame {
		s.add(from, f)
	}
	s.advance()
}

func (s *shard) contribute(member int, f frame) (open *round.Open[sums], end int, err error) {
	if s.keys[s.key].whole {
		open, err = s.ledger.ContributeWhole(member, f.Round)
		return open, len(s.values), err
	}
	open, err = s.ledger.Contribute(member, f.Round, f.chunk)
	return open, f.chunk + 1, err
}

func (s *shard) add(from *worker, f frame) {
	open, end, err := s.contribute(from.node.node, f)
	s.require(open != nil, "%v refused a push of %v: %v", s, from, err)
	if open.State == nil {
		open.State = sums{}
	}
	for chunk := f.chunk; chunk < end; chunk++ {
		at := spot{f.Round, chunk}
		open.State[chunk] += gradient(from, at)
		s.recordPush(from, at)
	}
}

func (s *shard) Seal(open *round.Open[sums], chunk int) {
	s.checkSeal(spot{open.Round, chunk}, s.ledger.Contributors(open, chunk))
	s.values[chunk] += open.State[chunk]
}

func (s *shard) Close(open *round.Open[sums]) {
	for chunk := 0; open.Whole && chunk < len(s.values); chunk++ {
		s.Seal(open, chunk)
	}
}

func (s *shard) hold(member int) {
	switch c := s.clients[member]; {
	case len(c.pulls) == 0:
		s.ledger.Unhold(member)
	case s.keys[s.key].whole || len(c.pulls) > 1 && c.pulls[1] == c.pulls[0]:
		s.ledger.Hold(member, c.pulls[0], 0)
	default:
		s.ledger.Hold(member, c.pulls[0], c.sent)
	}
}

func (s *shard) retire(member int) {
	s.clients[member] = new(client)
	s.ledger.Unhold(member)
}

func (s *shard) answerable(c *client) bool {
	needed := c.sent
	if s.keys[s.key].whole {
		needed = len(s.values) - 1
	}
	return len(c.pulls) > 0 && s.ledger.Sealed(c.pulls[0], needed)
}

func (s *shard) advance() {
	s.ledger.Advance(s)
	for member, c := range s.clients {
		if !c.sending && s.answerable(c) {
			c.sending = true // a link takes each chunk when it has room, and rounds go on meanwhile
			s.after(s.IntN(8), func() { s.answer(member, c) })
		}
		if !s.elastic && len(c.pulls) > 0 {
			s.checkStranded(member, c)
		}
	}
}

func (s *shard) answer(member int, c *client) {
	if c.sending = false; c != s.clients[member] || s.dissolved || !s.answerable(c) {
		return
	}
	read := reading{shard: s, reader: c.worker, spot: spot{c.pulls[0], c.sent}, value: s.values[c.sent]}
	s.send(c.worker.process, read, func() { c.worker.answered(read) })
	if c.sent++; c.sent == len(s.values) {
		c.pulls, c.sent = c.pulls[1:], 0
	}
	s.hold(member)
	s.advance()
}

func (s *shard) checkStranded(member int, c *client) {
	for other := range s.size.Workers {
		if s.vacated(other) && s.ledger.Reach(other).Before(c.pulls[0]) {
			s.send(c.worker.process, "stranded by "+s.size.Name(other), func() { c.worker.fail("pull", other) })
			s.retire(member)
			return
		}
	}
}
