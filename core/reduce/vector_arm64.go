package reduce

import "github.com/gradwire/gradwire/core/base/tensor"

var neonFloats = map[tensor.DType]floatAssembly{
	tensor.Float32: {
		add: addFloat32NEON, average: averageFloat32NEON, sum: sumFloat32NEON, mean: meanFloat32NEON,
	},
	tensor.Float64: {
		add: addFloat64NEON, average: averageFloat64NEON, sum: sumFloat64NEON, mean: meanFloat64NEON,
	},
	tensor.Float16: {
		add: addFloat16NEON, average: averageFloat16NEON, sum: sumFloat16NEON, mean: meanFloat16NEON,
		accumulate: accumulateFloat16NEON, widen: widenFloat16NEON, narrow: narrowFloat16NEON,
	},
	tensor.BFloat16: {
		add: addBFloat16NEON, average: averageBFloat16NEON, sum: sumBFloat16NEON, mean: meanBFloat16NEON,
		accumulate: accumulateBFloat16NEON, widen: widenBFloat16NEON, narrow: narrowBFloat16NEON,
	},
}

var neonOthers = map[Op]map[tensor.DType]binaryAssembly{
	Sum: {
		tensor.Int8: addInt8NEON, tensor.Uint8: addInt8NEON, tensor.Int16: addInt16NEON,
		tensor.Int32: addInt32NEON, tensor.Int64: addInt64NEON,
	},
	Min: {
		tensor.Float32: minFloat32NEON, tensor.Float64: minFloat64NEON, tensor.Int8: minInt8NEON,
		tensor.Uint8: minUint8NEON, tensor.Int16: minInt16NEON, tensor.Int32: minInt32NEON,
	},
	Max: {
		tensor.Float32: maxFloat32NEON, tensor.Float64: maxFloat64NEON, tensor.Int8: maxInt8NEON,
		tensor.Uint8: maxUint8NEON, tensor.Int16: maxInt16NEON, tensor.Int32: maxInt32NEON,
	},
	Prod: {tensor.Float32: multiplyFloat32NEON, tensor.Float64: multiplyFloat64NEON},
	And:  bitwise(andBytesNEON),
	Or:   bitwise(orBytesNEON),
	Xor:  bitwise(xorBytesNEON),
}

// vectorSets asks the CPU nothing, since Go needs NEON of every arm64.
func vectorSets() []*kernelSet { return []*kernelSet{newVectorSet("neon", 16, neonFloats, neonOthers)} }
