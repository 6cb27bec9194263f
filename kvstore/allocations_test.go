//go:build !race

// The race detector makes sync.Pool drop a share of what it is given, so make test runs this file without it.

package kvstore_test

import (
	"cmp"
	"runtime"
	"testing"

	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/kvstore"
	"github.com/gradwire/gradwire/kvstore/optim"
)

// allocationsOf is the least over several calls, by every node of the job, since timers and pools add noise.
func allocationsOf(t *testing.T, stores []*kvstore.Store, key, chunks int, call func(*kvstore.Store, int, tensor.Tensor) pending) uint64 {
	values := list(zeros(floats(chunks*chunk)), zeros(floats(chunks*chunk)))
	each(t, stores, func(rank int, store *kvstore.Store) error { return initKey(store, key, values[rank]).wait() })
	least := ^uint64(0)
	for range 6 {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		each(t, stores, func(rank int, store *kvstore.Store) error { return call(store, key, values[rank]).wait() })
		runtime.ReadMemStats(&after)
		least = min(least, after.Mallocs-before.Mallocs)
	}
	return least
}

func TestTheSteadyStateAllocatesNothingPerChunk(t *testing.T) {
	const few, many = 8, 72
	allReduce := func(store *kvstore.Store, _ int, value tensor.Tensor) pending {
		return began(store.Collective(&collective.Call{Kind: collective.AllReduce, Inputs: list(value), Outputs: list(value)}))
	}
	adam, err := optim.New("adam", nil)
	check(t, err)
	works := []struct {
		name     string
		call     func(*kvstore.Store, int, tensor.Tensor) pending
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
			each(t, stores, func(_ int, store *kvstore.Store) error {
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
