package sim

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/gradwire/gradwire/core/cluster"
	"github.com/gradwire/gradwire/kvstore/round"
)

// This file holds the promises. It judges by what the processes really did, and never by a ledger's or a roll's account.

// spot is one chunk of one round.
type spot struct {
	round.Round
	chunk int
}

// gradient is different for every contribution, so that a sum shows which are in it, and how often.
func gradient(of *worker, at spot) uint64 {
	return rand.NewPCG(uint64(of.pid)<<32|uint64(at.Step), at.Turn<<32|uint64(at.chunk)).Uint64()
}

// history is what reached a shard.
type history struct {
	pushers map[spot][]*worker
	sealed  map[spot]bool
}

func newHistory() history { return history{map[spot][]*worker{}, map[spot]bool{}} }

// reading is a chunk of a pull, whose round is the first that it must not reflect.
type reading struct {
	shard  *shard
	reader *worker
	spot
	value uint64
}

func (r reading) String() string {
	return fmt.Sprintf("key %d chunk %d before round %v is %x", r.shard.key, r.chunk, r.Round, r.value)
}

type evidence struct {
	readings []reading
	// These are by meeting.
	arrivals map[string]int
	accounts map[string]string
}

func (s *shard) recordPush(from *worker, at spot) {
	s.require(!s.history.sealed[at], "%v: the push of %v to %v is lost, since that is sealed", s, from, at)
	s.history.pushers[at] = append(s.history.pushers[at], from)
}

// checkSeal counts a member that skipped the round as having given zeros. If it has also departed, either answer is right.
func (s *shard) checkSeal(at spot, divisor int) {
	s.log("%v seals round %v chunk %d with %d contributors", s, at.Round, at.chunk, divisor)
	s.require(!s.history.sealed[at], "%v sealed %v twice", s, at)
	s.history.sealed[at] = true
	certain, doubtful := len(s.history.pushers[at]), 0
	for _, k := range s.workers {
		if !k.joined || k.from > at.Step || slices.Contains(s.history.pushers[at], k) {
			continue
		}
		skipped := k.step > at.Step && !k.pushed[keyRound{s.key, at.Round}]
		switch dropped := s.elastic && (s.banned(k.process) || s.vacated(k.node.node)); {
		case !dropped:
			s.require(skipped, "%v sealed %v without %v", s, at, k)
			certain++
		case skipped:
			doubtful++
		case at.chunk > 0 && slices.Contains(s.history.pushers[spot{at.Round, 0}], k):
			s.tally["chunk is sealed without the rest of a push"]++
		}
	}
	s.require(certain <= divisor && divisor <= certain+doubtful, "%v divides %v by %d, but it has %d contributors", s, at, divisor, certain)
	if divisor < s.size.Workers {
		s.tally["chunk is sealed by survivors"]++
	}
	if s.keys[s.key].whole {
		s.tally["chunk of a whole round is sealed"]++
	}
}

// checkFenced offers the ledger what the server drops, since a ledger must refuse an absent member by itself.
func (s *server) checkFenced(from *worker, f frame) {
	s.require(from.writtenOff || from.leaving || s.jobDoomed() || !s.elastic, "%v ignores %v, which is in good health", s, from)
	if member := from.node.node; f.kind == pushFrame && s.roll != nil && s.gone[member] {
		s.tally["server gets a fenced worker's push"]++
		_, _, err := s.shards[f.key].contribute(member, f)
		s.require(err != nil, "%v took a push from %v, which it had dropped", s, from)
	}
}

func (s *scheduler) checkSeat(seated *node) {
	for _, other := range s.processes {
		if other != seated.process && other.node == seated.node {
			s.require(other.incarnation < seated.incarnation && s.departed[cluster.Session(other.pid)], "%v was given the seat of %v", seated, other)
		}
	}
}

