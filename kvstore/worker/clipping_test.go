package worker_test

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/storage/table"
	"github.com/gradwire/gradwire/kvstore/worker"
)

const clipLimit, clipRows, clipWidth = 50, 12, 4

// The model has two dense keys, and a table whose rows are all pushed.
var clipSizes = []int{2*chunk + 3, 7, clipRows * clipWidth}

func clippingSGD() *optim.Settings {
	settings, _ := optim.New("sgd", map[string]float64{"lr": 1, "average": 1, "max_grad_norm": clipLimit})
	return settings
}

// clipGradient is nil for a key that the rank skips. Every fourth step is within the limit.
func clipGradient(step, rank, key int, skips bool) []float32 {
	if skips && (key == 1 && (rank == 0 || step%3 == 0) || rank == 1 && step == 2) {
		return nil
	}
	random, gradient := rand.New(rand.NewPCG(uint64(step), uint64(rank*8+key))), make([]float32, clipSizes[key])
	for i := range gradient {
		gradient[i] = float32(random.NormFloat64() * float64(step%4*40+1) / math.Sqrt(float64(len(gradient))))
	}
	return gradient
}

func clippedByOneProcess(steps, workers int, skips bool) [][]float64 {
	var weights [][]float64
	for _, size := range clipSizes {
		weights = append(weights, make([]float64, size))
	}
	for step := range steps {
		means, squares := make([][]float64, len(clipSizes)), 0.0
		for key, size := range clipSizes {
			means[key] = make([]float64, size)
			for rank := range workers {
				for i, element := range clipGradient(step, rank, key, skips) {
					means[key][i] += float64(element) / float64(workers)
				}
			}
			for _, element := range means[key] {
				squares += element * element
			}
		}
		for key, mean := range means {
			for i, element := range mean {
				weights[key][i] -= element * min(1, clipLimit/math.Sqrt(squares))
			}
		}
	}
	return weights
}

// trainClipped ends its steps only if it skips keys. It pulls at odd steps alone, so that pushes run ahead.
func trainClipped(store *worker.Store, steps int, skips bool, want [][]float64) error {
	values := list(zeros(floats(clipSizes[0])), zeros(floats(clipSizes[1])), zeros(spec(tensor.Float32, clipRows, clipWidth)))
	var ids []int64
	for id := range int64(clipRows) {
		ids = append(ids, id*1000)
	}
	err := cmp.Or(began(store.Init(keys(0, 1), values[:2])).wait(),
		began(store.InitTable(keys(2)[0], table.Spec{Dim: clipWidth})).wait(), store.SetOptimizer(clippingSGD(), nil))
	for step := 0; err == nil && step < steps; step++ {
		var calls []pending
		for i := range clipSizes {
			key := (i + store.Rank) % len(clipSizes)
			switch gradient := clipGradient(step, store.Rank, key, skips); {
			case gradient == nil:
			case key == 2:
				calls = append(calls, began(store.PushRows(keys(2), idList(ids), list(matrix(gradient, clipWidth)), 0)))
			default:
				calls = append(calls, push(store, key, vector(gradient...)))
			}
		}
		if skips {
			calls = append(calls, began(store.SendBarrier()))
		}
		if step%2 == 1 {
			calls = append(calls, began(store.Pull(keys(0, 1), values[:2], 0)), began(store.PullRows(keys(2), idList(ids), values[2:], 0)))
		}
		err = waitAll(calls...)
	}
	for key := 0; err == nil && key < len(want); key++ {
		near := func(got float32, want float64) bool { return math.Abs(float64(got)-want) < 1e-4*(1+math.Abs(want)) }
		if got := tensor.View[float32](values[key].Data); !slices.EqualFunc(got, want[key], near) {
			err = fmt.Errorf("key %d begins %v, and not %v", key, got[:3], want[key][:3])
		}
	}
	return cmp.Or(err, began(store.Barrier()).wait())
}

func TestClippingByTheGlobalNorm(t *testing.T) {
	const steps = 6
	onLayouts(t, []layout{{1, 0, "auto"}, {3, 0, "auto@2"}, {3, 2, "tcp"}}, func(t *testing.T, j *job) {
		for _, skips := range []bool{false, true} {
			want := clippedByOneProcess(steps, j.workers, skips)
			stores := j.open(func(options *worker.Options) { options.Deterministic = skips })
			each(t, stores, func(_ int, store *worker.Store) error { return trainClipped(store, steps, skips, want) })
		}
	})
}

func TestClippingOutlivesAServer(t *testing.T) {
	const steps = 8
	want := clippedByOneProcess(steps, 3, true)
	for isElastic := range 2 {
		t.Run(fmt.Sprint("elastic ", isElastic), func(t *testing.T) {
			j := startJob(t, layout{3, 3, "tcp*2"})
			stores := j.open(func(options *worker.Options) { options.Elastic = isElastic })
			stopped := stopAfter(t, j.dedicated[1], (4+rand.IntN(10))*4*chunk)
			each(t, stores, func(_ int, store *worker.Store) error { return trainClipped(store, steps, true, want) })
			stopped()
		})
	}
}

func TestANormThatCannotBeHadIsExplained(t *testing.T) {
	pushOne := func(stores []*worker.Store) {
		initEverywhere(t, stores, 0, floats(1))
		initEverywhere(t, stores, 1, floats(1))
		each(t, stores, func(_ int, store *worker.Store) error {
			return cmp.Or(store.SetOptimizer(clippingSGD(), nil), push(store, 0, vector(1)).wait())
		})
	}
	j := startJob(t, layout{2, 1, "auto"})
	check(t, failsWith(j.open(asynchronous(-1))[0].SetOptimizer(clippingSGD(), nil), status.Argument, "no rounds"))

	stores := j.open()
	pushOne(stores)
	check(t, cmp.Or(closeStore(stores[1]), push(stores[0], 1, vector(1)).wait()))
	check(t, failsWith(pull(stores[0], 0, vector(0)).wait(), status.PeerLost, "rank 1"))

	j = startJob(t, layout{1, 0, "auto"})
	j.timeout = 2 * time.Second
	stores = j.open()
	pushOne(stores)
	check(t, failsWith(pull(stores[0], 0, vector(0)).wait(), status.Timeout, "max_grad_norm needs a push of key 1"))
}
