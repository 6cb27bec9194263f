package collective_test

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/loop"
)

// freezer stops a loop in the first step in which it is due.
type freezer struct {
	due            func() bool
	frozen, thawed chan struct{}
	done           bool
}

func (f *freezer) Step() bool {
	if f.done = f.due(); f.done {
		close(f.frozen)
		<-f.thawed
	}
	return false
}

func (f *freezer) Idle() bool { return f.done }
func (f *freezer) Arm() bool  { return !f.due() }
func (f *freezer) Disarm()    {}

func freeze(t *testing.T, l *loop.Loop, due func() bool) (frozen <-chan struct{}, thaw func()) {
	f := &freezer{due: due, frozen: make(chan struct{}), thawed: make(chan struct{})}
	l.Do(func() { l.Poll(f) })
	thaw = sync.OnceFunc(func() { close(f.thawed) })
	t.Cleanup(thaw)
	return f.frozen, thaw
}

// freezeInTransfer stops a member once it has agreed on its next call, and before it can have moved the data.
func freezeInTransfer(t *testing.T, m *member) (frozen <-chan struct{}, thaw func()) {
	return freeze(t, m.Node.Loop, m.group.Moving)
}

// eventually is nil once a condition, which is checked under the member's lock, has held.
func eventually(m *member, condition func() error) (err error) {
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		if m.Node.Loop.Do(func() { err = condition() }); err == nil {
			break
		}
	}
	return err
}

func TestEveryRankNamesOneThatFreezesInMidTransfer(t *testing.T) {
	const culprit = 3
	for _, hosts := range append([]string{"abcd", "abcd+efgh"}, relayingHosts...) {
		t.Run(hosts, func(t *testing.T) {
			t.Parallel()
			members := onHosts(t, hosts).open()
			each(t, members, func(_ int, m *member) error { return m.barrier().wait() })
			frozen, _ := freezeInTransfer(t, members[culprit])
			var calls []pending
			for _, m := range members {
				calls = append(calls, allReduce(m, "", zeros(floats(8*chunk))))
			}
			<-frozen
			for rank, m := range members {
				if rank == culprit {
					continue
				}
				check(t, eventually(m, func() error {
					if awaited := calls[rank].Operation().Awaited(); !slices.Equal(awaited, []int{culprit}) {
						return fmt.Errorf("rank %d waits for %v", rank, awaited)
					}
					return nil
				}))
			}
			members[0].SetTimeout(time.Millisecond)
			check(t, failsWith(calls[0].wait(), status.Timeout, "rank 3"))
		})
	}
}

// Rank 0 folds its host's data for the root, and has begun a call that the leaver never makes. That must not cost the root its sum.
func TestACallThatALeaverFinishedEndsOnEveryRank(t *testing.T) {
	const relay, leaver, slow, root = 0, 1, 2, 4
	for _, receives := range []bool{false, true} {
		members, of := onHosts(t, "aaabc").open(), floats(100)
		frozen, thaw := freezeInTransfer(t, members[slow])
		sum, calls := zeros(of), []pending{}
		for rank, m := range members {
			call := collective.Call{Kind: collective.Reduce, Root: root, Inputs: list(summed(of, rank))}
			if rank == root {
				call.Outputs = list(sum)
			}
			calls = append(calls, m.start(&call))
		}
		var stranded pending
		if receives {
			_, stranded = message(members[relay], collective.Receive, leaver, "", zeros(of))
		} else {
			stranded = allReduce(members[relay], "", zeros(of))
		}
		<-frozen
		check(t, cmp.Or(calls[leaver].wait(), members[leaver].close()))
		check(t, eventually(members[relay], func() error {
			if members[relay].Departure(leaver) == nil {
				return errors.New("the relay has not heard of the departure")
			}
			return nil
		}))
		thaw()
		check(t, cmp.Or(waitAll(calls...), holds(sum, series(0, len(members))...)))
		check(t, failsWith(stranded.wait(), status.PeerLost, "rank 1 has finished"))
	}
}

// Each rank's process ends as soon as its own calls have, while others may still need what it has passed on.
func TestRanksThatEndAtOnceHarmNobody(t *testing.T) {
	for _, hosts := range relayingHosts[:2] {
		for _, elements := range []int{7, 30001} {
			j := onHosts(t, hosts)
			each(t, j.open(), func(rank int, m *member) error {
				defer j.processes[rank].Shutdown()
				return runsRootedAndScatteredKinds(m, elements)
			})
		}
	}
}
