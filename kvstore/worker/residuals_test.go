package worker_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/kvstore/checkpoint"
	"github.com/gradwire/gradwire/kvstore/worker"
)

func noise(count, step, rank int) tensor.Tensor {
	random, values := rand.New(rand.NewPCG(uint64(step), uint64(rank))), make([]float32, count)
	for i := range values {
		values[i] = random.Float32() - 0.5
	}
	return vector(values...)
}

func opened(t *testing.T, directory string) *checkpoint.Reader {
	t.Helper()
	reader, err := checkpoint.Open(context.Background(), directory)
	check(t, err)
	t.Cleanup(reader.Close)
	return reader
}

// lossyKeys are the codecs of keys 0 and up. The last also serves the all-reduce "g", and "h" has the default.
var lossyKeys = []parameters{
	{"type": "2bit", "threshold": "0.4"},
	{"type": "topk", "k": "0.05", "momentum": "0.9"},
	{"type": "randomk", "k": "0.1"},
	{"type": "dithering", "k": "4", "ef": "true"},
	{"type": "dithering", "k": "4"},
	{"type": "none"},
	{"type": "onebit", "momentum": "0.5", "lr": "1"},
}

const lossyElements = 2*chunk + 9

func setUpLossyKeys(_ int, store *worker.Store) error {
	err := setCodec(store, parameters{"type": "randomk", "k": "0.2", "seed": "5"})
	for key, given := range lossyKeys {
		err = cmp.Or(err, initKey(store, key, zeros(floats(lossyElements))).wait(), setCodec(store, given, keys(key)[0]))
	}
	return cmp.Or(err, setCodec(store, lossyKeys[len(lossyKeys)-1], keyNamed("g")))
}

// trainLossily returns every result of every worker. The rate changes in odd steps. In step 1 an infinity makes one
// chunk travel whole, so that it keeps an older rate than its neighbours.
func trainLossily(t *testing.T, stores []*worker.Store, first, end int) [][]byte {
	results := make([][]byte, len(stores))
	each(t, stores, func(rank int, store *worker.Store) (err error) {
		for step := first; step < end; step++ {
			if step%2 == 1 {
				slower := parameters{"type": "onebit", "momentum": "0.5", "lr": fmt.Sprint(0.3 / float64(step))}
				err = cmp.Or(err, setCodec(store, slower, keys(len(lossyKeys) - 1)[0]), setCodec(store, slower, keyNamed("g")))
			}
			record := func(value tensor.Tensor, send func(tensor.Tensor) pending) {
				if step == 1 && rank == 1 && value.Elements() > chunk {
					tensor.View[float32](value.Data)[chunk] = float32(math.Inf(1))
				}
				err = cmp.Or(err, send(value).wait())
				results[rank] = append(results[rank], value.Data...)
			}
			for key := range lossyKeys {
				record(noise(lossyElements, step, rank), func(value tensor.Tensor) pending { return pushPull(store, key, value) })
			}
			for _, value := range []tensor.Tensor{noise(lossyElements, step, rank), noise(0, 0, 0), summed(spec(tensor.BFloat16, 5, 7), step+rank)} {
				record(value, func(value tensor.Tensor) pending { return allReduce(store, "g", value) })
			}
			record(noise(100, step, rank), func(value tensor.Tensor) pending { return allReduce(store, "h", value) })
		}
		return err
	})
	return results
}

func TestResumingWithCompressionEqualsAnUnbrokenRun(t *testing.T) {
	deterministic := func(options *worker.Options) { options.Deterministic = true }
	stores := startJob(t, layout{3, 1, "auto"}).open(deterministic)
	each(t, stores, setUpLossyKeys)
	trainLossily(t, stores, 0, 2)
	directory := saveAll(t, stores)
	want := trainLossily(t, stores, 2, 4)
	if saved := opened(t, directory).Contents.Keys; len(saved) != len(lossyKeys) {
		t.Errorf("the weights are %d keys, want only the %d of init", len(saved), len(lossyKeys))
	}
	resume := func(t *testing.T, stores []*worker.Store, directory string) {
		loadAll(t, stores, directory)
		if !slices.EqualFunc(trainLossily(t, stores, 2, 4), want, bytes.Equal) {
			t.Errorf("the resumed run differs from the unbroken one")
		}
	}
	resume(t, stores, directory)
	onLayouts(t, trios, func(t *testing.T, j *job) {
		stores := j.open(deterministic)
		loadAll(t, stores, directory)
		resume(t, stores, saveAll(t, stores))
	})
}

