package reduce

import (
	"encoding/binary"
	"math"
	"math/big"
	"math/rand/v2"
	"sort"
	"sync"
	"testing"

	"github.com/gradwire/gradwire/core/base/tensor"
)

// The oracle shares no code with the kernels: it decodes by the formats' definitions and rounds by search.

// halfValues lists each format's finite magnitudes by bit pattern, then the power of two where infinity begins.
var halfValues = sync.OnceValue(func() map[tensor.DType][]float64 {
	tables := map[tensor.DType][]float64{}
	for dtype, fractionBits := range map[tensor.DType]int{tensor.Float16: 10, tensor.BFloat16: 7} {
		topExponent := 1<<(15-fractionBits) - 1
		for bits := range topExponent<<fractionBits + 1 {
			exponent, fraction := bits>>fractionBits, bits&(1<<fractionBits-1)
			if exponent > 0 {
				fraction += 1 << fractionBits
			}
			tables[dtype] = append(tables[dtype], math.Ldexp(float64(fraction), max(exponent, 1)-topExponent/2-fractionBits))
		}
	}
	return tables
})

func decode(dtype tensor.DType, bits uint64) float64 {
	switch dtype {
	case tensor.Float32:
		return float64(math.Float32frombits(uint32(bits)))
	case tensor.Float64:
		return math.Float64frombits(bits)
	}
	values, magnitude, sign := halfValues()[dtype], int(bits&0x7fff), 1-2*float64(bits>>15)
	switch infinity := len(values) - 1; {
	case magnitude > infinity:
		return math.NaN()
	case magnitude == infinity:
		return math.Inf(int(sign))
	}
	return math.Copysign(values[magnitude], sign)
}

func encode(dtype tensor.DType, value float64) uint64 {
	switch {
	case dtype == tensor.Float32:
		return uint64(math.Float32bits(float32(value)))
	case dtype == tensor.Float64:
		return math.Float64bits(value)
	case math.IsNaN(value):
		return 0x7fff
	}
	values, magnitude := halfValues()[dtype], math.Abs(value)
	nearest := min(sort.SearchFloat64s(values, magnitude), len(values)-1)
	if nearest > 0 {
		if tie := (values[nearest-1] + values[nearest]) / 2; magnitude < tie || magnitude == tie && nearest%2 == 1 {
			nearest--
		}
	}
	return uint64(nearest) | math.Float64bits(value)>>63<<15
}

func element(dtype tensor.DType, data []byte, i int) uint64 {
	var bits [8]byte
	copy(bits[:dtype.Size()], data[i*dtype.Size():])
	return binary.LittleEndian.Uint64(bits[:])
}

func appendElement(dtype tensor.DType, data []byte, bits uint64) []byte {
	return binary.LittleEndian.AppendUint64(data, bits)[:len(data)+dtype.Size()]
}

func expectedConversion(to, from tensor.DType, source []byte) (result []byte) {
	if to == from {
		return source
	}
	for i := range len(source) / from.Size() {
		result = appendElement(to, result, encode(to, decode(from, element(from, source, i))))
	}
	return result
}

func expectedFold(op Op, dtype tensor.DType, sources [][]byte) (result []byte) {
	if len(sources) == 1 {
		return sources[0]
	}
	fold, column := foldIntegers, make([]uint64, len(sources))
	if dtype.IsFloat() {
		fold = foldFloats
	}
	for i := range len(sources[0]) / dtype.Size() {
		for j, source := range sources {
			column[j] = element(dtype, source, i)
		}
		result = appendElement(dtype, result, fold(op, dtype, column))
	}
	return result
}

// foldFloats relies on float64 being wide enough that rounding twice, through it to float32, is harmless.
func foldFloats(op Op, dtype tensor.DType, column []uint64) uint64 {
	round := func(value float64) float64 { return decode(dtype.Accumulator(), encode(dtype.Accumulator(), value)) }
	result := decode(dtype, column[0])
	for _, bits := range column[1:] {
		switch value := decode(dtype, bits); op {
		case Min:
			result = min(result, value)
		case Max:
			result = max(result, value)
		case Prod:
			result = round(result * value)
		default:
			result = round(result + value)
		}
	}
	if op == Mean {
		result = round(result / float64(len(column)))
	}
	return encode(dtype, result)
}

func foldIntegers(op Op, dtype tensor.DType, column []uint64) uint64 {
	unused := 64 - 8*dtype.Size()
	value := func(bits uint64) int64 {
		switch dtype {
		case tensor.Bool:
			return int64(min(bits, 1))
		case tensor.Uint8:
			return int64(bits)
		}
		return int64(bits) << unused >> unused
	}
	a := value(column[0])
	exactSum := big.NewInt(a)
	for _, bits := range column[1:] {
		b := value(bits)
		exactSum.Add(exactSum, big.NewInt(b))
		a = [...]int64{Sum: a + b, Min: min(a, b), Max: max(a, b), Prod: a * b, And: a & b, Or: a | b, Xor: a ^ b}[op]
	}
	if op == Mean {
		a = exactSum.Quo(exactSum, big.NewInt(int64(len(column)))).Int64()
	}
	return uint64(value(uint64(a)))
}

// randomElements mixes arbitrary bits with special values, and with floats near enough in size for sums to round.
func randomElements(random *rand.Rand, dtype tensor.DType, count int) (data []byte) {
	specials := []float64{0, math.Copysign(0, -1), math.Inf(1), math.Inf(-1), math.NaN(), 1, -1}
	for range count {
		bits, kind := random.Uint64(), random.IntN(4)
		switch sign := uint64(1) << (8*dtype.Size() - 1); {
		case kind == 0:
			bits = []uint64{0, 1, sign, sign - 1, math.MaxUint64}[random.IntN(5)]
		case kind == 1 && dtype.IsFloat():
			bits = encode(dtype, specials[random.IntN(len(specials))])
		case count%2 == 1 && dtype.IsFloat():
			bits = encode(dtype, random.NormFloat64())
		}
		data = appendElement(dtype, data, bits)
	}
	return data
}

// requireSame compares bits, but takes any NaN for any other.
func requireSame(t *testing.T, what string, dtype tensor.DType, got, want []byte) {
	t.Helper()
	if string(got) == string(want) {
		return
	}
	for i := range len(want) / dtype.Size() {
		a, b := element(dtype, got, i), element(dtype, want, i)
		if a != b && (!dtype.IsFloat() || !math.IsNaN(decode(dtype, a)) || !math.IsNaN(decode(dtype, b))) {
			t.Fatalf("%s: %v element %d of %d is %#x, want %#x", what, dtype, i, len(want)/dtype.Size(), a, b)
		}
	}
}
