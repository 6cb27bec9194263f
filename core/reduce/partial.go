package reduce

import (
	"math/bits"

	"github.com/gradwire/gradwire/core/base/tensor"
)

// Reduction is a Fold of Count tensors that is done in stages. What passes between stages is a partial result, which is
// neither rounded nor divided. Stages that take the tensors one after another thus give exactly Fold's bits.
type Reduction struct {
	Op    Op
	DType tensor.DType
	Count int
}

// Operand is a tensor, or the partial result of several.
type Operand struct {
	Data    []byte
	Partial bool
}

func (r Reduction) isIntegerMean() bool { return r.Op == Mean && !r.DType.IsFloat() }

// Widening is how many times as large a partial result is as a tensor. 16-bit floats become float32. The terms of an
// integer mean become int64, and those that are int64 already become two: their upper and lower halves.
func (r Reduction) Widening() int {
	switch {
	case r.DType.IsHalf(), r.isIntegerMean() && r.DType == tensor.Int64:
		return 2
	case r.isIntegerMean():
		return 8 / r.DType.Size()
	}
	return 1
}

// Stage folds operands in order into dst, which may be the same memory as any one of its own form. sources is scratch
// space with room for them all. A dst that is not partial is the result, so the operands must then cover all the tensors.
func (r Reduction) Stage(dst Operand, operands []Operand, sources [][]byte) {
	sources = sources[:len(operands)]
	defer clear(sources)
	for i := range operands {
		sources[i] = operands[i].Data
	}
	switch {
	case !dst.Partial && len(operands) == r.Count:
		Fold(r.Op, r.DType, dst.Data, sources)
	case r.Widening() > 1:
		r.stageWide(dst, operands)
	case r.Op != Mean:
		Fold(r.Op, r.DType, dst.Data, sources)
	default:
		Fold(Sum, r.DType, dst.Data, sources)
		if !dst.Partial {
			Divide(r.DType, dst.Data, r.Count)
		}
	}
}

// stageWide works a block at a time, which stays in cache while the operands stream past it.
func (r Reduction) stageWide(dst Operand, operands []Operand) {
	memory := scratches.Get().(*scratch)
	defer scratches.Put(memory)
	widening, wideType, wideBytes := r.Widening(), tensor.Float32, len(dst.Data)
	if r.isIntegerMean() {
		wideType = tensor.Int64
	}
	if !dst.Partial {
		wideBytes *= widening
	}
	for start := 0; start < wideBytes; start += blockBytes {
		end := min(start+blockBytes, wideBytes)
		total := memory.partial[:end-start]
		for i, operand := range operands {
			switch narrow := operand.Data[start/widening : end/widening]; {
			case i == 0 && operand.Partial:
				copy(total, operand.Data[start:end])
			case i == 0:
				r.widen(total, narrow)
			case operand.Partial:
				best.combine(r.Op, wideType, total, total, operand.Data[start:end])
			case r.DType.IsHalf() && r.Op <= Mean:
				best.accumulate(r.DType, total, narrow)
			default:
				r.widen(memory.operand[:end-start], narrow)
				best.combine(r.Op, wideType, total, total, memory.operand[:end-start])
			}
		}
		if dst.Partial {
			copy(dst.Data[start:end], total)
		} else {
			r.finish(dst.Data[start/widening:end/widening], total)
		}
	}
}

func (r Reduction) widen(dst, source []byte) {
	switch r.DType {
	case tensor.Int8:
		widenIntegers[int8](dst, source)
	case tensor.Uint8:
		widenIntegers[uint8](dst, source)
	case tensor.Int16:
		widenIntegers[int16](dst, source)
	case tensor.Int32:
		widenIntegers[int32](dst, source)
	case tensor.Int64:
		halves := tensor.View[int64](dst)
		for i, value := range tensor.View[int64](source) {
			halves[2*i] = value >> 32
			halves[2*i+1] = int64(uint32(value))
		}
	default:
		Widen(r.DType, dst, source)
	}
}

// finish overwrites total.
func (r Reduction) finish(dst, total []byte) {
	switch r.DType {
	case tensor.Int8:
		divideIntegers[int8](dst, total, r.Count)
	case tensor.Uint8:
		divideIntegers[uint8](dst, total, r.Count)
	case tensor.Int16:
		divideIntegers[int16](dst, total, r.Count)
	case tensor.Int32:
		divideIntegers[int32](dst, total, r.Count)
	case tensor.Int64:
		halves, means := tensor.View[int64](total), tensor.View[int64](dst)
		for i := range means {
			low, carry := bits.Add64(uint64(halves[2*i])<<32, uint64(halves[2*i+1]), 0)
			means[i] = divide128(uint64(halves[2*i]>>32)+carry, low, r.Count)
		}
	default:
		if r.Op == Mean {
			Divide(tensor.Float32, total, r.Count)
		}
		Narrow(r.DType, dst, total)
	}
}

func widenIntegers[T integer](dst, source []byte) {
	wide := tensor.View[int64](dst)
	for i, value := range tensor.View[T](source) {
		wide[i] = int64(value)
	}
}

func divideIntegers[T integer](dst, total []byte, count int) {
	means := tensor.View[T](dst)
	for i, sum := range tensor.View[int64](total) {
		means[i] = T(sum / int64(count))
	}
}
