// Command heap counts the Go allocations of a call in the steady state, for the allocations section.
// Its two workers and their servers share this process, so a count covers every side of the exchange.
package main

import (
	"encoding/json"
	"errors"
	"flag"
	"log"
	"os"
	"runtime"
	"slices"
	"time"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/worker"
)

const (
	workers     = 2
	warmUpCalls = 3
	patience    = 2 * time.Minute
)

var (
	rendezvous = flag.String("rendezvous", "", "where the workers meet")
	fewer      = flag.Int("fewer", 0, "bytes in the smaller tensor")
	more       = flag.Int("more", 0, "bytes in the larger tensor")
	calls      = flag.Int("calls", 1, "calls to count")
)

// An operation starts to sum a value in place.
type operation func(*worker.Store, []worker.Key, []tensor.Tensor) (*node.Request, error)

func allReduce(store *worker.Store, _ []worker.Key, value []tensor.Tensor) (*node.Request, error) {
	return store.Collective(&collective.Call{Kind: collective.AllReduce, Op: reduce.Sum, Inputs: value, Outputs: value})
}

func pushPull(store *worker.Store, key []worker.Key, value []tensor.Tensor) (*node.Request, error) {
	return store.PushPull(key, value, value, 0)
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// together starts work on every rank, and then waits for all of it.
func together(start func(rank int) node.Waitable) {
	var started [workers]node.Waitable
	for rank := range started {
		started[rank] = start(rank)
	}
	for _, work := range started {
		if !work.Wait(patience) {
			must(0, errors.New("a call hung"))
		}
		must(0, work.Result())
	}
}

// allocations returns the median count of a call, having checked every sum.
func allocations(stores []*worker.Store, sum operation, key []worker.Key, size int) uint64 {
	var numbers [workers][]float32
	var values [workers][]tensor.Tensor
	together(func(rank int) node.Waitable {
		numbers[rank] = make([]float32, size/4)
		spec := tensor.Spec{DType: tensor.Float32, Shape: []int64{int64(size / 4)}}
		values[rank] = []tensor.Tensor{{Spec: spec, Data: tensor.BytesOf(numbers[rank])}}
		return must(stores[rank].Init(key, values[rank]))
	})
	var counts []uint64
	for call := range warmUpCalls + *calls {
		for rank, own := range numbers {
			for i := range own {
				own[i] = float32(call + rank)
			}
		}
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		together(func(rank int) node.Waitable { return must(sum(stores[rank], key, values[rank])) })
		runtime.ReadMemStats(&after)
		counts = append(counts, after.Mallocs-before.Mallocs)
		for _, own := range numbers {
			if slices.ContainsFunc(own, func(found float32) bool { return found != float32(2*call+1) }) {
				log.Fatalf("a sum of %d bytes is wrong", size)
			}
		}
	}
	return slices.Sorted(slices.Values(counts[warmUpCalls:]))[*calls/2]
}

func main() {
	flag.Parse()
	processes, stores := make([]*node.Process, workers), make([]*worker.Store, workers)
	together(func(rank int) node.Waitable {
		processes[rank] = worker.NewProcess()
		stores[rank] = must(worker.Open(processes[rank], worker.Options{
			Type: worker.DistSync, Getenv: os.Getenv, CustomerID: config.Unset, Staleness: config.Unset,
			Arguments: config.Arguments{
				Role: config.Worker, Rank: rank, NumWorkers: workers, Rendezvous: *rendezvous, TimeoutSeconds: patience.Seconds(),
			},
		}))
		return &stores[rank].Opened
	})
	counts := map[string][2]uint64{}
	for name, sum := range map[string]operation{"all-reduce": allReduce, "pushpull": pushPull} {
		counts[name] = [2]uint64{
			allocations(stores, sum, []worker.Key{{Named: true, Name: name + "/fewer"}}, *fewer),
			allocations(stores, sum, []worker.Key{{Named: true, Name: name + "/more"}}, *more),
		}
	}
	together(func(rank int) node.Waitable { return processes[rank].Shutdown() })
	must(0, json.NewEncoder(os.Stdout).Encode(map[string]any{"chunk_bytes": wire.MaxPayloadBytes, "counts": counts}))
}
