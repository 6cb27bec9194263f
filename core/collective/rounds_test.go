package collective_test

import (
	"bytes"
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/reduce"
)

// In these jobs members speak for each other: ten lone hosts, uneven hosts with servers, and a host of two blocks.
var relayingHosts = []string{"abcdefghij", "abacabcd+ef", "aaaaaaaaab"}

func onRelayingHosts(t *testing.T, test func(*testing.T, *job)) {
	for _, hosts := range relayingHosts {
		t.Run(hosts, func(t *testing.T) { test(t, onHosts(t, hosts)) })
	}
}

func TestEveryKindThroughRelays(t *testing.T) {
	onRelayingHosts(t, func(t *testing.T, j *job) {
		each(t, j.open(), func(_ int, m *member) error {
			return cmp.Or(runsEveryKind(m, floats(0)), runsEveryKind(m, spec(tensor.BFloat16, 3, 5)), runsEveryKind(m, floats(5000)),
				runsEveryKind(m, floats(2*chunk+1)), m.barrier().wait(),
				runsRootedAndScatteredKinds(m, 0), runsRootedAndScatteredKinds(m, 7), runsRootedAndScatteredKinds(m, 30001))
		})
	})
}

// noise has sums that depend on their order.
func noise(of tensor.Spec, seed int) tensor.Tensor {
	numbers, random := make([]float32, of.Elements()), rand.New(rand.NewPCG(3, uint64(seed)))
	for i := range numbers {
		numbers[i] = float32(random.NormFloat64())
	}
	made := zeros(of)
	reduce.Narrow(of.DType, made.Data, tensor.BytesOf(numbers))
	return made
}

// The early ranks run out of inline budget, so the later calls' data follows agreement instead of going with it.
func TestASmallSumHasTheSameBitsHoweverItTravels(t *testing.T) {
	const count = 140
	onRelayingHosts(t, func(t *testing.T, j *job) {
		var values []tensor.Tensor
		check(t, inTurn(j.open(), func(rank int, m *member) (calls []pending) {
			input := noise(floats(8<<10), rank)
			for i := range count {
				values = append(values, zeros(input.Spec))
				call := collective.Call{Kind: collective.AllReduce, Name: strconv.Itoa(i * (1 + rank%2*2) % count), Inputs: list(input), Outputs: values[len(values)-1:]}
				calls = append(calls, m.start(&call))
			}
			return calls
		}))
		for i, value := range values {
			if !bytes.Equal(value.Data, values[0].Data) {
				t.Fatalf("call %d of rank %d has other bits", i%count, i/count)
			}
		}
	})
}

func TestEveryRankNamesAMismatch(t *testing.T) {
	onRelayingHosts(t, func(t *testing.T, j *job) {
		members := j.open()
		for _, odd := range []int{1, len(members) - 1} {
			each(t, members, func(rank int, m *member) (err error) {
				for _, of := range []tensor.Spec{floats(3), floats(chunk)} {
					value := summed(of, rank)
					if rank == odd {
						value = summed(spec(tensor.Int32, 5), rank)
					}
					failure := allReduce(m, "loss", value).wait()
					err = cmp.Or(err, failsWith(failure, status.Mismatch, `"loss"`, fmt.Sprintf("rank %d called allreduce (sum) of int32 (5,)", odd)), holds(value, rank))
				}
				inputs := forEach(len(members), func(int) tensor.Tensor { return summed(floats(2), 1) })
				outputs := forEach(len(members), func(int) tensor.Tensor { return zeros(floats(2)) })
				if rank == odd {
					inputs[3] = zeros(floats(5))
				}
				failure := m.start(&collective.Call{Kind: collective.AllToAll, Inputs: inputs, Outputs: outputs}).wait()
				return cmp.Or(err, failsWith(failure, status.Mismatch, fmt.Sprintf("rank %d sends 5 elements to rank 3, which expects 2", odd)),
					holds(outputs[0]), runsEveryKind(m, floats(3)))
			})
		}
	})
}

// Only one rank makes the call, so no other can pass the news on.
func TestARankNamesOneThatLeftWithoutALinkToIt(t *testing.T) {
	onRelayingHosts(t, func(t *testing.T, j *job) {
		for _, before := range []bool{true, false} {
			members := j.open()
			each(t, members, func(_ int, m *member) error { return m.barrier().wait() })
			last := len(members) - 1
			if before {
				check(t, members[last].close())
			}
			waiting := allReduce(members[2], "", zeros(floats(3)))
			check(t, cmp.Or(members[last].close(), failsWith(waiting.wait(), status.PeerLost, fmt.Sprintf("cannot complete: rank %d has finished", last))))
		}
	})
}

