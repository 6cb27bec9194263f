package server

import (
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/gradwire/gradwire/core/cluster"
	"github.com/gradwire/gradwire/kvstore/round"
)

// ClosedRounds implements core.Keeper. A key's round counts on each server that holds a part of it.
func (s *Server) ClosedRounds() uint64 { return s.closedRounds }

// OpenRounds implements core.Keeper.
func (s *Server) OpenRounds() iter.Seq[cluster.Wait] {
	return func(yield func(cluster.Wait) bool) {
		for _, g := range s.groups {
			if g.failure != nil {
				continue
			}
			// With no round open, a pull waits for other workers only if one is a step behind, or too stale.
			pullsMayWait := g.roll.Uneven() || g.Async && g.Staleness >= 0
			for _, shard := range g.active {
				if len(shard.ledger.Pending()) == 0 && !pullsMayWait {
					continue
				}
				if wait := shard.wait(); len(wait.Awaiting) > 0 && !yield(wait) {
					return
				}
			}
		}
	}
}

// wait describes the shard's oldest open round or, if it has none, a pull that is held up.
func (s *shard) wait() cluster.Wait {
	wait := cluster.Wait{What: "key " + s.name, In: fmt.Sprintf("store %d", s.group.CustomerID), Late: true}
	if s.reduction {
		wait.What = s.name
	}
	if open := s.ledger.Pending(); len(open) > 0 {
		if wait.Awaiting = s.latecomers(s.shortOf(open[0].Next())); open[0].State.founded {
			wait.Seconds = time.Since(open[0].State.begun).Seconds()
		}
		return wait
	}
	for i := 0; i < len(s.clients) && len(wait.Awaiting) == 0; i++ {
		switch reader := s.clients[i]; {
		case reader.pulls.Len() == 0:
		case s.async:
			wait.Awaiting = s.latecomers(func(member int) bool { return member != i && reader.lags(member) })
		default:
			wait.Awaiting = s.latecomers(s.shortOf(reader.pulls.At(0).bound))
		}
	}
	return wait
}

func (s *shard) shortOf(bound round.Round) func(member int) bool {
	return func(member int) bool { return s.ledger.Reach(member).Before(bound) }
}

func (s *shard) latecomers(late func(member int) bool) (nodes []int) {
	for member, node := range s.group.Members {
		if late(member) && !slices.Contains(s.group.departed, member) {
			nodes = append(nodes, node)
		}
	}
	return nodes
}
