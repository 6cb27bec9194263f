package worker_test

import (
	"cmp"
	"errors"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// oddOneOut gives rank 1 another spec.
func oddOneOut(rank int, usual tensor.Spec) tensor.Spec {
	if rank == 1 {
		return spec(tensor.Int32, 5)
	}
	return usual
}

func TestAMismatchFailsOneRoundForEveryone(t *testing.T) {
	onLayouts(t, trios, func(t *testing.T, j *job) {
		stores, of := j.open(), floats(3*chunk)
		initEverywhere(t, stores, 0, of)
		each(t, stores, func(rank int, store *worker.Store) error {
			err := pushPull(store, 0, zeros(oddOneOut(rank, of))).wait()
			return cmp.Or(failsWith(err, status.Mismatch, "key 0", "rank 1", "int32 (5,)"), pulls(store, 0, of, 1), sumsOneRound(store, 0, of))
		})
	})
}

func TestARoundQueuedBehindAMismatchSucceeds(t *testing.T) {
	onLayouts(t, pairs, func(t *testing.T, j *job) {
		stores, of := j.open(), floats(3*chunk)
		initEverywhere(t, stores, 0, of)
		value := summed(of, 20)
		bad, good := pushPull(stores[0], 0, zeros(of)), pushPull(stores[0], 0, value)
		check(t, failsWith(push(stores[1], 0, zeros(floats(1))).wait(), status.Mismatch))
		check(t, cmp.Or(sumsOneRound(stores[1], 0, of), failsWith(bad.wait(), status.Mismatch), good.wait(), holds(value, 20, 21)))
	})
}

func TestABarrierReportsAMismatchOnce(t *testing.T) {
	onLayouts(t, trios, func(t *testing.T, j *job) {
		stores, of := j.open(), floats(3*chunk)
		initEverywhere(t, stores, 0, of)
		check(t, push(stores[0], 0, zeros(of)).wait())
		push(stores[1], 0, zeros(floats(1))) // never waited for; and rank 2 does not push at all
		each(t, stores, func(_ int, store *worker.Store) error {
			return cmp.Or(failsWith(began(store.Barrier()).wait(), status.Mismatch, "key 0"),
				began(store.Barrier()).wait(), pulls(store, 0, of, 1), sumsOneRound(store, 0, of), closeStore(store))
		})
	})
}

func TestABarrierLeavesOutAMismatchThatFollowsIt(t *testing.T) {
	onLayouts(t, pairs, func(t *testing.T, j *job) {
		stores, of := j.open(), floats(3)
		initEverywhere(t, stores, 0, of)
		early := began(stores[1].Barrier())
		check(t, failsWith(push(stores[1], 0, zeros(floats(1))).wait(), status.Mismatch))
		check(t, waitAll(began(stores[0].Barrier()), early))
		check(t, failsWith(pushPull(stores[0], 0, zeros(of)).wait(), status.Mismatch))
		each(t, stores, func(_ int, store *worker.Store) error { return sumsOneRound(store, 0, of) })
	})
}

func TestAMismatchedInitReachesTheOthers(t *testing.T) {
	onLayouts(t, pairs, func(t *testing.T, j *job) {
		stores, of := j.open(), floats(2*chunk)
		check(t, initKey(stores[0], 0, summed(of, 1)).wait())
		check(t, failsWith(initKey(stores[1], 0, zeros(floats(2))).wait(), status.Mismatch, "init", "rank 1"))
		check(t, failsWith(pushPull(stores[0], 0, zeros(of)).wait(), status.Mismatch, "rank 1"))
		check(t, failsWith(initKey(stores[0], 0, zeros(floats(2))).wait(), status.Mismatch, "init again"))
		each(t, stores, func(_ int, store *worker.Store) error {
			return cmp.Or(pulls(store, 0, of, 1), sumsOneRound(store, 0, of))
		})
	})
}

func TestABadArgumentUsesNoRound(t *testing.T) {
	stores, of := startJob(t, pairs[0]).open(), floats(4)
	initEverywhere(t, stores, 0, of)
	for word, call := range map[string]pending{
		"key 9 is unknown": began(stores[0].Push(keys(0, 9), list(zeros(of), zeros(of)), 0)),
		"must be alike":    began(stores[0].Push(keys(0, 0), list(zeros(of), zeros(floats(5))), 0)),
		"out for key 0":    began(stores[0].PushPull(keys(0), list(zeros(of)), list(zeros(floats(5))), 0)),
	} {
		check(t, failsWith(call.wait(), status.Argument, word))
	}
	each(t, stores, func(_ int, store *worker.Store) error { return sumsOneRound(store, 0, of) })
}

func TestACancelledPullLeavesItsOutputAlone(t *testing.T) {
	onLayouts(t, pairs, func(t *testing.T, j *job) {
		stores, of := j.open(), floats(3*chunk)
		initEverywhere(t, stores, 0, of)
		check(t, push(stores[0], 0, summed(of, 2)).wait())
		out := summed(of, 9)
		cancelled := pull(stores[0], 0, out)
		cancelled.Cancel()
		check(t, failsWith(cancelled.wait(), status.Cancelled))
		check(t, cmp.Or(push(stores[1], 0, summed(of, 3)).wait(), pulls(stores[0], 0, of, 2, 3), holds(out, 9)))
	})
}

func TestACancelledPushFailsItsStoreAndWhoeverNeedsIt(t *testing.T) {
	onLayouts(t, trios, func(t *testing.T, j *job) {
		stores, of := j.open(), floats(24*chunk)
		initEverywhere(t, stores, 0, of)
		value := zeros(of)
		cancelled := pushPull(stores[1], 0, value)
		cancelled.Cancel()
		check(t, failsWith(cancelled.wait(), status.Cancelled))
		copy(value.Data, value.Data[1:]) // the race detector sees any later use by the library
		check(t, failsWith(pull(stores[1], 0, value).wait(), status.Cancelled, "has failed"))
		check(t, failsWith(began(stores[0].Barrier()).wait(), status.PeerLost, "rank 1", "cancelled"))
	})
}

func TestCloseFlushesPushesAndWaitsForNobody(t *testing.T) {
	onLayouts(t, pairs, func(t *testing.T, j *job) {
		const rounds = 4
		stores, of := j.open(), floats(3*chunk)
		initEverywhere(t, stores, 0, of)
		var pushes []pending
		for round := range rounds {
			pushes = append(pushes, push(stores[0], 0, summed(of, round)))
		}
		unanswered := pull(stores[0], 0, zeros(of))
		check(t, cmp.Or(closeStore(stores[0]), waitAll(pushes...), failsWith(unanswered.wait(), status.Cancelled)))
		check(t, failsWith(push(stores[0], 0, zeros(of)).wait(), status.Argument, "closed"))
		for round := range rounds {
			check(t, cmp.Or(push(stores[1], 0, summed(of, 5)).wait(), pulls(stores[1], 0, of, round, 5)))
		}
		check(t, failsWith(pushPull(stores[1], 0, zeros(of)).wait(), status.PeerLost, "key 0", "rank 0"))
	})
}

func TestEveryWaitForAMemberEndsWhenItLeaves(t *testing.T) {
	of := floats(2 * chunk)
	waits := map[string]func(*worker.Store) pending{
		"init":     func(store *worker.Store) pending { return initKey(store, 1, zeros(of)) },
		"pushpull": func(store *worker.Store) pending { return pushPull(store, 0, zeros(of)) },
		"barrier":  func(store *worker.Store) pending { return began(store.Barrier()) },
		"push": func(store *worker.Store) pending {
			push(store, 0, zeros(of))
			push(store, 0, zeros(of))
			return push(store, 0, zeros(of))
		},
	}
	onLayouts(t, pairs, func(t *testing.T, j *job) {
		for name, begin := range waits {
			for _, leavesFirst := range []bool{false, true} {
				stores := j.open()
				initEverywhere(t, stores, 0, of)
				if leavesFirst {
					check(t, closeStore(stores[0]))
				}
				call := begin(stores[1])
				if err := cmp.Or(closeStore(stores[0]), failsWith(call.wait(), status.PeerLost, "rank 0")); err != nil {
					t.Errorf("%s: %v", name, err)
				}
			}
		}
	})
}

func TestATimeoutNamesTheCall(t *testing.T) {
	j, of := startJob(t, pairs[0]), floats(3)
	j.open() // the job forms under the long timeout
	j.timeout = 100 * time.Millisecond
	forInit, forCollective := initKey(j.open()[1], 5, zeros(of)), allReduce(j.open()[0], "loss", zeros(of))
	check(t, failsWith(forInit.wait(), status.Timeout, "init of key 5", "rank 0"))
	check(t, failsWith(forCollective.wait(), status.Timeout, `allreduce "loss"`, "rank 1"))
}

func TestALostServerIsNamed(t *testing.T) {
	j := startJob(t, layout{2, 2, "tcp"})
	stores, of := j.open(), floats(4*chunk)
	initEverywhere(t, stores, 0, of)
	call := pushPull(stores[0], 0, zeros(of))
	j.dedicated[1].Stop(errors.New("switched off"))
	check(t, failsWith(call.wait(), status.PeerLost, "server 1"))
}
