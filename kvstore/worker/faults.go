package worker

import (
	"slices"

	"github.com/gradwire/gradwire/kvstore/protocol"
)

// faults are a key's failed rounds, each of which is reported to the caller once.
type faults struct {
	unreported []fault
	// heard is the round after the last that a server has reported. Each server reports all, in order.
	heard protocol.Round
	own   []protocol.Round // that this worker forfeited, and so has reported already
	// refused are the latest rounds that some server refused. Others may refuse them too, in any order.
	refused []protocol.Round
	// told is the round after the last that each partition has reported. A new primary repeats the latest.
	told map[int]protocol.Round
}

type fault struct {
	round    protocol.Round
	failure  error
	barriers uint64 // that the member who caused it had begun
}

// isRepeat reports whether a partition has reported the round before.
func (f *faults) isRepeat(partition int, failed protocol.Round) bool {
	if failed.Before(f.told[partition]) {
		return true
	}
	if f.told == nil {
		f.told = map[int]protocol.Round{}
	}
	f.told[partition] = failed.Next()
	return false
}

// hear returns false for a fault that this worker already knows.
func (f *faults) hear(failed protocol.Round) bool {
	if failed.Before(f.heard) {
		return false
	}
	f.heard = failed.Next()
	if index := slices.Index(f.own, failed); index >= 0 {
		f.own = slices.Delete(f.own, index, index+1)
		return false
	}
	return true
}

// hearRefusal is hear for a fault that only some servers have.
func (f *faults) hearRefusal(failed protocol.Round) bool {
	const remembered = 64
	if slices.Contains(f.refused, failed) {
		return false
	}
	f.refused = append(f.refused[max(0, len(f.refused)-remembered):], failed)
	return true
}

// keep holds a fault for a later call, in the order of rounds.
func (f *faults) keep(failed fault) {
	at, _ := slices.BinarySearchFunc(f.unreported, failed, func(a, b fault) int { return a.round.Compare(b.round) })
	f.unreported = slices.Insert(f.unreported, at, failed)
}

// report takes the faults of rounds before bound, and returns the first.
func (f *faults) report(bound protocol.Round) (failure error) {
	for len(f.unreported) > 0 && f.unreported[0].round.Before(bound) {
		if failure == nil {
			failure = f.unreported[0].failure
		}
		f.unreported = f.unreported[1:]
	}
	return failure
}
