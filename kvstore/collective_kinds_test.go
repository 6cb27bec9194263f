package kvstore_test

import (
	"cmp"
	"fmt"
	"testing"

	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/kvstore"
)

func forEach(members int, tensorOf func(member int) tensor.Tensor) (tensors []tensor.Tensor) {
	for member := range members {
		tensors = append(tensors, tensorOf(member))
	}
	return tensors
}

// runsRootedAndScatteredKinds gives every pair of members its own size and data, so that nothing can be misplaced.
func runsRootedAndScatteredKinds(store *kvstore.Store, size int) error {
	members, rank := len(store.Members), store.Rank
	root, of, all := members-1, floats(size), series(0, members)
	uneven := func(slot int) tensor.Spec { return floats(size * (slot % 3)) }
	calls := []collective.Call{
		{Kind: collective.Reduce, Root: root, Inputs: list(summed(of, rank))},
		{Kind: collective.Gather, Root: root, Inputs: list(summed(of, rank))},
		{Kind: collective.Scatter, Root: root, Outputs: list(zeros(of))},
		{Kind: collective.ReduceScatter, Outputs: list(zeros(uneven(rank))),
			Inputs: forEach(members, func(to int) tensor.Tensor { return summed(uneven(to), to+rank) })},
		{Kind: collective.AllGather, Inputs: list(summed(uneven(rank), rank)),
			Outputs: forEach(members, func(from int) tensor.Tensor { return zeros(uneven(from)) })},
		{Kind: collective.AllToAll, Inputs: forEach(members, func(to int) tensor.Tensor { return summed(uneven(2*rank+to), 5*rank+to) }),
			Outputs: forEach(members, func(from int) tensor.Tensor { return zeros(uneven(2*from + rank)) })},
	}
	if rank == root {
		calls[0].Outputs = calls[0].Inputs
		calls[1].Outputs = forEach(members, func(int) tensor.Tensor { return zeros(of) })
		calls[2].Inputs = forEach(members, func(to int) tensor.Tensor { return summed(of, to) })
	}
	var begun []pending
	for i := range calls {
		begun = append(begun, began(store.Collective(&calls[i])))
	}
	err := cmp.Or(waitAll(begun...), holds(calls[2].Outputs[0], rank), holds(calls[3].Outputs[0], series(rank, members)...))
	for from := range members {
		err = cmp.Or(err, holds(calls[4].Outputs[from], from), holds(calls[5].Outputs[from], 5*from+rank))
		if rank == root {
			err = cmp.Or(err, holds(calls[0].Outputs[0], all...), holds(calls[1].Outputs[from], from))
		}
	}
	return err
}

func TestRootedAndScatteredKinds(t *testing.T) {
	onLayouts(t, everyLayout, func(t *testing.T, j *job) {
		each(t, j.open(named("group")), func(_ int, store *kvstore.Store) error {
			return cmp.Or(runsRootedAndScatteredKinds(store, 0), runsRootedAndScatteredKinds(store, 7), runsRootedAndScatteredKinds(store, 70001))
		})
	})
}

func TestAnAllToAllWhoseSizesDoNotPairUp(t *testing.T) {
	each(t, startJob(t, trios[0]).open(), func(rank int, store *kvstore.Store) error {
		inputs, outputs := forEach(3, func(int) tensor.Tensor { return zeros(floats(2)) }), forEach(3, func(int) tensor.Tensor { return zeros(floats(2)) })
		if rank == 1 {
			inputs[2] = zeros(floats(5))
		}
		err := began(store.Collective(&collective.Call{Kind: collective.AllToAll, Inputs: inputs, Outputs: outputs})).wait()
		return failsWith(err, status.Mismatch, "rank 1 sends 5 elements to rank 2, which expects 2")
	})
}

func message(store *kvstore.Store, kind collective.Kind, peer int, tag string, data tensor.Tensor) (*collective.Message, pending) {
	call := collective.Call{Kind: kind, Root: peer, Name: tag, Inputs: list(data)}
	if kind == collective.Receive {
		call.Inputs, call.Outputs = nil, call.Inputs
	}
	begun, err := store.Message(&call)
	if err != nil {
		return nil, began(nil, err)
	}
	return begun, began(&begun.Request, nil)
}

func TestMessagesMatchByTagThenOrderAndOutliveBarriers(t *testing.T) {
	onLayouts(t, trios, func(t *testing.T, j *job) {
		stores := j.open(named("group"))
		for _, of := range []tensor.Spec{floats(0), floats(9), floats(200001)} {
			first, second, tagged := zeros(of), zeros(of), zeros(of)
			anywhere, receiving := message(stores[0], collective.Receive, collective.AnySource, "tag", tagged)
			_, sendingFirst := message(stores[1], collective.Send, 0, "", summed(of, 1))
			_, sendingSecond := message(stores[1], collective.Send, 0, "", summed(of, 2))
			each(t, stores, func(_ int, store *kvstore.Store) error { return began(store.Barrier()).wait() })
			_, sendingTagged := message(stores[2], collective.Send, 0, "tag", summed(of, 3))
			_, receivingFirst := message(stores[0], collective.Receive, 1, "", first)
			_, receivingSecond := message(stores[0], collective.Receive, 1, "", second)
			check(t, waitAll(receiving, sendingFirst, sendingSecond, sendingTagged, receivingFirst, receivingSecond))
			check(t, cmp.Or(holds(first, 1), holds(second, 2), holds(tagged, 3)))
			if source, err := anywhere.Source(); source != 2 {
				t.Errorf("the source is %d (%v), not 2", source, err)
			}
		}
	})
}

func TestAMessageOfTheWrongSizeOrFromAMemberThatLeft(t *testing.T) {
	stores := startJob(t, pairs[0]).open()
	_, sending := message(stores[0], collective.Send, 1, "", zeros(floats(3)))
	_, receiving := message(stores[1], collective.Receive, 0, "", zeros(floats(4)))
	check(t, cmp.Or(failsWith(sending.wait(), status.Mismatch, "(3,)", "(4,)"), failsWith(receiving.wait(), status.Mismatch, "rank 0")))
	_, receiving = message(stores[1], collective.Receive, collective.AnySource, "", zeros(floats(4)))
	check(t, closeStore(stores[0]))
	check(t, failsWith(receiving.wait(), status.PeerLost, "rank 0"))
}

func TestLeavingALargeReductionFailsTheOthers(t *testing.T) {
	for i := range 4 {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			stores, of := startJob(t, layout{4, 1, "auto"}, "a", "a", "b", "b", "c").open(), floats(1<<20)
			quitting := allReduce(stores[i], "", zeros(of))
			check(t, cmp.Or(closeStore(stores[i]), failsWith(quitting.wait(), status.Cancelled)))
			each(t, stores, func(rank int, store *kvstore.Store) error {
				if rank == i {
					return nil
				}
				return failsWith(allReduce(store, "", zeros(of)).wait(), status.PeerLost, fmt.Sprintf("rank %d", i))
			})
		})
	}
}
