package collective_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/wire"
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

func list(tensors ...tensor.Tensor) []tensor.Tensor { return tensors }