// flush returns all that is owed for key 0. It pushes zeros twice, since top-k sends at most half of a chunk.
func flush(t *testing.T, stores []*worker.Store, count int) []float32 {
	sum := make([]float32, count)
	each(t, stores, func(rank int, store *worker.Store) error {
		err := setCodec(store, parameters{"type": "topk", "k": strconv.Itoa(count)})
		for range 2 {
			value := zeros(floats(count))
			if err = cmp.Or(err, pushPull(store, 0, value).wait()); rank == 0 {
				reduce.Accumulate(tensor.Float32, tensor.BytesOf(sum), value.Data)
			}
		}
		return err
	})
	return sum
}

func savedPlanes(t *testing.T, reader *checkpoint.Reader, holder, count int) []float32 {
	values := make([]float32, count)
	if _, err := io.ReadFull(reader.Feedback(holder), tensor.BytesOf(values)); !errors.Is(err, io.EOF) {
		check(t, err)
	}
	return values
}

// Top-1 sends the first element of each chunk and holds back the rest. The key takes more than one batch.
func TestOtherNumbersOfWorkersOweTheSame(t *testing.T) {
	const count = 17*chunk + 3
	stores := startJob(t, layout{3, 0, "auto"}).open()
	initEverywhere(t, stores, 0, floats(count))
	each(t, stores, func(rank int, store *worker.Store) error {
		values := slices.Repeat([]float32{float32(int(1) << rank)}, count)
		for first := 0; first < count; first += chunk {
			values[first] = 100
		}
		return cmp.Or(setCodec(store, parameters{"type": "topk", "k": "1"}), pushPull(store, 0, vector(values...)).wait())
	})
	directory := saveAll(t, stores)
	for _, want := range [][]float32{{7}, {1 + 4, 2}, {1, 2, 4, 0}} {
		stores := startJob(t, layout{len(want), 1, "auto"}).open()
		loadAll(t, stores, directory)
		reader := opened(t, saveAll(t, stores))
		for rank, owed := range want {
			got, pushes := savedPlanes(t, reader, rank, count), reader.Contents.Compression.Workers[rank][0].Pushes
			if got[1] != owed || got[count-1] != owed || pushes != 1 {
				t.Errorf("rank %d of %d owes %v and %v after %d pushes, want %v after 1", rank, len(want), got[1], got[count-1], pushes, owed)
			}
		}
		if sum := flush(t, stores, count); sum[1] != 7 || sum[count-1] != 7 {
			t.Errorf("%d workers delivered %v and %v of the 7 that were owed", len(want), sum[1], sum[count-1])
		}
	}
}

func TestAsynchronousWorkersMayOweDifferentKeysAtDifferentRates(t *testing.T) {
	async := func(options *worker.Options) { options.Type = worker.DistAsync }
	stores := startJob(t, layout{4, 1, "auto"}).open(async)
	each(t, stores, func(_ int, store *worker.Store) error {
		return waitAll(initKey(store, 0, vector(0, 0)), initKey(store, 1, vector(0, 0)))
	})
	pushOnce := func(rank, key int, given parameters, owed float32) {
		check(t, cmp.Or(setCodec(stores[rank], given), push(stores[rank], key, vector(100, owed)).wait()))
	}
	pushOnce(1, 0, parameters{"type": "2bit", "threshold": "100"}, 64) // which its next push would drop
	pushOnce(2, 0, parameters{"type": "topk", "k": "1", "lr": "1"}, 1)
	pushOnce(3, 0, parameters{"type": "topk", "k": "1", "lr": "4"}, 2)
	pushOnce(3, 1, parameters{"type": "topk", "k": "1"}, 5)
	check(t, setCodec(stores[0], parameters{"type": "topk", "k": "2", "lr": "1"}))
	directory := saveAll(t, stores)

	alone := startJob(t, layout{1, 0, "auto"}).open(async)
	loadAll(t, alone, directory)
	for key, want := range []float32{1 + 2*4, 5} {
		value := vector(0, 0)
		check(t, pushPull(alone[0], key, value).wait())
		if got := tensor.View[float32](value.Data)[1]; got != want {
			t.Errorf("key %d was owed %v, want %v", key, got, want)
		}
	}
}