func (s *scheduler) checkAttendance(passed cluster.Message) {
	for _, share := range passed.Shares {
		var session cluster.Session
		_, err := fmt.Sscan(string(share), &session)
		s.require(err == nil && !s.departed[session], "a meeting counts process %d, which has departed", session)
	}
}

func (k *worker) recordArrival(id string) {
	if k.evidence.arrivals == nil {
		k.evidence.arrivals, k.evidence.accounts = map[string]int{}, map[string]string{}
	}
	k.evidence.arrivals[id]++
}

func (k *worker) checkMeeting(id string, passed cluster.Message) {
	if !k.elastic {
		k.require(k.evidence.arrivals[id] == k.size.Workers, "%v passed %s before everyone had come", k, id)
		return
	}
	k.require(slices.Contains(passed.Nodes, k.node.node) && len(passed.Nodes) == len(passed.Shares), "%v passed %s, but is not in it", k, id)
	for _, share := range passed.Shares {
		k.require(strings.HasSuffix(string(share), " "+id), "%v at %s met process %s", k, id, share)
	}
	account := fmt.Sprintf("%v %q", passed.Nodes, passed.Shares)
	earlier, told := k.evidence.accounts[id]
	k.require(!told || earlier == account, "%v was told %s of %s, but another was told %s", k, account, id, earlier)
	if k.evidence.accounts[id] = account; len(passed.Nodes) < k.size.Workers {
		k.tally["meeting passes with survivors"]++
	}
}

// jobDoomed reports whether a server or the scheduler has been lost.
func (w *world) jobDoomed() bool {
	return slices.ContainsFunc(w.processes, func(p *process) bool { return p.role != "worker" && p.writtenOff })
}

func (k *worker) checkBlame(culprit int) {
	if k.writtenOff || k.jobDoomed() {
		return // to one that is cut off, it is the others who have departed
	}
	departed := slices.ContainsFunc(k.workers, func(other *worker) bool {
		return other.node.node == culprit && (other.writtenOff || other.leaving)
	})
	k.require(!k.elastic && departed && k.anyWrittenOff(), "%v failed for want of %s, and should not have", k, k.size.Name(culprit))
}

func (w *world) anyWrittenOff() bool {
	return slices.ContainsFunc(w.processes, func(p *process) bool { return p.writtenOff })
}

// checkEnd runs when nothing more can happen.
func (w *world) checkEnd() {
	for _, read := range w.evidence.readings {
		var want uint64
		for at, pushers := range read.shard.history.pushers {
			for _, pusher := range pushers {
				if at.chunk == read.chunk && at.Before(read.Round) {
					want += gradient(pusher, at)
				}
			}
		}
		w.require(read.value == want, "%v read from %v that %v, but the pushes before that add up to %x", read.reader, read.shard.server, read, want)
	}
	w.tally["pulled chunk is checked"] += len(w.evidence.readings)
	for _, k := range w.workers {
		w.require(k.exited || k.frozen, "%v waits for ever for %s, in step %d", k, k.awaited, k.step)
		if k.incarnation > 0 && !k.joined && k.writtenOff {
			w.tally["replacement is lost while joining"]++
		}
	}
	for _, s := range w.servers {
		w.require(s.exited || s.frozen, "%v is never released", s)
	}
	if !w.jobDoomed() {
		w.checkOutcome()
	}
}

func (w *world) checkOutcome() {
	ended, failure := w.scheduler.logic.Outcome()
	w.require(ended, "the scheduler never ends")
	survivors := 0
	for _, k := range w.workers {
		if k.joined && !k.writtenOff {
			w.require(!w.elastic && w.anyWrittenOff() || int(k.step) >= len(w.steps), "%v stopped in step %d", k, k.step)
			survivors++
		}
	}
	w.require(failure == nil || w.anyWrittenOff() && (!w.elastic || survivors == 0), "the job failed: %v", failure)
	if w.elastic && survivors > 0 && w.anyWrittenOff() {
		w.tally["elastic job outlives a worker"]++
	}
}
