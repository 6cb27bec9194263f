package worker_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"slices"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// chunk is the number of float32 elements in a chunk.
const chunk = wire.MaxPayloadBytes / 4

var numberTypes = []tensor.DType{tensor.Float32, tensor.Float64, tensor.Float16, tensor.BFloat16,
	tensor.Int8, tensor.Uint8, tensor.Int16, tensor.Int32, tensor.Int64}

func spec(dtype tensor.DType, shape ...int64) tensor.Spec {
	return tensor.Spec{DType: dtype, Shape: shape}
}

func floats(count int) tensor.Spec { return spec(tensor.Float32, int64(count)) }

func zeros(of tensor.Spec) tensor.Tensor {
	return tensor.Tensor{Spec: of, Data: tensor.BytesOf(make([]uint64, of.Bytes()/8+1))[:of.Bytes()]}
}

func vector(values ...float32) tensor.Tensor {
	return tensor.Tensor{Spec: floats(len(values)), Data: tensor.BytesOf(values)}
}

func filled(of tensor.Spec, value float32) tensor.Tensor {
	return tensor.Tensor{Spec: of, Data: tensor.BytesOf(slices.Repeat([]float32{value}, of.Bytes()/4))}
}

func matrix(values []float32, width int) tensor.Tensor {
	return tensor.Tensor{Spec: spec(tensor.Float32, int64(len(values)/width), int64(width)), Data: tensor.BytesOf(values)}
}

func idList(ids []int64) []tensor.Tensor {
	return list(tensor.Tensor{Spec: spec(tensor.Int64, int64(len(ids))), Data: tensor.BytesOf(ids)})
}

func keyNamed(text string) worker.Key { return worker.Key{Named: true, Name: text} }

// encode is exact for whole numbers from 0 to 127, and shares no code with the kernels.
func encode(dtype tensor.DType, number int) []byte {
	bits := uint64(number)
	switch single := uint64(math.Float32bits(float32(number))); {
	case dtype == tensor.Float64:
		bits = math.Float64bits(float64(number))
	case dtype == tensor.Float32:
		bits = single
	case dtype == tensor.BFloat16:
		bits = single >> 16
	case dtype == tensor.Float16 && number > 0:
		bits = single>>13 - (127-15)<<10
	}
	return binary.LittleEndian.AppendUint64(nil, bits)[:dtype.Size()]
}

// summed is the sum of each seed's pattern. The period divides no chunk, so a misplaced chunk shows.
func summed(of tensor.Spec, seeds ...int) tensor.Tensor {
	const period = 11
	var pattern []byte
	for i := range period {
		total := 0
		for _, seed := range seeds {
			total += (seed + i*(1+seed/period)) % period
		}
		pattern = append(pattern, encode(of.DType, total)...)
	}
	made := zeros(of)
	for filled := copy(made.Data, pattern); filled < len(made.Data); {
		filled += copy(made.Data[filled:], made.Data[:filled])
	}
	return made
}

// series is first, first+1, ...: the seeds of count ranks.
func series(first, count int) (seeds []int) {
	for i := range count {
		seeds = append(seeds, first+i)
	}
	return seeds
}

func holds(got tensor.Tensor, seeds ...int) error {
	if !bytes.Equal(got.Data, summed(got.Spec, seeds...).Data) {
		return fmt.Errorf("a tensor of %v is not the sum of patterns %v; it begins % x", got.Spec, seeds, got.Data[:min(16, len(got.Data))])
	}
	return nil
}

func keys(numbers ...int) (list []worker.Key) {
	for _, number := range numbers {
		list = append(list, worker.Key{Number: int64(number)})
	}
	return list
}

func list(tensors ...tensor.Tensor) []tensor.Tensor { return tensors }

func initKey(store *worker.Store, key int, value tensor.Tensor) pending {
	return began(store.Init(keys(key), list(value)))
}

func push(store *worker.Store, key int, value tensor.Tensor) pending {
	return began(store.Push(keys(key), list(value), 0))
}

func pull(store *worker.Store, key int, out tensor.Tensor) pending {
	return began(store.Pull(keys(key), list(out), 0))
}

func pushPull(store *worker.Store, key int, value tensor.Tensor) pending {
	return began(store.PushPull(keys(key), list(value), list(value), 0))
}

func allReduce(store *worker.Store, name string, value tensor.Tensor) pending {
	return began(store.Collective(&collective.Call{Kind: collective.AllReduce, Name: name, Inputs: list(value), Outputs: list(value)}))
}

type parameters = map[string]string

// setCodec applies to the whole store if no key is given.
func setCodec(store *worker.Store, given parameters, only ...worker.Key) error {
	codec, err := compress.New(given)
	if err != nil {
		return err
	}
	return store.SetCompression(codec, only)
}

// pulls is nil if the key holds the sum of the seeds' patterns.
func pulls(store *worker.Store, key int, of tensor.Spec, seeds ...int) error {
	out := zeros(of)
	if err := pull(store, key, out).wait(); err != nil {
		return err
	}
	return holds(out, seeds...)
}

// initEverywhere stores pattern 1.
func initEverywhere(t reporter, stores []*worker.Store, key int, of tensor.Spec) {
	t.Helper()
	each(t, stores, func(rank int, store *worker.Store) error { return initKey(store, key, summed(of, 1+rank)).wait() })
}

// sumsOneRound is nil if a round that every member joins gives the right sum.
func sumsOneRound(store *worker.Store, key int, of tensor.Spec) error {
	value := summed(of, 20+store.Rank)
	if err := pushPull(store, key, value).wait(); err != nil {
		return err
	}
	return holds(value, series(20, len(store.Members))...)
}
