package worker_test

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// Small whole numbers survive float16, so the sums must be exact.
func TestCompressedCallsThatOverlapGiveExactSums(t *testing.T) {
	onLayouts(t, everyLayout, func(t *testing.T, j *job) {
		each(t, j.open(), func(rank int, store *worker.Store) error {
			var calls []pending
			var values []tensor.Tensor
			err := setCodec(store, parameters{"type": "fp16", "ef": "true"})
			for key, of := range []tensor.Spec{floats(0), floats(3), floats(7*chunk + 5), spec(tensor.BFloat16, 130, 1001)} {
				calls = append(calls, initKey(store, key, zeros(of)))
				for range 3 {
					pushed, reduced := summed(of, 20+rank), summed(of, 20+rank)
					calls, values = append(calls, pushPull(store, key, pushed), allReduce(store, "g", reduced)), append(values, pushed, reduced)
				}
			}
			err = cmp.Or(err, waitAll(calls...))
			for _, value := range values {
				err = cmp.Or(err, holds(value, series(20, j.workers)...))
			}
			return err
		})
	})
}

func TestLossyResultsDoNotDependOnTheServers(t *testing.T) {
	for _, parameters := range []map[string]string{{"type": "randomk", "k": "0.1"}, {"type": "dithering", "k": "4", "ef": "true"}} {
		var results [][]byte
		for _, shape := range []layout{{3, 0, "auto"}, {3, 1, "tcp"}, {3, 2, "auto"}} {
			got := make([][]byte, shape.workers)
			each(t, startJob(t, shape).open(), func(rank int, store *worker.Store) error {
				err := setCodec(store, parameters)
				for round := range 3 {
					value := summed(floats(3*chunk), round+11*rank)
					err, got[rank] = cmp.Or(err, allReduce(store, "g", value).wait()), value.Data
				}
				return err
			})
			results = append(results, got...)
		}
		for i, result := range results {
			if !bytes.Equal(result, results[0]) || bytes.Equal(result, zeros(floats(3*chunk)).Data) {
				t.Errorf("%v: result %d is zeros, or differs from the first", parameters, i)
			}
		}
	}
}

func TestWorkersThatDisagreeOnACodecAreTold(t *testing.T) {
	stores := startJob(t, layout{2, 0, "auto"}).open(func(options *worker.Options) { options.Type = worker.DistSync })
	initEverywhere(t, stores, 0, floats(2*chunk))
	check(t, setCodec(stores[1], parameters{"type": "onebit"}))
	each(t, stores, func(_ int, store *worker.Store) error {
		return cmp.Or(failsWith(pushPull(store, 0, zeros(floats(2*chunk))).wait(), status.Mismatch, "onebit", "no compression"),
			failsWith(allReduce(store, "g", zeros(floats(9))).wait(), status.Mismatch, "onebit"),
			setCodec(store, nil), sumsOneRound(store, 0, floats(2*chunk)))
	})
}

func TestAbortingMidCodecGivesTheMemoryBack(t *testing.T) {
	for range 10 {
		stores := startJob(t, layout{2, 0, "auto"}).open()
		initEverywhere(t, stores, 0, floats(9*chunk))
		each(t, stores, func(rank int, store *worker.Store) error {
			value := summed(floats(9*chunk), rank)
			err, call := setCodec(store, parameters{"type": "topk", "k": "0.1"}), pushPull(store, 0, value)
			store.Abort("the test")
			if call.refusal == nil && !call.Wait(patience) {
				return fmt.Errorf("the call outlived its store")
			}
			clear(value.Data) // which the race detector reports if a codec still reads it
			return err
		})
	}
}

func TestRandomPlacesAgreeAfterASkippedStep(t *testing.T) {
	stores := startJob(t, layout{2, 0, "auto"}).open()
	each(t, stores, func(rank int, store *worker.Store) error {
		err := cmp.Or(initKey(store, 0, zeros(floats(1000))).wait(), setCodec(store, parameters{"type": "randomk", "k": "0.1", "ef": "false"}))
		var values []float32
		for step := range 4 {
			if values = slices.Repeat([]float32{1}, 1000); rank == 0 || step%2 == 1 {
				err = cmp.Or(err, pushPull(store, 0, tensor.Tensor{Spec: floats(1000), Data: tensor.BytesOf(values)}).wait())
			}
			err = cmp.Or(err, began(store.SendBarrier()).wait())
		}
		if slices.Contains(values, 1) || !slices.Contains(values, 2) {
			return fmt.Errorf("the workers drew different places")
		}
		return err
	})
}

func TestTurningCompressionOffDropsEveryResidual(t *testing.T) {
	each(t, startJob(t, layout{2, 1, "auto"}).open(), func(rank int, store *worker.Store) error {
		topOne, after := map[string]string{"type": "topk", "k": "1"}, zeros(floats(9))
		err := cmp.Or(setCodec(store, topOne), allReduce(store, "g", summed(floats(9), 3*rank)).wait(),
			setCodec(store, nil), setCodec(store, topOne), allReduce(store, "g", after).wait())
		return cmp.Or(err, holds(after))
	})
}

func TestAFloat16OverflowShowsOnce(t *testing.T) {
	const large, infinity = 0x78e2, 0x7c00 // 40,000
	each(t, startJob(t, layout{2, 0, "auto"}).open(), func(_ int, store *worker.Store) error {
		err := setCodec(store, parameters{"type": "topk", "k": "1"})
		for _, round := range [][2]uint16{{large, infinity}, {0, 0}} {
			values := slices.Repeat(round[:1], 4)
			err = cmp.Or(err, allReduce(store, "g", tensor.Tensor{Spec: spec(tensor.Float16, 4), Data: tensor.BytesOf(values)}).wait())
			if !slices.Equal(values, slices.Repeat(round[1:], 4)) {
				return fmt.Errorf("pushing %#x gave %#x", round[0], values)
			}
		}
		return err
	})
}

// With other places on each worker, the sum would lose most of their values on its way back.
func TestWorkersDrawTheSamePlacesAfterOneHasForgottenAHiddenKey(t *testing.T) {
	for _, given := range []struct{ elastic, loads int }{{0, 0}, {1, 0}, {0, 1}} {
		folder := t.TempDir()
		stores := startJob(t, layout{2, 1, "auto"}).open(func(options *worker.Options) { options.Elastic = given.elastic })
		each(t, stores, func(rank int, store *worker.Store) error {
			err := cmp.Or(setCodec(store, parameters{"type": "randomk", "k": "0.1", "ef": "false"}), drawsAlike(store), drawsAlike(store))
			if rank == 1 {
				store.ForgetOldestHiddenKey()
			}
			for range given.loads {
				err = cmp.Or(err, finished(store.Save(folder)), finished(store.Load(folder)))
			}
			if err := cmp.Or(err, drawsAlike(store), drawsAlike(store)); err != nil {
				return fmt.Errorf("%+v: %w", given, err)
			}
			return nil
		})
	}
}

func drawsAlike(store *worker.Store) error {
	ones := filled(floats(1000), 1)
	err := allReduce(store, "g", ones).wait()
	if sums := tensor.View[float32](ones.Data); err == nil && (slices.Contains(sums, 1) || !slices.Contains(sums, 2)) {
		return errors.New("there is a place that only one worker sent, or none that both did")
	}
	return err
}
