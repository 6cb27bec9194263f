package main

import (
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

const (
	roundToNearestEven = operand.U8(0)
	compareUnordered   = operand.U8(3)
	halfBits           = operand.U8(16)
)

// A halfFormat moves 16-bit floats between memory and a vector of float32.
type halfFormat struct {
	name  string
	widen func(isa, operand.Mem) reg.VecVirtual
	// narrower loads the constants that its result needs, outside the loop.
	narrower func(isa) func(reg.VecVirtual, operand.Mem)
}

var (
	float16Format  = halfFormat{"Float16", widenFloat16, func(isa) func(reg.VecVirtual, operand.Mem) { return narrowFloat16 }}
	bfloat16Format = halfFormat{"BFloat16", widenBFloat16, bfloat16Narrower}
)

func conversionKernels(set isa, format halfFormat) {
	lanes := set.bytes / 4
	loop(begin(set, "accumulate"+format.name, binarySignature, 4, 4, 2), lanes, func(at []operand.Mem) {
		sum := format.widen(set, at[2])
		build.VADDPS(at[1], sum, sum)
		build.VMOVUPS(sum, at[0])
	})
	loop(begin(set, "widen"+format.name, convertSignature, 4, 2), lanes, func(at []operand.Mem) {
		build.VMOVUPS(format.widen(set, at[1]), at[0])
	})
	streams := begin(set, "narrow"+format.name, convertSignature, 2, 4)
	narrow := format.narrower(set)
	loop(streams, lanes, func(at []operand.Mem) { narrow(set.load(at[1]), at[0]) })
}

func widenFloat16(set isa, from operand.Mem) reg.VecVirtual {
	vector := set.vector()
	build.VCVTPH2PS(from, vector)
	return vector
}

func narrowFloat16(vector reg.VecVirtual, to operand.Mem) {
	build.VCVTPS2PH(roundToNearestEven, vector, to)
}

func widenBFloat16(set isa, from operand.Mem) reg.VecVirtual {
	vector := set.vector()
	build.VPMOVZXWD(from, vector)
	build.VPSLLD(halfBits, vector, vector)
	return vector
}

// bfloat16Rounder returns a function whose result has, in the high half of each lane, the nearest even bfloat16.
// It is wrong for a NaN with payload in the low half. VCVTNEPS2BF16 is no substitute: it flushes subnormals.
func bfloat16Rounder(set isa) func(reg.VecVirtual) reg.VecVirtual {
	one, belowTie := set.constant(1), set.constant(0x7fff)
	return func(value reg.VecVirtual) reg.VecVirtual {
		rounded := set.vector()
		build.VPSRLD(halfBits, value, rounded)
		set.and(one, rounded, rounded)
		build.VPADDD(belowTie, rounded, rounded)
		build.VPADDD(value, rounded, rounded)
		return rounded
	}
}

func bfloat16Narrower(set isa) func(reg.VecVirtual, operand.Mem) {
	round, quiet := bfloat16Rounder(set), set.constant(0x00400000)
	if set.bytes == avx512.bytes {
		return func(value reg.VecVirtual, to operand.Mem) {
			rounded, isNaN := round(value), build.K()
			build.VCMPPS(compareUnordered, value, value, isNaN)
			build.VPORD(quiet, value, isNaN, rounded)
			build.VPSRLD(halfBits, rounded, rounded)
			build.VPMOVDW(rounded, to)
		}
	}
	return func(value reg.VecVirtual, to operand.Mem) {
		rounded, isNaN, upper := round(value), set.vector(), build.XMM()
		build.VCMPPS(compareUnordered, value, value, isNaN)
		build.VPOR(quiet, value, value)
		build.VBLENDVPS(isNaN, value, rounded, rounded)
		build.VPSRLD(halfBits, rounded, rounded)
		build.VEXTRACTI128(operand.U8(1), rounded, upper)
		build.VPACKUSDW(upper, rounded.AsX(), upper)
		build.VMOVDQU(upper, to)
	}
}

func float16Codec(set isa) codec {
	return codec{
		bytes: set.bytes / 2,
		load:  func(from operand.Mem) []reg.VecVirtual { return []reg.VecVirtual{widenFloat16(set, from)} },
		store: func(values []reg.VecVirtual, places ...operand.Mem) {
			for _, to := range places {
				narrowFloat16(values[0], to)
			}
		},
	}
}

// bfloat16Codec works on the even and the odd elements of a whole vector where they lie, which needs no shuffle.
// A NaN here is an input's or the CPU's default, so its low half is zero and rounding leaves it alone.
func bfloat16Codec(set isa) codec {
	round, highHalf := bfloat16Rounder(set), set.constant(0xffff0000)
	return codec{
		bytes: set.bytes,
		load: func(from operand.Mem) []reg.VecVirtual {
			even, odd := set.vector(), set.load(from)
			build.VPSLLD(halfBits, odd, even)
			set.and(highHalf, odd, odd)
			return []reg.VecVirtual{even, odd}
		},
		store: func(values []reg.VecVirtual, to ...operand.Mem) {
			even, odd := round(values[0]), round(values[1])
			build.VPSRLD(halfBits, even, even)
			set.and(highHalf, odd, odd)
			set.or(even, odd, odd)
			storeAll(odd, to)
		},
	}
}
