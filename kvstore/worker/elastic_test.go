package worker_test

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/worker"
)

func elastic(options *worker.Options) { options.Elastic = 1 }

// reopen starts a replacement of a rank.
func (j *job) reopen(rank int, adjust ...func(*worker.Options)) *worker.Store {
	j.processes[rank] = worker.NewProcess()
	options := worker.Options{Type: worker.DistSync, Getenv: j.getenv,
		CustomerID: config.Unset, Staleness: config.Unset, Elastic: 1, Arguments: j.arguments(config.Worker, rank)}
	for _, change := range adjust {
		change(&options)
	}
	store, err := worker.Open(j.processes[rank], options)
	check(j.t, err)
	check(j.t, began(&store.Opened, nil).wait())
	return store
}

func setUpMean(_ int, store *worker.Store) error {
	settings, err := optim.New("sgd", map[string]float64{"lr": 1, "average": 1})
	return cmp.Or(err, initKey(store, 0, zeros(floats(3*chunk))).wait(), store.SetOptimizer(settings, nil), began(store.Barrier()).wait())
}

// stepOfMeans holds whoever takes part, since the mean of ones is one.
func stepOfMeans(store *worker.Store, step int, folder string) (count float32, err error) {
	weights, mean, sum := filled(floats(3*chunk), 1), filled(floats(5), 1), filled(floats(1), 1)
	err = cmp.Or(pushPull(store, 0, weights).wait(), allReduce(store, "count", sum).wait(),
		began(store.Collective(&collective.Call{Kind: collective.AllReduce, Op: reduce.Mean, Inputs: list(mean), Outputs: list(mean)})).wait())
	if err == nil && (!slices.Equal(weights.Data, filled(floats(3*chunk), float32(-step-1)).Data) || !slices.Equal(mean.Data, filled(floats(5), 1).Data)) {
		err = fmt.Errorf("step %d gave the wrong values", step)
	}
	return tensor.View[float32](sum.Data)[0], cmp.Or(err, finished(store.Save(folder)), began(store.SendBarrier()).wait())
}

func TestAReplacementThatIsWrongOrLateHarmsNobody(t *testing.T) {
	j := startJob(t, layout{2, 1, "auto"})
	stores := j.open(elastic)
	each(t, stores, setUpMean)
	stores[1].Node.Done.Cancel()
	wrong := j.reopen(1, func(options *worker.Options) { options.Type = worker.DistAsync })
	check(t, failsWith(initKey(wrong, 7, zeros(floats(1))).wait(), status.Mismatch, "dist_async"))
	wrong.Node.Done.Cancel()
	_, err := stepOfMeans(stores[0], 0, t.TempDir())
	check(t, cmp.Or(err, closeStore(stores[0])))
	eventually(t, "the store is freed", func() (freed bool) {
		node := j.dedicated[0]
		node.Loop.Do(func() { freed = node.Stats().StoredBytes == 0 })
		return freed
	})
	check(t, failsWith(initKey(j.reopen(1), 0, zeros(floats(1))).wait(), status.PeerLost, "too late"))
}

func TestAnElasticStoreLosesAndRegainsAnyWorker(t *testing.T) {
	for victim, shape := range []layout{{3, 2, "auto"}, {3, 1, "tcp"}} {
		j, folder := startJob(t, shape), t.TempDir()
		stores := j.open(elastic)
		each(t, stores, setUpMean)
		train := func(stores []*worker.Store, step int) {
			each(t, stores, func(_ int, store *worker.Store) error {
				count, err := stepOfMeans(store, step, folder)
				if err == nil && int(count) != len(stores) {
					err = fmt.Errorf("step %d counted %v workers of %d", step, count, len(stores))
				}
				return err
			})
		}
		train(stores, 0)
		push(stores[victim], 0, filled(floats(3*chunk), 1))
		stores[victim].Node.Done.Cancel()
		survivors := slices.Delete(slices.Clone(stores), victim, victim+1)
		train(survivors, 1)
		each(t, survivors, func(_ int, store *worker.Store) error {
			return cmp.Or(initKey(store, 1, summed(floats(9), store.Rank)).wait(), pulls(store, 1, floats(9), 1-victim), finished(store.Load(folder)))
		})
		stores[victim] = j.reopen(victim)
		check(t, cmp.Or(setUpMean(victim, stores[victim]), finished(stores[victim].Join())))
		if view, err := stores[victim].Membership(); err != nil || view.Step != 3 || !view.Replacement || len(view.Present) != 3 {
			t.Fatalf("the replacement sees %+v, %v", view, err)
		}
		train(survivors, 2)
		train(stores, 3)
	}
}

