package collective_test

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/reduce"
)

func inPlace(kind collective.Kind, name string, values []float32) *collective.Call {
	both := list(tensor.Tensor{Spec: floats(len(values)), Data: tensor.BytesOf(values)})
	return &collective.Call{Kind: kind, Op: reduce.Sum, Name: name, Inputs: both, Outputs: both}
}

// A rank takes as many steps as its turn, so a step's sum counts those whose turn is greater.
func runsUnevenSteps(m *member, turn int) error {
	members := len(m.Members)
	for step := range turn {
		sums := [][]float32{slices.Repeat([]float32{1}, 3), slices.Repeat([]float32{1}, 40_000), {1}}
		var calls []pending
		for i := range sums {
			which := (i + m.Rank) % len(sums)
			calls = append(calls, m.start(inPlace(collective.AllReduce, strconv.Itoa(which), sums[which])))
		}
		if err := waitAll(calls...); err != nil {
			return err
		}
		for _, sum := range sums {
			if want := float32(members - 1 - step); slices.Min(sum) != want || slices.Max(sum) != want {
				return fmt.Errorf("step %d summed to %v, not %v", step, sum[0], want)
			}
		}
	}
	count := []float32{1}
	if err := m.start(inPlace(collective.StandIn, "", count)).wait(); err != nil || int(count[0]) != members {
		return cmp.Or(err, fmt.Errorf("the wait ended with %v of %d members", count[0], members))
	}
	return nil
}

func TestMembersThatRunOutOfWorkGiveZeros(t *testing.T) {
	test := func(t *testing.T, j *job) {
		each(t, j.open(), func(rank int, m *member) error {
			last := len(m.Members) - 1
			return cmp.Or(runsUnevenSteps(m, rank), runsUnevenSteps(m, last-rank), runsUnevenSteps(m, (rank+2)%(last+1)))
		})
	}
	onLayouts(t, everyLayout, test)
	t.Run("relays", func(t *testing.T) { test(t, onHosts(t, "abacabcd+ef")) })
}

func TestAMemberThatStandsInFailsWhatZerosCannotServe(t *testing.T) {
	onLayouts(t, trios, func(t *testing.T, j *job) {
		each(t, j.open(), func(rank int, m *member) error {
			if rank == 2 {
				call := inPlace(collective.Broadcast, "weights", []float32{1})
				call.Root = rank
				if err := failsWith(m.start(call).wait(), status.Mismatch, "weights", "join"); err != nil {
					return err
				}
			}
			return cmp.Or(m.start(inPlace(collective.StandIn, "", []float32{1})).wait(), m.barrier().wait())
		})
	})
}
