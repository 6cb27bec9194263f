package collective_test

import (
	"cmp"
	"fmt"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective"
)

func forEach(count int, tensorOf func(member int) tensor.Tensor) (tensors []tensor.Tensor) {
	for member := range count {
		tensors = append(tensors, tensorOf(member))
	}
	return tensors
}

// runsRootedAndScatteredKinds gives every pair of members its own size and data, so that nothing can be misplaced.
func runsRootedAndScatteredKinds(m *member, size int) error {
	count, rank := len(m.Members), m.Rank
	root, of, all := count-1, floats(size), series(0, count)
	uneven := func(slot int) tensor.Spec { return floats(size * (slot % 3)) }
	calls := []collective.Call{
		{Kind: collective.Reduce, Root: root, Inputs: list(summed(of, rank))},
		{Kind: collective.Gather, Root: root, Inputs: list(summed(of, rank))},
		{Kind: collective.Scatter, Root: root, Outputs: list(zeros(of))},
		{Kind: collective.ReduceScatter, Outputs: list(zeros(uneven(rank))),
			Inputs: forEach(count, func(to int) tensor.Tensor { return summed(uneven(to), to+rank) })},
		{Kind: collective.AllGather, Inputs: list(summed(uneven(rank), rank)),
			Outputs: forEach(count, func(from int) tensor.Tensor { return zeros(uneven(from)) })},
		{Kind: collective.AllToAll, Inputs: forEach(count, func(to int) tensor.Tensor { return summed(uneven(2*rank+to), 5*rank+to) }),
			Outputs: forEach(count, func(from int) tensor.Tensor { return zeros(uneven(2*from + rank)) })},
	}
	if rank == root {
		calls[0].Outputs = calls[0].Inputs
		calls[1].Outputs = forEach(count, func(int) tensor.Tensor { return zeros(of) })
		calls[2].Inputs = forEach(count, func(to int) tensor.Tensor { return summed(of, to) })
	}
	var begun []pending
	for i := range calls {
		begun = append(begun, m.start(&calls[i]))
	}
	err := cmp.Or(waitAll(begun...), holds(calls[2].Outputs[0], rank), holds(calls[3].Outputs[0], series(rank, count)...))
	for from := range count {
		err = cmp.Or(err, holds(calls[4].Outputs[from], from), holds(calls[5].Outputs[from], 5*from+rank))
		if rank == root {
			err = cmp.Or(err, holds(calls[0].Outputs[0], all...), holds(calls[1].Outputs[from], from))
		}
	}
	return err
}

func TestRootedAndScatteredKinds(t *testing.T) {
	onLayouts(t, everyLayout, func(t *testing.T, j *job) {
		each(t, j.open(), func(_ int, m *member) error {
			return cmp.Or(runsRootedAndScatteredKinds(m, 0), runsRootedAndScatteredKinds(m, 7), runsRootedAndScatteredKinds(m, 70001))
		})
	})
}

func TestAnAllToAllWhoseSizesDoNotPairUp(t *testing.T) {
	each(t, startJob(t, trios[0]).open(), func(rank int, m *member) error {
		inputs, outputs := forEach(3, func(int) tensor.Tensor { return zeros(floats(2)) }), forEach(3, func(int) tensor.Tensor { return zeros(floats(2)) })
		if rank == 1 {
			inputs[2] = zeros(floats(5))
		}
		err := m.start(&collective.Call{Kind: collective.AllToAll, Inputs: inputs, Outputs: outputs}).wait()
		return failsWith(err, status.Mismatch, "rank 1 sends 5 elements to rank 2, which expects 2")
	})
}

func message(m *member, kind collective.Kind, peer int, tag string, data tensor.Tensor) (*collective.Message, pending) {
	call := collective.Call{Kind: kind, Root: peer, Name: tag, Inputs: list(data)}
	if kind == collective.Receive {
		call.Inputs, call.Outputs = nil, call.Inputs
	}
	begun, err := m.startMessage(&call)
	if err != nil {
		return nil, began(nil, err)
	}
	return begun, began(&begun.Request, nil)
}

func TestMessagesMatchByTagThenOrderAndOutliveBarriers(t *testing.T) {
	onLayouts(t, trios, func(t *testing.T, j *job) {
		members := j.open()
		for _, of := range []tensor.Spec{floats(0), floats(9), floats(200001)} {
			first, second, tagged := zeros(of), zeros(of), zeros(of)
			anywhere, receiving := message(members[0], collective.Receive, collective.AnySource, "tag", tagged)
			_, sendingFirst := message(members[1], collective.Send, 0, "", summed(of, 1))
			_, sendingSecond := message(members[1], collective.Send, 0, "", summed(of, 2))
			each(t, members, func(_ int, m *member) error { return m.barrier().wait() })
			_, sendingTagged := message(members[2], collective.Send, 0, "tag", summed(of, 3))
			_, receivingFirst := message(members[0], collective.Receive, 1, "", first)
			_, receivingSecond := message(members[0], collective.Receive, 1, "", second)
			check(t, waitAll(receiving, sendingFirst, sendingSecond, sendingTagged, receivingFirst, receivingSecond))
			check(t, cmp.Or(holds(first, 1), holds(second, 2), holds(tagged, 3)))
			if source, err := anywhere.Source(); source != 2 {
				t.Errorf("the source is %d (%v), not 2", source, err)
			}
		}
	})
}

func TestAMessageOfTheWrongSizeOrFromAMemberThatLeft(t *testing.T) {
	members := startJob(t, pairs[0]).open()
	_, sending := message(members[0], collective.Send, 1, "", zeros(floats(3)))
	_, receiving := message(members[1], collective.Receive, 0, "", zeros(floats(4)))
	check(t, cmp.Or(failsWith(sending.wait(), status.Mismatch, "(3,)", "(4,)"), failsWith(receiving.wait(), status.Mismatch, "rank 0")))
	_, receiving = message(members[1], collective.Receive, collective.AnySource, "", zeros(floats(4)))
	check(t, members[0].close())
	check(t, failsWith(receiving.wait(), status.PeerLost, "rank 0"))
}

func TestLeavingALargeReductionFailsTheOthers(t *testing.T) {
	for i := range 4 {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			members, of := startJob(t, layout{4, 1, "auto"}, "a", "a", "b", "b", "c").open(), floats(1<<20)
			quitting := allReduce(members[i], "", zeros(of))
			check(t, cmp.Or(members[i].close(), failsWith(quitting.wait(), status.Cancelled)))
			each(t, members, func(rank int, m *member) error {
				if rank == i {
					return nil
				}
				return failsWith(allReduce(m, "", zeros(of)).wait(), status.PeerLost, fmt.Sprintf("rank %d", i))
			})
		})
	}
}
