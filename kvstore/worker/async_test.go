package worker_test

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/worker"
)

func asynchronous(staleness int) func(*worker.Options) {
	return func(options *worker.Options) { options.Type, options.Staleness = worker.DistAsync, staleness }
}

// counterCall adds to one chunk, or reads it if add is 0.
type counterCall struct {
	chunk int
	add   float32
}

// counters says that each chunk is a counter that calls change and read atomically, at some moment while they last.
var counters = porcupine.Model{
	Partition: func(history []porcupine.Operation) (byChunk [][]porcupine.Operation) {
		for _, operation := range history {
			chunk := operation.Input.(counterCall).chunk
			for len(byChunk) <= chunk {
				byChunk = append(byChunk, nil)
			}
			byChunk[chunk] = append(byChunk[chunk], operation)
		}
		return byChunk
	},
	Init: func() any { return float32(0) },
	Step: func(state, input, output any) (bool, any) {
		add := input.(counterCall).add
		return add != 0 || output == state, state.(float32) + add
	},
}

// recordHistory has every worker push and pull at random. sign is that of a push's effect.
func recordHistory(t *testing.T, stores []*worker.Store, of tensor.Spec, sign float32) (history []porcupine.Operation) {
	var mutex sync.Mutex
	origin, grid := time.Now(), placement.GridOf(of, true)
	each(t, stores, func(rank int, store *worker.Store) error {
		random := rand.New(rand.NewPCG(1, uint64(rank)))
		const calls = 16
		for i := range calls + 1 {
			add, start := float32(random.IntN(2)*(1+random.IntN(1000))), push
			if i == calls {
				// A last read, after everything, shows an update that was lost.
				if add = 0; began(store.Barrier()).wait() != nil {
					return fmt.Errorf("the barrier failed")
				}
			}
			if add == 0 {
				start = pull
			}
			value, called := filled(of, add), time.Since(origin)
			if err := start(store, 0, value).wait(); err != nil {
				return err
			}
			returned := time.Since(origin)
			for chunk := range grid.Chunks {
				first, end := grid.Span(chunk)
				elements := tensor.View[float32](value.Data)[first:end]
				if slices.Min(elements) != slices.Max(elements) {
					return fmt.Errorf("chunk %d was read torn", chunk)
				}
				mutex.Lock()
				history = append(history, porcupine.Operation{
					ClientId: rank, Input: counterCall{chunk, sign * add}, Output: elements[0], Call: int64(called), Return: int64(returned),
				})
				mutex.Unlock()
			}
		}
		return nil
	})
	return history
}

func TestAsynchronousHistoriesAreLinearizable(t *testing.T) {
	sgd, err := optim.New("sgd", map[string]float64{"lr": 1})
	check(t, err)
	onLayouts(t, trios, func(t *testing.T, j *job) {
		for sign, settings := range map[float32]*optim.Settings{1: nil, -1: sgd} {
			stores, of := j.open(asynchronous(-1)), floats(2*65536+9)
			each(t, stores, func(_ int, store *worker.Store) error {
				return cmp.Or(store.SetOptimizer(settings, nil), initKey(store, 0, zeros(of)).wait())
			})
			history := recordHistory(t, stores, of, sign)
			if !porcupine.CheckOperations(counters, history) {
				t.Errorf("with optimizer %v, no order of atomic updates explains what was read", settings)
			}
			history[len(history)-1].Output = history[len(history)-1].Output.(float32) - sign
			if porcupine.CheckOperations(counters, history) {
				t.Errorf("the check passes a history with a lost update")
			}
		}
	})
}

func TestManyQueuedAsynchronousPushesAreAllApplied(t *testing.T) {
	onLayouts(t, pairs, func(t *testing.T, j *job) {
		stores, of := j.open(asynchronous(-1)), floats(20*65536)
		each(t, stores, func(_ int, store *worker.Store) error {
			calls, one, out := []pending{initKey(store, 0, zeros(of))}, filled(of, 1), zeros(of)
			for range 4 {
				calls = append(calls, push(store, 0, one))
			}
			if err := waitAll(append(calls, pull(store, 0, out))...); err != nil {
				return err
			}
			if least := slices.Min(tensor.View[float32](out.Data)); least < 4 {
				return fmt.Errorf("a pull read %v, which misses this worker's own 4 pushes", least)
			}
			err := cmp.Or(began(store.Barrier()).wait(), pull(store, 0, out).wait())
			if err == nil && !slices.Equal(out.Data, filled(of, 8).Data) {
				err = fmt.Errorf("the total is not 8 everywhere")
			}
			return err
		})
	})
}

func TestAPullWaitsForAWorkerThatIsTooStale(t *testing.T) {
	onLayouts(t, pairs, func(t *testing.T, j *job) {
		stores, of := j.open(asynchronous(1)), floats(3)
		initEverywhere(t, stores, 0, of)
		check(t, pushPull(stores[0], 0, zeros(of)).wait())
		second := pushPull(stores[0], 0, zeros(of))
		if !second.waits() {
			t.Fatalf("a pull two pushes ahead did not wait")
		}
		check(t, waitAll(push(stores[1], 0, zeros(of)), second))
		third := pushPull(stores[0], 0, zeros(of))
		if !third.waits() {
			t.Fatalf("a pull that is again two pushes ahead did not wait")
		}
		check(t, cmp.Or(closeStore(stores[1]), third.wait()))
	})
}

func TestAnAsynchronousPullDoesNotSeeItsWorkersLaterPush(t *testing.T) {
	onLayouts(t, pairs, func(t *testing.T, j *job) {
		stores, of := j.open(asynchronous(0)), floats(2*chunk+1)
		each(t, stores, func(_ int, store *worker.Store) error { return initKey(store, 1, zeros(of)).wait() })
		check(t, push(stores[0], 1, summed(of, 1)).wait())
		// The pull waits for rank 1, which gives the push behind it every chance to overtake.
		out := zeros(of)
		reading, later := pull(stores[0], 1, out), push(stores[0], 1, summed(of, 2))
		later.waits()
		check(t, waitAll(push(stores[1], 1, summed(of, 3)), reading, later))
		check(t, holds(out, 1, 3))

		// A pull that is withdrawn holds nothing up.
		reading, later = pull(stores[0], 1, out), push(stores[0], 1, summed(of, 4))
		later.waits()
		reading.Cancel()
		check(t, later.wait())
	})
}