// The save's barrier passes as soon as the scheduler has lost the worker, which is before the servers drop it.
func TestASaveHasTheRoundThatALossCloses(t *testing.T) {
	for _, shape := range []layout{{2, 1, "auto"}, {2, 2, "auto"}} {
		j, folder, of := startJob(t, shape), t.TempDir(), floats(3*chunk)
		stores := j.open(elastic)
		each(t, stores, setUpMean)
		check(t, cmp.Or(push(stores[0], 0, filled(of, 1)).wait(), began(stores[0].SendBarrier()).wait()))
		stores[1].Node.Done.Cancel()
		check(t, finished(stores[0].Save(folder)))

		reader := startJob(t, layout{1, 0, "auto"}).open()[0]
		saved := filled(of, 7)
		check(t, finished(reader.Load(folder)))
		check(t, pull(reader, 0, saved).wait())
		if !slices.Equal(saved.Data, filled(of, -1).Data) {
			t.Errorf("with %v, the checkpoint lacks a step that had ended", shape)
		}
	}
}

func TestAReplacementDoesNotPushIntoASave(t *testing.T) {
	j, folder, of := startJob(t, layout{2, 2, "auto"}), t.TempDir(), floats(3*chunk)
	async := func(options *worker.Options) { options.Type = worker.DistAsync }
	stores := j.open(elastic, async)
	each(t, stores, setUpMean)
	stores[1].Node.Done.Cancel()
	check(t, finished(stores[0].Save(folder)))
	replacement := j.reopen(1, async)
	check(t, initKey(replacement, 0, zeros(of)).wait())
	// It has made no set_optimizer call.
	check(t, failsWith(push(replacement, 0, filled(of, 1)).wait(), status.Mismatch, "no optimizer", "sgd"))
	replacement.Node.Done.Cancel()
	check(t, finished(stores[0].Save(folder)))

	// The save stops after its barrier, where it waits for the folder.
	lock, err := os.Open(filepath.Join(folder, ".gradwire-lock"))
	check(t, err)
	check(t, syscall.Flock(int(lock.Fd()), syscall.LOCK_EX))
	save, err := stores[0].Save(folder)
	check(t, err)
	replacement = j.reopen(1, async)
	check(t, setUpMean(1, replacement))
	time.Sleep(200 * time.Millisecond)
	pushed := make(chan error, 1)
	go func() { pushed <- push(replacement, 0, filled(of, 1)).wait() }()
	time.Sleep(200 * time.Millisecond)
	check(t, lock.Close())
	check(t, cmp.Or(finished(save, nil), <-pushed))

	reader := startJob(t, layout{1, 0, "auto"}).open()[0]
	saved := filled(of, 7)
	check(t, finished(reader.Load(folder)))
	check(t, pull(reader, 0, saved).wait())
	if !slices.Equal(saved.Data, zeros(of).Data) {
		t.Fatal("the checkpoint has a push that its count of steps lacks")
	}
}

// It is level with the survivor on each key, but begins with the key that the survivor has just pushed.
func TestAReplacementThatJoinsMidStepDoesNotDeadlockOnStaleness(t *testing.T) {
	j, of := startJob(t, layout{2, 1, "auto"}), floats(3)
	stores := j.open(elastic, asynchronous(0))
	initEverywhere(t, stores, 0, of)
	initEverywhere(t, stores, 1, of)
	stores[1].Node.Done.Cancel()
	check(t, pushPull(stores[0], 0, zeros(of)).wait())
	stores[1] = j.reopen(1, asynchronous(0))
	check(t, cmp.Or(began(stores[1].Init(keys(0, 1), list(zeros(of), zeros(of)))).wait(), finished(stores[1].Join())))
	each(t, stores, func(rank int, store *worker.Store) (err error) {
		for call := 1 - rank; err == nil && call < 10; call++ {
			err = pushPull(store, call%2, zeros(of)).wait()
		}
		return cmp.Or(err, closeStore(store))
	})
}
