//go:build !race

// The race detector makes sync.Pool drop a share of what it is given, so make test runs this file without it.

package worker_test

import (
	"cmp"
	"runtime"
	"testing"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// allocationsOf is the least over several calls, by every node of the job, since timers and pools add noise.
func allocationsOf(t *testing.T, stores []*worker.Store, key, chunks int, call func(*worker.Store, int, tensor.Tensor) pending) uint64 {
	values := list(zeros(floats(chunks*chunk)), zeros(floats(chunks*chunk)))
	each(t, stores, func(rank int, store *worker.Store) error { return initKey(store, key, values[rank]).wait() })
	least := ^uint64(0)
	for range 6 {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		each(t, stores, func(rank int, store *worker.Store) error { return call(store, key, values[rank]).wait() })
		runtime.ReadMemStats(&after)
		least = min(least, after.Mallocs-before.Mallocs)
	}
	return least
}

func TestTheSteadyStateAllocatesNothingPerChunk(t *testing.T) {
	const few, many = 8, 72
	allReduce := func(store *worker.Store, _ int, value tensor.Tensor) pending {
		return began(store.Collective(&collective.Call{Kind: collective.AllReduce, Inputs: list(value), Outputs: list(value)}))
	}
	adam, err := optim.New("adam", nil)
	check(t, err)
	works := []struct {
		name     string
		call     func(*worker.Store, int, tensor.Tensor) pending
		settings *optim.Settings
		codec    map[string]string
	}{
		{name: "allreduce", call: allReduce},
		{name: "pushpull", call: pushPull},
		{name: "Adam", call: pushPull, settings: adam},
		{name: "int8", call: pushPull, codec: map[string]string{"type": "int8"}},
	}
	onLayouts(t, []layout{{2, 0, "auto"}, {2, 1, "tcp"}}, func(t *testing.T, j *job) {
		stores := j.open()
		for i, work := range works {
			each(t, stores, func(_ int, store *worker.Store) error {
				return cmp.Or(store.SetOptimizer(work.settings, nil), setCodec(store, work.codec))
			})
			small, large := allocationsOf(t, stores, 2*i, few, work.call), allocationsOf(t, stores, 2*i+1, many, work.call)
			t.Logf("%s: %d allocations for %d chunks, and %d for %d", work.name, small, few, large, many)
			if large > small+(many-few)/2 {
				t.Errorf("%s allocates for each chunk", work.name)
			}
		}
	})
}

func TestABlockingAllReduceOnOneHostAllocatesNothing(t *testing.T) {
	const calls = 200
	onLayouts(t, []layout{{2, 0, "auto"}}, func(t *testing.T, j *job) {
		stores := j.open()
		for _, count := range []int{1024, chunk} {
			least := ^uint64(0)
			for range 4 {
				var before, after runtime.MemStats
				runtime.ReadMemStats(&before)
				each(t, stores, func(_ int, store *worker.Store) error {
					value := list(zeros(floats(count)))
					call := &collective.Call{Kind: collective.AllReduce, Inputs: value, Outputs: value}
					for range calls {
						started := began(store.Collective(call))
						if err := started.wait(); err != nil {
							return err
						}
						collective.Recycle(started.Request)
					}
					return nil
				})
				runtime.ReadMemStats(&after)
				least = min(least, after.Mallocs-before.Mallocs)
			}
			if least >= calls/2 {
				t.Errorf("%d calls of %d elements made %d allocations", calls, count, least)
			}
		}
	})
}
