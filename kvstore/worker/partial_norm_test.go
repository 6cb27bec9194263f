package worker_test

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/storage/table"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// budgetedTable is clipped too, and is never pushed. A barrier waits for its parts' votes.
var budgetedTable = embedding{key: keyNamed("table"), options: table.Spec{Dim: 2, MaxRows: 100}}

// openClipped makes keys 0 to 2 of one zero each, under SGD on the sum with a rate of 1 and a limit of 5.
// Weight decay would show a step on a key that nobody pushed, so key 2 has that, and holds 1.
func openClipped(t *testing.T, j *job, adjust ...func(*worker.Options)) []*worker.Store {
	plain, _ := optim.New("sgd", map[string]float64{"lr": 1, "max_grad_norm": 5})
	decaying, _ := optim.New("sgd", map[string]float64{"lr": 1, "max_grad_norm": 5, "weight_decay": 0.5})
	stores := j.open(adjust...)
	each(t, stores, func(_ int, store *worker.Store) error {
		return cmp.Or(began(store.Init(keys(0, 1, 2), list(vector(0), vector(0), vector(1)))).wait(), budgetedTable.create(store),
			store.SetOptimizer(plain, nil), store.SetOptimizer(decaying, keys(2)))
	})
	return stores
}

func weighs(store *worker.Store, want ...float32) error {
	got := make([]float32, 3)
	err := began(store.Pull(keys(0, 1, 2), list(vector(got[:1]...), vector(got[1:2]...), vector(got[2:]...)), 0)).wait()
	if err == nil && !slices.EqualFunc(got, want, func(a, b float32) bool { return math.Abs(float64(a-b)) < 1e-4 }) {
		err = fmt.Errorf("the weights are %v, and not %v", got, want)
	}
	return err
}

// pushEverything moves keys 0 and 1 by -3 and -4 if two members call it, and halves key 2.
func pushEverything(store *worker.Store) error {
	return cmp.Or(began(store.Push(keys(0, 1, 2), list(vector(30), vector(40), vector(0)), 0)).wait(), budgetedTable.push(store, nil, nil))
}

func TestABarrierSaveOrLoadEndsTheNorm(t *testing.T) {
	for shape, isElastic := range map[layout]int{{2, 0, "auto@2"}: 0, {2, 2, "tcp*2"}: 0, {2, 2, "auto"}: 1} {
		t.Run(shape.String(), func(t *testing.T) {
			stores := openClipped(t, startJob(t, shape), func(options *worker.Options) { options.Elastic = isElastic })
			directory := t.TempDir()
			// Rank 1 alone pushes key 1, so each norm is that of (6, 8). A pull is pending when the barrier begins.
			pushSome := func(store *worker.Store) (calls []pending) {
				if store.Rank == 1 {
					calls = append(calls, push(store, 1, vector(8)))
				}
				return append(calls, pushPull(store, 0, vector(3)))
			}
			each(t, stores, func(_ int, store *worker.Store) error {
				return cmp.Or(
					waitAll(append(pushSome(store), began(store.Barrier()))...), weighs(store, -3, -4, 1),
					waitAll(slices.Concat(pushSome(store), pushSome(store), pushSome(store), pushSome(store), []pending{began(store.SendBarrier())})...),
					weighs(store, -15, -20, 1))
			})
			each(t, stores, func(_ int, store *worker.Store) error {
				calls := pushSome(store)
				err := cmp.Or(finished(store.Save(directory)), waitAll(calls...), weighs(store, -18, -24, 1))
				calls = pushSome(store)
				return cmp.Or(err, finished(store.Load(directory)), waitAll(calls...), weighs(store, -18, -24, 1))
			})
			// What one member has pushed is discarded with its skips, and the next norm finds all in step.
			check(t, waitAll(push(stores[1], 0, vector(1)), push(stores[1], 0, vector(1))))
			loadAll(t, stores, directory)
			each(t, stores, func(_ int, store *worker.Store) error {
				return cmp.Or(pushEverything(store), weighs(store, -21, -28, 0.5))
			})
			each(t, stores, func(_ int, store *worker.Store) error {
				return cmp.Or(push(store, 0, vector(1)).wait(), closeStore(store))
			})
		})
	}
}

func TestSkipsOutliveAServer(t *testing.T) {
	const steps = 40
	j := startJob(t, layout{2, 3, "tcp*2"})
	each(t, openClipped(t, j), func(rank int, store *worker.Store) (err error) {
		for step := 0; err == nil && step < steps; step++ {
			calls := []pending{push(store, rank, vector(float32(6+2*rank))), began(store.Barrier())}
			if rank == 0 && step%20 == 10 {
				j.dedicated[1].Stop(errors.New("switched off"))
			}
			err = waitAll(calls...)
		}
		return cmp.Or(err, weighs(store, -3*steps, -4*steps, 1))
	})
}

func TestACallThatWouldWaitForItsCallerIsRefused(t *testing.T) {
	store := openClipped(t, startJob(t, layout{1, 0, "auto"}))[0]
	pushes, pulls, both := worker.Use{Pushes: true}, worker.Use{Pulls: true}, worker.Use{Pushes: true, Pulls: true}
	refused := func(err error) error {
		return failsWith(err, status.Argument, "holds key 0", "pushed key 1", "send_barrier")
	}
	state := func(key int) error { return finished(store.StateInfo(keys(key)[0], new(worker.StateInfo))) }
	check(t, cmp.Or(
		store.CheckBlocking(pulls, keys(0)), refused(store.CheckBlocking(both, keys(0))),
		store.CheckBlocking(both, append(keys(0, 1, 2), budgetedTable.key)),

		push(store, 0, vector(3)).wait(),
		refused(store.CheckBlocking(pulls, keys(1, 0))), store.CheckBlocking(pulls, keys(1)), store.CheckBlocking(pushes, keys(0)),
		refused(state(0)), state(1), began(store.FetchBarrier()).wait(),
	))
	out := vector(0)
	pulling := pull(store, 0, out)
	check(t, cmp.Or(refused(began(store.FetchBarrier()).wait()), refused(state(1))))
	check(t, cmp.Or(push(store, 0, vector(4)).wait(), refused(store.CheckBlocking(pushes, keys(0)))))

	check(t, cmp.Or(began(store.SendBarrier()).wait(), store.CheckBlocking(pulls, keys(0)), state(0), pulling.wait(), weighs(store, -7, 0, 1)))
	if got := tensor.View[float32](out.Data)[0]; got != -3 {
		t.Errorf("the pull that waited got %v", got)
	}
}