func TestACheckpointWithoutCompressionDropsResidualsAndKeepsCodecs(t *testing.T) {
	stores := startJob(t, layout{2, 1, "auto"}).open()
	initEverywhere(t, stores, 0, floats(3))
	directory := saveAll(t, stores)
	if opened(t, directory).Contents.Compression != nil {
		t.Errorf("a store with no compression wrote a section for it")
	}
	// Each worker holds back the last element, and the servers the second.
	round := func(rank int, store *worker.Store) error {
		pushed := vector(5*float32(1-rank), 4*float32(rank), 3)
		reduced := vector(slices.Clone(tensor.View[float32](pushed.Data))...)
		err := waitAll(pushPull(store, 0, pushed), allReduce(store, "g", reduced))
		if want := vector(5, 0, 0).Data; !bytes.Equal(pushed.Data, want) || !bytes.Equal(reduced.Data, want) {
			return cmp.Or(err, fmt.Errorf("the sums are %v and %v", tensor.View[float32](pushed.Data), tensor.View[float32](reduced.Data)))
		}
		return err
	}
	each(t, stores, func(_ int, store *worker.Store) error { return setCodec(store, parameters{"type": "topk", "k": "1"}) })
	each(t, stores, round)
	loadAll(t, stores, directory)
	each(t, stores, round)
}

// A limit on the size of files stands in for a disk that fills up partway through the second worker's residual.
func TestASaveThatFailsAmidResidualsEndsForEveryWorker(t *testing.T) {
	const count = 20 * chunk
	stores := startJob(t, layout{3, 0, "tcp"}).open()
	initEverywhere(t, stores, 0, floats(count))
	each(t, stores, func(rank int, store *worker.Store) error {
		return cmp.Or(setCodec(store, parameters{"type": "2bit"}), pushPull(store, 0, noise(count, 0, rank)).wait())
	})
	directory := t.TempDir()
	var limit unix.Rlimit
	check(t, unix.Getrlimit(unix.RLIMIT_FSIZE, &limit))
	func() {
		check(t, unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: 4 * count * 5 / 4, Max: limit.Max}))
		defer func() { check(t, unix.Setrlimit(unix.RLIMIT_FSIZE, &limit)) }()
		each(t, stores, func(_ int, store *worker.Store) error {
			return failsWith(finished(store.Save(directory)), status.Resource, "feedback.safetensors")
		})
	}()
	if _, err := os.Stat(filepath.Join(directory, "gradwire-checkpoint.json")); err == nil {
		t.Errorf("the failed save left a manifest")
	}
	reader := opened(t, saveAll(t, stores))
	for rank := range stores {
		// Nothing reached the threshold of 0.5.
		if got := savedPlanes(t, reader, rank, count); !bytes.Equal(tensor.BytesOf(got), noise(count, 0, rank).Data) {
			t.Errorf("the next save has another residual for rank %d than it pushed", rank)
		}
	}
}

// The fixture is never regenerated. Two workers had one round of each of these, and the default codec is fp16:
//
//	0    2bit, threshold 1:          [0.75, 0] and [0, -0.75]
//	"g"  all-reduce, topk k=1 lr=1:  [5, 0, 3] and [0, 4, 3], so each worker owes a 3 and the servers the 4
//	"m"  topk k=1 momentum=0.5:      [2, 0] from both
func TestTheFirstFormatOfResidualsOpensForEver(t *testing.T) {
	stores := startJob(t, layout{2, 2, "auto"}).open()
	loadAll(t, stores, "../../tests/fixtures/checkpoint-v1-residuals")
	each(t, stores, func(_ int, store *worker.Store) error {
		quantized, coasting, first, second, rounded := vector(0.25, -0.25), vector(0, 0), vector(0, 0, 0), vector(0, 0, 0), vector(2049)
		err := cmp.Or(
			pushPull(store, 0, quantized).wait(),
			began(store.PushPull([]worker.Key{keyNamed("m")}, list(coasting), list(coasting), 0)).wait(),
			allReduce(store, "g", first).wait(),
			setCodec(store, parameters{"type": "topk", "k": "1", "lr": "0.5"}, keyNamed("g")),
			allReduce(store, "g", second).wait(),
			allReduce(store, "any other", rounded).wait())
		got := tensor.View[float32](slices.Concat(quantized.Data, coasting.Data, first.Data, second.Data, rounded.Data))
		if want := []float32{1, -1, 1, 0, 0, 0, 6, 0, 8, 0, 4096}; err == nil && !slices.Equal(got, want) {
			err = fmt.Errorf("the next sums are %v, want %v", got, want)
		}
		return err
	})
}
