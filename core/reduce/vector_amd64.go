package reduce

import (
	"github.com/klauspost/cpuid/v2"

	"github.com/gradwire/gradwire/core/base/tensor"
)

var avx2Floats = map[tensor.DType]floatAssembly{
	tensor.Float32: {
		add: addFloat32AVX2, average: averageFloat32AVX2, sum: sumFloat32AVX2, mean: meanFloat32AVX2,
		addStripes: addStripesFloat32AVX2, averageStripes: averageStripesFloat32AVX2,
	},
	tensor.Float64: {
		add: addFloat64AVX2, average: averageFloat64AVX2, sum: sumFloat64AVX2, mean: meanFloat64AVX2,
		addStripes: addStripesFloat64AVX2, averageStripes: averageStripesFloat64AVX2,
	},
	tensor.Float16: {
		add: addFloat16AVX2, average: averageFloat16AVX2, sum: sumFloat16AVX2, mean: meanFloat16AVX2,
		addStripes: addStripesFloat16AVX2, averageStripes: averageStripesFloat16AVX2,
		accumulate: accumulateFloat16AVX2, widen: widenFloat16AVX2, narrow: narrowFloat16AVX2,
	},
	tensor.BFloat16: {
		add: addBFloat16AVX2, average: averageBFloat16AVX2, sum: sumBFloat16AVX2, mean: meanBFloat16AVX2,
		addStripes: addStripesBFloat16AVX2, averageStripes: averageStripesBFloat16AVX2,
		accumulate: accumulateBFloat16AVX2, widen: widenBFloat16AVX2, narrow: narrowBFloat16AVX2,
	},
}

var avx512Floats = map[tensor.DType]floatAssembly{
	tensor.Float32: {
		add: addFloat32AVX512, average: averageFloat32AVX512, sum: sumFloat32AVX512, mean: meanFloat32AVX512,
		addStripes: addStripesFloat32AVX512, averageStripes: averageStripesFloat32AVX512,
	},
	tensor.Float64: {
		add: addFloat64AVX512, average: averageFloat64AVX512, sum: sumFloat64AVX512, mean: meanFloat64AVX512,
		addStripes: addStripesFloat64AVX512, averageStripes: averageStripesFloat64AVX512,
	},
	tensor.Float16: {
		add: addFloat16AVX512, average: averageFloat16AVX512, sum: sumFloat16AVX512, mean: meanFloat16AVX512,
		addStripes: addStripesFloat16AVX512, averageStripes: averageStripesFloat16AVX512,
		accumulate: accumulateFloat16AVX512, widen: widenFloat16AVX512, narrow: narrowFloat16AVX512,
	},
	tensor.BFloat16: {
		add: addBFloat16AVX512, average: averageBFloat16AVX512, sum: sumBFloat16AVX512, mean: meanBFloat16AVX512,
		addStripes: addStripesBFloat16AVX512, averageStripes: averageStripesBFloat16AVX512,
		accumulate: accumulateBFloat16AVX512, widen: widenBFloat16AVX512, narrow: narrowBFloat16AVX512,
	},
}

var avx2Others = map[Op]map[tensor.DType]binaryAssembly{
	Sum: {
		tensor.Int8: addInt8AVX2, tensor.Uint8: addInt8AVX2, tensor.Int16: addInt16AVX2,
		tensor.Int32: addInt32AVX2, tensor.Int64: addInt64AVX2,
	},
	Min: {
		tensor.Float32: minFloat32AVX2, tensor.Float64: minFloat64AVX2, tensor.Int8: minInt8AVX2,
		tensor.Uint8: minUint8AVX2, tensor.Int16: minInt16AVX2, tensor.Int32: minInt32AVX2,
	},
	Max: {
		tensor.Float32: maxFloat32AVX2, tensor.Float64: maxFloat64AVX2, tensor.Int8: maxInt8AVX2,
		tensor.Uint8: maxUint8AVX2, tensor.Int16: maxInt16AVX2, tensor.Int32: maxInt32AVX2,
	},
	Prod: {tensor.Float32: multiplyFloat32AVX2, tensor.Float64: multiplyFloat64AVX2},
	And:  bitwise(andBytesAVX2),
	Or:   bitwise(orBytesAVX2),
	Xor:  bitwise(xorBytesAVX2),
}

// vectorSets returns the sets that the CPU has and whose registers the operating system saves, fastest first.
func vectorSets() []*kernelSet {
	if !cpuid.CPU.Supports(cpuid.AVX, cpuid.AVX2, cpuid.F16C) {
		return nil
	}
	avx2 := newVectorSet("avx2", 32, avx2Floats, avx2Others)
	avx2.rows = [...]rowsAssembly{CopyRow: copyRowsAVX2, ScaleRow: scaleRowsAVX2, AddRow: addRowsAVX2}
	if !cpuid.CPU.Supports(cpuid.AVX512F) {
		return []*kernelSet{avx2}
	}
	avx512 := newVectorSet("avx512", 64, avx512Floats, avx2Others)
	avx512.rows = [...]rowsAssembly{CopyRow: copyRowsAVX512, ScaleRow: scaleRowsAVX512, AddRow: addRowsAVX512}
	return []*kernelSet{avx512, avx2}
}
