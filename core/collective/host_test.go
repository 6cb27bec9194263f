package collective_test

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/arena"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/collective/local"
)

var wayOptions = map[local.Way]arena.Options{local.InPlace: {}, local.Direct: {}, local.Staged: {NoDirectReads: true}}

// onOneHost opens a group whose members have each other's control blocks, which takes its first two calls.
func onOneHost(t *testing.T, workers int, options arena.Options) (*job, []*member) {
	j := startJob(t, layout{workers, 0, "auto"})
	for _, process := range j.processes {
		process.Arena = options
	}
	members := j.open()
	each(t, members, func(_ int, m *member) error { return cmp.Or(m.barrier().wait(), m.barrier().wait()) })
	return j, members
}

func onEveryWay(t *testing.T, workers int, test func(t *testing.T, way local.Way, members []*member)) {
	for way, options := range wayOptions {
		t.Run(fmt.Sprint("way ", way), func(t *testing.T) {
			_, members := onOneHost(t, workers, options)
			test(t, way, members)
		})
	}
}

// placed moves a tensor to the arena, if the way needs that.
func placed(t *testing.T, m *member, way local.Way, value tensor.Tensor) tensor.Tensor {
	if way != local.InPlace {
		return value
	}
	block, err := m.Node.Arena.Alloc(len(value.Data))
	if err != nil {
		panic(err)
	}
	t.Cleanup(block.Free)
	copy(block.Data, value.Data)
	return tensor.Tensor{Spec: value.Spec, Data: block.Data}
}

func wayOfAllReduce(way local.Way) local.Way {
	if way == local.Direct {
		return local.Staged
	}
	return way
}

func (m *member) exchanged() (counts [3]int) {
	m.Node.Loop.Do(func() { counts = m.group.Exchanged() })
	return counts
}

func TestEachWayIsTakenAndCountsItsBytes(t *testing.T) {
	onEveryWay(t, 3, func(t *testing.T, way local.Way, members []*member) {
		each(t, members, func(rank int, m *member) error {
			of := floats(9*chunk + 7)
			value := placed(t, m, way, summed(of, rank))
			err := cmp.Or(allReduce(m, "", value).wait(), holds(value, 0, 1, 2))
			if counts := m.exchanged(); counts[wayOfAllReduce(way)] != 1 {
				err = cmp.Or(err, fmt.Errorf("the calls by each way are %v", counts))
			}
			m.Node.Loop.Do(func() {
				for _, bytes := range []uint64{m.Node.Loop.BytesSent, m.Node.Loop.BytesReceived} {
					if share := float64(bytes) / float64(of.Bytes()); share < 1.33 || share > 1.34 {
						err = cmp.Or(err, fmt.Errorf("%.3f of the tensor was counted, not 4/3", share))
					}
				}
			})
			before := m.exchanged()
			broadcast := &collective.Call{Kind: collective.Broadcast, Outputs: list(value)}
			if rank == 0 {
				broadcast.Inputs = broadcast.Outputs
			}
			if err = cmp.Or(err, m.start(broadcast).wait()); rank == 0 && m.exchanged()[way] != before[way]+1 {
				err = cmp.Or(err, fmt.Errorf("after a broadcast, the calls by each way are %v", m.exchanged()))
			}
			return cmp.Or(err, runsEveryKind(m, floats(chunk+1)), runsRootedAndScatteredKinds(m, 70001), runsRootedAndScatteredKinds(m, 1500))
		})
	})
}

// Rank 0 starts more calls than it has slots, lanes and staging, so the members offer each call in different ways.
func TestMoreCallsThanTheHostHasRoomFor(t *testing.T) {
	const count = 80
	onEveryWay(t, 3, func(t *testing.T, way local.Way, members []*member) {
		values := make([][]tensor.Tensor, count)
		check(t, inTurn(members, func(rank int, m *member) (calls []pending) {
			for i := range count {
				name := i * []int{1, count - 1, 7}[rank] % count
				value := placed(t, m, way, summed(floats([]int{4100, 4100, 4100, 4100, 4100, 4100, 3, 20000}[name%8]), name+rank))
				calls, values[name] = append(calls, allReduce(m, strconv.Itoa(name), value)), append(values[name], value)
			}
			return calls
		}))
		for name := range values {
			for _, value := range values[name] {
				check(t, holds(value, series(name, 3)...))
			}
		}
	})
}

func TestARegionWithNoRoomLeavesCallsToFrames(t *testing.T) {
	j, members := onOneHost(t, 2, arena.Options{})
	for _, m := range members {
		m.Node.Arena.Close()
	}
	for _, group := range [][]*member{members, j.open()} {
		each(t, group, func(_ int, m *member) error {
			return cmp.Or(runsEveryKind(m, floats(3)), runsEveryKind(m, floats(chunk)))
		})
	}
}

