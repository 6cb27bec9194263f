package kvstore_test

import (
	"cmp"
	"fmt"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/kvstore"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/server"
)

func elastic(options *kvstore.Options) { options.Elastic = 1 }

// reopen starts a replacement of a rank.
func (j *job) reopen(rank int, adjust ...func(*kvstore.Options)) *kvstore.Store {
	j.processes[rank] = kvstore.NewProcess()
	options := kvstore.Options{Type: kvstore.DistSync, Getenv: j.getenv,
		CustomerID: config.Unset, Staleness: config.Unset, Elastic: 1, Arguments: j.arguments(config.Worker, rank)}
	for _, change := range adjust {
		change(&options)
	}
	store, err := kvstore.Open(j.processes[rank], options)
	check(j.t, err)
	check(j.t, began(&store.Opened, nil).wait())
	return store
}

func setUpMean(_ int, store *kvstore.Store) error {
	settings, err := optim.New("sgd", map[string]float64{"lr": 1, "average": 1})
	return cmp.Or(err, initKey(store, 0, zeros(floats(3*chunk))).wait(), store.SetOptimizer(settings, nil), began(store.Barrier()).wait())
}

// stepOfMeans holds whoever takes part, since the mean of ones is one.
func stepOfMeans(store *kvstore.Store, step int, folder string) (count float32, err error) {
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
	wrong := j.reopen(1, func(options *kvstore.Options) { options.Type = kvstore.DistAsync })
	check(t, failsWith(initKey(wrong, 7, zeros(floats(1))).wait(), status.Mismatch, "dist_async"))
	wrong.Node.Done.Cancel()
	_, err := stepOfMeans(stores[0], 0, t.TempDir())
	check(t, cmp.Or(err, closeStore(stores[0])))
	eventually(t, "the store is freed", func() (freed bool) {
		node := j.dedicated[0]
		node.Engine.Do(func() { freed = core.ServiceOf[*server.Server](node).StoredBytes() == 0 })
		return freed
	})
	check(t, failsWith(initKey(j.reopen(1), 0, zeros(floats(1))).wait(), status.PeerLost, "too late"))
}

func TestAnElasticStoreLosesAndRegainsAnyWorker(t *testing.T) {
	for victim, shape := range []layout{{3, 2, "auto"}, {3, 1, "tcp"}} {
		j, folder := startJob(t, shape), t.TempDir()
		stores := j.open(elastic)
		each(t, stores, setUpMean)
		train := func(stores []*kvstore.Store, step int) {
			each(t, stores, func(_ int, store *kvstore.Store) error {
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
		each(t, survivors, func(_ int, store *kvstore.Store) error {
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