func TestEveryRankNamesOneThatQuitsOrDies(t *testing.T) {
	for _, dies := range []bool{false, true} {
		members, of := onHosts(t, relayingHosts[0]).open(), floats(8*chunk)
		each(t, members, func(_ int, m *member) error { return m.barrier().wait() })
		quitting := allReduce(members[7], "", zeros(of))
		if dies {
			members[7].Node.Done.Cancel()
		} else {
			quitting.Cancel()
		}
		each(t, slices.Delete(members, 7, 8), func(_ int, m *member) error {
			return failsWith(allReduce(m, "", zeros(of)).wait(), status.PeerLost, "rank 7")
		})
	}
}

func TestLeavingAfterARelayedCollectiveHarmsNobody(t *testing.T) {
	onRelayingHosts(t, func(t *testing.T, j *job) {
		for i := range 4 {
			each(t, j.open(), func(rank int, m *member) error {
				value := summed(floats(1+i%2*2*chunk), rank)
				return cmp.Or(broadcast(m, i, value).wait(), m.close(), holds(value, i))
			})
		}
	})
}

func TestEveryRankLearnsWhoIsLate(t *testing.T) {
	onRelayingHosts(t, func(t *testing.T, j *job) {
		members := j.open()
		late := []int{0, len(members) - 2}
		var calls []pending
		for rank, m := range members {
			if !slices.Contains(late, rank) {
				calls = append(calls, allReduce(m, "step", zeros(floats(3))))
			}
		}
		deadline := time.Now().Add(patience)
		for i, rank := 0, 0; i < len(calls); {
			for slices.Contains(late, rank) {
				rank++
			}
			var awaited []int
			members[rank].Node.Loop.Do(func() { awaited = calls[i].Operation().Awaited() })
			switch {
			case slices.Equal(awaited, late):
				i, rank = i+1, rank+1
			case time.Now().After(deadline):
				t.Fatalf("rank %d waits for %v, not %v", rank, awaited, late)
			default:
				time.Sleep(5 * time.Millisecond)
			}
		}
		members[1].SetTimeout(time.Millisecond)
		check(t, failsWith(calls[0].wait(), status.Timeout, fmt.Sprintf("waiting for rank 0, rank %d;", late[1])))
	})
}

// Ranks 1 and 2 hear only from their leader, whose own two calls share no memory.
func TestDifferingOrdersFailBetweenRanksWithNoLink(t *testing.T) {
	err := inTurn(onHosts(t, "aaabb").open(), func(rank int, m *member) []pending {
		names, first, second := "ab", zeros(floats(1)), zeros(floats(1))
		if rank == 1 || rank == 2 {
			second = first
		}
		if rank == 2 {
			names = "ba"
		}
		return []pending{allReduce(m, names[:1], first), allReduce(m, names[1:], second)}
	})
	if err == nil || !strings.Contains(err.Error(), "where they share memory") {
		t.Fatalf("the calls ended with %v", err)
	}
}

// The root may send only so much before it hears that its receiver has begun.
func TestABroadcastLongerThanWhatMayGoAhead(t *testing.T) {
	each(t, startJob(t, pairs[0]).open(), func(rank int, m *member) error {
		value := summed(floats(70*chunk), rank)
		return cmp.Or(broadcast(m, 1, value).wait(), holds(value, 1))
	})
}

// The odd ranks discard what they gather, by passing one tensor for every output. They pass on the others' data all the same.
func TestOutputsThatOverlapSpoilNoOtherRank(t *testing.T) {
	members, of := onHosts(t, relayingHosts[0]).open(), floats(chunk)
	each(t, members, func(rank int, m *member) error {
		outputs := forEach(len(members), func(int) tensor.Tensor { return zeros(of) })
		if rank%2 == 1 {
			outputs = slices.Repeat(outputs[:1], len(members))
		}
		err := m.start(&collective.Call{Kind: collective.AllGather, Inputs: list(summed(of, rank)), Outputs: outputs}).wait()
		for from := 0; rank%2 == 0 && from < len(members); from++ {
			err = cmp.Or(err, holds(outputs[from], from))
		}
		return err
	})
}
