package main

import (
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

const sliceHeaderBytes = 24

// An arithmetic is a type that the CPU computes in.
type arithmetic struct {
	add, multiply, divide instruction
	// broadcast fills a vector from a float64 in the low lane of an XMM register.
	broadcast func(isa, reg.VecVirtual) reg.VecVirtual
}

var (
	single = arithmetic{build.VADDPS, build.VMULPS, build.VDIVPS,
		func(set isa, scalar reg.VecVirtual) reg.VecVirtual {
			vector := set.vector()
			build.VCVTSD2SS(scalar, scalar, scalar)
			build.VBROADCASTSS(scalar, vector)
			return vector
		}}
	double = arithmetic{build.VADDPD, build.VMULPD, build.VDIVPD,
		func(set isa, scalar reg.VecVirtual) reg.VecVirtual {
			vector := set.vector()
			build.VBROADCASTSD(scalar, vector)
			return vector
		}}
)

// oneHalf fills a vector with 0.5. Multiplying by a power of two gives the same bits as dividing.
func (math arithmetic) oneHalf(set isa) reg.VecVirtual {
	bits, scalar := build.GP64(), build.XMM()
	build.MOVQ(operand.U64(0x3fe0000000000000), bits)
	build.VMOVQ(bits, scalar)
	return math.broadcast(set, scalar)
}

// fromInteger fills a vector with the value of a general register.
func (math arithmetic) fromInteger(set isa, value reg.Register) reg.VecVirtual {
	scalar := build.XMM()
	build.VMOVQ(value, scalar)
	build.VCVTDQ2PD(scalar, scalar)
	return math.broadcast(set, scalar)
}

// A codec moves a step's bytes between memory and the vectors that they are summed in.
type codec struct {
	bytes int
	load  func(operand.Mem) []reg.VecVirtual
	store func(values []reg.VecVirtual, to ...operand.Mem)
}

func plainCodec(set isa) codec {
	return codec{
		bytes: set.bytes,
		load:  func(from operand.Mem) []reg.VecVirtual { return []reg.VecVirtual{set.load(from)} },
		store: func(values []reg.VecVirtual, to ...operand.Mem) { storeAll(values[0], to) },
	}
}

func storeAll(vector reg.VecVirtual, places []operand.Mem) {
	for _, to := range places {
		build.VMOVUPS(vector, to)
	}
}

// A floatFormat is a type that is summed.
type floatFormat struct {
	name  string
	bytes int
	arithmetic
	// codec loads the constants that its result needs, so it is called outside the loop.
	codec func(isa) codec
}

var floatFormats = []floatFormat{
	{"Float32", 4, single, plainCodec},
	{"Float64", 8, double, plainCodec},
	{"Float16", 2, single, float16Codec},
	{"BFloat16", 2, single, bfloat16Codec},
}

func (format floatFormat) addTo(sums, values []reg.VecVirtual) {
	for i, sum := range sums {
		format.add(values[i], sum, sum)
	}
}

// pairAdder returns what emits the sum, or the mean, of two steps. It is called outside the loop.
func (format floatFormat) pairAdder(set isa, codec codec, mean bool) func(a, b operand.Mem) []reg.VecVirtual {
	var half reg.VecVirtual
	if mean {
		half = format.oneHalf(set)
	}
	return func(a, b operand.Mem) []reg.VecVirtual {
		sums := codec.load(a)
		format.addTo(sums, codec.load(b))
		if mean {
			for _, sum := range sums {
				format.multiply(half, sum, sum)
			}
		}
		return sums
	}
}

// pairKernel emits the sum, or the mean, of two sources.
func pairKernel(set isa, format floatFormat, name string, mean bool) {
	streams := begin(set, name+format.name, binarySignature, format.bytes, format.bytes, format.bytes)
	codec := format.codec(set)
	add := format.pairAdder(set, codec, mean)
	loop(streams, codec.bytes/format.bytes, func(at []operand.Mem) { codec.store(add(at[1], at[2]), at[0]) })
}

// stripesKernel is pairKernel for buffers that are cut as core/base/buffer says. It writes each result to two outputs.
func stripesKernel(set isa, format floatFormat, name string, mean bool) {
	const stripes, stepBytes = 4, 128
	build.TEXT(name+format.name+set.name, build.NOSPLIT, "func(dst, twin, a, b *byte, stripeBytes int)")
	build.Pragma("noescape")
	load := func(name string) reg.Register { return build.Load(build.Param(name), build.GP64()) }
	dst, twin, a, b, stripeBytes := load("dst"), load("twin"), load("a"), load("b"), load("stripeBytes")
	codec := format.codec(set)
	add := format.pairAdder(set, codec, mean)
	start, offset, left := build.GP64(), build.GP64(), build.GP64()
	build.XORQ(start, start)
	build.Label("turn")
	build.MOVQ(start, offset)
	build.MOVQ(operand.U32(stripes), left)
	build.Label("stripe")
	for done := 0; done < stepBytes; done += codec.bytes {
		at := func(base reg.Register) operand.Mem {
			return operand.Mem{Base: base, Index: offset, Scale: 1, Disp: done}
		}
		codec.store(add(at(a), at(b)), at(dst), at(twin))
	}
	build.ADDQ(stripeBytes, offset)
	build.DECQ(left)
	build.JNZ(operand.LabelRef("stripe"))
	build.ADDQ(operand.U32(stepBytes), start)
	build.CMPQ(start, stripeBytes)
	build.JB(operand.LabelRef("turn"))
	finish()
}

// foldKernel emits the sum, or the mean, of two or more sources, in their order. It reads every source before it
// writes, since the output may be one of them.
func foldKernel(set isa, format floatFormat, name string, mean bool) {
	build.TEXT(name+format.name+set.name, build.NOSPLIT, "func(dst *byte, sources [][]byte, bytes int)")
	build.Pragma("noescape")
	dst, bytes := build.Load(build.Param("dst"), build.GP64()), build.Load(build.Param("bytes"), build.GP64())
	first, count := build.Load(build.Param("sources").Base(), build.GP64()), build.Load(build.Param("sources").Len(), build.GP64())
	codec := format.codec(set)
	var divisor reg.VecVirtual
	if mean {
		divisor = format.fromInteger(set, count)
	}
	end, offset := build.GP64(), build.GP64()
	build.IMUL3Q(operand.U32(sliceHeaderBytes), count, end)
	build.ADDQ(first, end)
	build.XORQ(offset, offset)
	pass := func(label, next string, steps int) {
		build.Label(label)
		build.CMPQ(bytes, operand.U32(steps*codec.bytes))
		build.JL(operand.LabelRef(next))
		for step, sums := range sumSources(format, codec, label+"Source", first, end, offset, steps) {
			if mean {
				for _, sum := range sums {
					format.divide(divisor, sum, sum)
				}
			}
			codec.store(sums, operand.Mem{Base: dst, Index: offset, Scale: 1, Disp: step * codec.bytes})
		}
		build.ADDQ(operand.U32(steps*codec.bytes), offset)
		build.SUBQ(operand.U32(steps*codec.bytes), bytes)
		build.JMP(operand.LabelRef(label))
	}
	pass("unrolled", "single", unroll)
	pass("single", "done", 1)
	finish()
}

// sumSources emits a loop over the slice headers from first to end, and returns the sums of each step at offset.
func sumSources(format floatFormat, codec codec, label string, first, end, offset reg.Register, steps int) [][]reg.VecVirtual {
	header, source := build.GP64(), build.GP64()
	nextSource := func() {
		build.MOVQ(operand.Mem{Base: header}, source)
		build.ADDQ(offset, source)
		build.ADDQ(operand.U8(sliceHeaderBytes), header)
	}
	build.MOVQ(first, header)
	nextSource()
	sums := make([][]reg.VecVirtual, steps)
	for step := range sums {
		sums[step] = codec.load(operand.Mem{Base: source, Disp: step * codec.bytes})
	}
	build.Label(label)
	nextSource()
	for step := range sums {
		format.addTo(sums[step], codec.load(operand.Mem{Base: source, Disp: step * codec.bytes}))
	}
	build.CMPQ(header, end)
	build.JB(operand.LabelRef(label))
	return sums
}
