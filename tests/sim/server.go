package sim

import (
	"fmt"

	"github.com/gradwire/gradwire/core/cluster"
	"github.com/gradwire/gradwire/kvstore/round"
)

type frameKind string

const (
	greetFrame   frameKind = "greet"
	pushFrame    frameKind = "push"
	pullFrame    frameKind = "pull"
	endStepFrame frameKind = "end step"
	reserveFrame frameKind = "reserve"
	admitFrame   frameKind = "admit"
	fenceFrame   frameKind = "fence"
)

// frame goes from a worker to a server.
type frame struct {
	kind frameKind
	round.Round
	key, chunk int
	thenPull   bool
}

func (f frame) String() string {
	switch f.kind {
	case pushFrame:
		return fmt.Sprintf("push key %d round %v chunk %d, then pull: %v", f.key, f.Round, f.chunk, f.thenPull)
	case pullFrame:
		return fmt.Sprintf("pull key %d before round %v", f.key, f.Round)
	case endStepFrame, admitFrame:
		return fmt.Sprintf("%s %d", f.kind, f.Step)
	}
	return string(f.kind)
}

// server mirrors kvstore/server's server.go and membership.go, for one group whose keys exist from the start.
type server struct {
	*node
	rank      int
	roll      *round.Roll // nil until the first greeting
	shards    []*shard    // by key, and nil where it has no part
	gone      []bool      // by member
	dissolved bool
}

func (w *world) startServer(rank int) {
	s := &server{rank: rank, gone: make([]bool, w.size.Workers)}
	s.node = w.startNode("server", rank, s)
	// The mesh keeps a worker waiting until the scheduler has told of it.
	s.accepts = func(from *process) bool {
		return from.node < 0 || s.incarnations != nil && from.incarnation <= s.incarnations[from.node]
	}
	w.servers = append(w.servers, s)
}

func (s *server) welcomed() { s.retryStalled() }

func (s *server) handle(message cluster.Message) {
	s.require(message.Kind == cluster.Dissolved, "%v was sent %v", s, control(message))
	s.dissolved = true
}

func (s *server) receive(from *worker, f frame) {
	member := from.node.node
	switch banned := s.banned(from.process); {
	case !banned && f.kind == fenceFrame:
		s.send(from.process, "fence passed", func() { from.fencePassed(s) })
	case s.dissolved:
	case !banned && f.kind == greetFrame:
		s.greet(member)
	case banned || s.gone[member]:
		s.checkFenced(from, f)
	case f.kind == endStepFrame:
		s.roll.End(member, f.Step)
		s.eachShard((*shard).advance)
	case f.kind == reserveFrame || f.kind == admitFrame:
		s.join(from, f)
	default:
		s.shards[f.key].receive(from, f)
	}
}

func (s *server) greet(member int) {
	if s.roll == nil {
		s.roll = round.NewRoll(s.size.Workers)
		for other := range s.size.Workers {
			if s.incarnations[other] > 0 {
				s.roll.Drop(other)
			}
		}
		for key := range s.keys {
			s.shards = append(s.shards, s.newShard(key))
		}
		s.departed()
	}
	s.gone[member] = s.gone[member] && s.vacated(member)
}

func (s *server) join(from *worker, f frame) {
	member, reserving := from.node.node, f.kind == reserveFrame
	s.require(reserving != s.roll.Present(member), "%v joined out of turn at %v", from, s)
	if reserving {
		step := s.roll.Reserve(member)
		s.send(from.process, fmt.Sprint("reserved ", step), func() { from.reserved(step) })
	} else {
		s.roll.Admit(member, f.Step)
	}
	s.eachShard((*shard).advance)
}

func (s *server) departed() {
	if s.roll == nil || s.dissolved {
		return
	}
	for member := range s.size.Workers {
		if s.gone[member] || !s.vacated(member) {
			continue
		}
		s.eachShard(func(shard *shard) { shard.retire(member) })
		if s.elastic {
			s.eachShard(func(shard *shard) { shard.ledger.Forget(member) })
			s.gone[member] = true
			s.roll.Drop(member)
		}
	}
	s.eachShard((*shard).advance)
}

func (s *server) eachShard(do func(*shard)) {
	for _, shard := range s.shards {
		if shard != nil {
			do(shard)
		}
	}
}