func TestDisagreementOnOneHostWritesNothingAndLeaksNothing(t *testing.T) {
	onEveryWay(t, 3, func(t *testing.T, way local.Way, members []*member) {
		each(t, members, func(rank int, m *member) (err error) {
			value := placed(t, m, way, summed(floats([]int{2 * chunk, 5, 2 * chunk}[rank]), rank))
			for range 70 {
				err = cmp.Or(err, failsWith(allReduce(m, "loss", value).wait(), status.Mismatch, `"loss"`, "rank 1", "(5,)"))
			}
			later := placed(t, m, way, summed(floats(2*chunk), rank))
			err = cmp.Or(err, holds(value, rank), allReduce(m, "loss", later).wait(), holds(later, 0, 1, 2))
			if counts := m.exchanged(); counts[wayOfAllReduce(way)] != 1 {
				err = cmp.Or(err, fmt.Errorf("the calls by each way are %v", counts))
			}
			return err
		})
	})
}

// Rank 1 offers its call, is interrupted, and reuses its memory, before or while the others read it.
func TestAnInterruptedMemberFailsTheOthers(t *testing.T) {
	for _, delay := range []time.Duration{-1, 0, time.Millisecond} {
		onEveryWay(t, 3, func(t *testing.T, way local.Way, members []*member) {
			var values []tensor.Tensor
			for rank, m := range members {
				values = append(values, placed(t, m, way, summed(floats(16*chunk), rank)))
			}
			interrupted := allReduce(members[1], "", values[1])
			interrupt := func() {
				interrupted.Cancel()
				_ = interrupted.wait()
				clear(values[1].Data)
			}
			if delay < 0 {
				interrupt()
			}
			calls := []pending{allReduce(members[0], "", values[0]), 2: allReduce(members[2], "", values[2])}
			if delay >= 0 {
				time.Sleep(delay)
				interrupt()
			}
			for _, rank := range []int{0, 2} {
				if err := calls[rank].wait(); err != nil || delay < 0 {
					check(t, failsWith(err, status.PeerLost, "rank 1"))
				} else {
					check(t, holds(values[rank], 0, 1, 2))
				}
			}
		})
	}
}

func TestAWaitOnOneHostEndsAtItsDeadline(t *testing.T) {
	_, members := onOneHost(t, 3, arena.Options{})
	members[0].SetTimeout(time.Millisecond)
	allReduce(members[1], "", zeros(floats(1)))
	check(t, failsWith(allReduce(members[0], "", zeros(floats(1))).wait(), status.Timeout, "waiting for rank 2"))
}

// A rank's last slot outlives it: rank 1 takes no step until rank 0 has finished the call and stopped.
func TestASlotCanBeReadAfterItsMemberHasStopped(t *testing.T) {
	_, members := onOneHost(t, 2, arena.Options{})
	late, early := members[0], members[1]
	values := []tensor.Tensor{summed(floats(9), 0), summed(floats(9), 1)}
	var request pending
	late.Node.Loop.Do(func() {
		request = began(late.group.Start(&collective.Call{Kind: collective.AllReduce, Inputs: values[:1], Outputs: values[:1]}))
		request.refusal = cmp.Or(request.refusal, allReduce(early, "", values[1]).wait())
		early.Node.Done.Cancel()
		early.Node.Done.Wait(patience)
	})
	check(t, cmp.Or(request.wait(), holds(values[0], 0, 1), holds(values[1], 0, 1)))
}

func TestSleepersAreWokenForSlotsAndExchanges(t *testing.T) {
	_, members := onOneHost(t, 2, arena.Options{})
	each(t, members, func(rank int, m *member) (err error) {
		for i, count := range slices.Repeat([]int{1, 1, 4 * chunk, 4 * chunk}, 3) {
			if i%2 == rank {
				time.Sleep(3 * time.Millisecond)
			}
			value, completed := summed(floats(count), rank), make(chan struct{})
			call := allReduce(m, "", value)
			// No caller waits, so the background goroutine must be woken.
			call.Watch(func() { close(completed) })
			select {
			case <-completed:
			case <-time.After(patience):
				return fmt.Errorf("call %d hung", i)
			}
			err = cmp.Or(err, call.wait(), holds(value, 0, 1))
		}
		return err
	})
}

func TestAGroupThatHasDissolvedHoldsNoSharedMemory(t *testing.T) {
	j, open := onOneHost(t, 2, arena.Options{})
	region := open[0].Node.Arena
	before := region.Bytes()
	each(t, j.open(), func(_ int, m *member) error {
		err := m.barrier().wait()
		if m.Rank == 0 && region.Bytes() == before {
			return fmt.Errorf("the group has no control block: %w", err)
		}
		return cmp.Or(err, m.close())
	})
	for deadline := time.Now().Add(patience); region.Bytes() != before; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("the region holds %d bytes, not %d", region.Bytes(), before)
		}
	}
}
