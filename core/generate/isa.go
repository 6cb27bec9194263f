package main

import (
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// An isa is an instruction set. The AVX-512 kernels use only its Foundation instructions.
type isa struct {
	name    string
	bytes   int
	vector  func() reg.VecVirtual
	and, or func(a, b, result operand.Op)
}

var (
	avx2   = isa{"AVX2", 32, build.YMM, build.VPAND, build.VPOR}
	avx512 = isa{"AVX512", 64, build.ZMM, unmasked(build.VPANDD), unmasked(build.VPORD)}
)

func unmasked(emit instruction) func(a, b, result operand.Op) {
	return func(a, b, result operand.Op) { emit(a, b, result) }
}

func (set isa) load(from operand.Mem) reg.VecVirtual {
	vector := set.vector()
	build.VMOVUPS(from, vector)
	return vector
}

// constant fills every 32-bit lane of a vector.
func (set isa) constant(bits uint32) reg.VecVirtual {
	general, scalar, vector := build.GP32(), build.XMM(), set.vector()
	build.MOVL(operand.U32(bits), general)
	build.VMOVD(general, scalar)
	build.VPBROADCASTD(scalar, vector)
	return vector
}
