package main

import (
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
)

// An operation sets result = a op b. It may be given a's register as result.
type operation func(b, a, result operand.Op)

// otherKernels emits the operations that gradients do not use. Memory bounds them, so AVX2 serves both sets.
func otherKernels() {
	for _, kernel := range []struct {
		name  string
		bytes int
		emit  operation
	}{
		{"minFloat32", 4, floatMin(build.VMINPS)},
		{"minFloat64", 8, floatMin(build.VMINPD)},
		{"maxFloat32", 4, floatMax(build.VMAXPS, build.VCMPPS)},
		{"maxFloat64", 8, floatMax(build.VMAXPD, build.VCMPPD)},
		{"multiplyFloat32", 4, unmasked(build.VMULPS)},
		{"multiplyFloat64", 8, unmasked(build.VMULPD)},
		{"addInt8", 1, unmasked(build.VPADDB)},
		{"addInt16", 2, unmasked(build.VPADDW)},
		{"addInt32", 4, unmasked(build.VPADDD)},
		{"addInt64", 8, unmasked(build.VPADDQ)},
		{"minInt8", 1, unmasked(build.VPMINSB)},
		{"minUint8", 1, unmasked(build.VPMINUB)},
		{"minInt16", 2, unmasked(build.VPMINSW)},
		{"minInt32", 4, unmasked(build.VPMINSD)},
		{"maxInt8", 1, unmasked(build.VPMAXSB)},
		{"maxUint8", 1, unmasked(build.VPMAXUB)},
		{"maxInt16", 2, unmasked(build.VPMAXSW)},
		{"maxInt32", 4, unmasked(build.VPMAXSD)},
		{"andBytes", 1, build.VPAND},
		{"orBytes", 1, build.VPOR},
		{"xorBytes", 1, build.VPXOR},
	} {
		streams := begin(avx2, kernel.name, binarySignature, kernel.bytes, kernel.bytes, kernel.bytes)
		loop(streams, avx2.bytes/kernel.bytes, func(at []operand.Mem) {
			a := avx2.load(at[1])
			kernel.emit(avx2.load(at[2]), a, a)
			build.VMOVUPS(a, at[0])
		})
	}
}

// floatMin asks both ways round. Given a NaN or two zeros, the instruction returns one fixed operand, so the
// union of the two answers' bits is a NaN if either operand is, and -0 if either zero is.
func floatMin(lesser instruction) operation {
	return func(b, a, result operand.Op) {
		swapped := avx2.vector()
		lesser(a, b, swapped)
		lesser(b, a, result)
		build.VPOR(swapped, result, result)
	}
}

// floatMax is like floatMin, but +0 needs the intersection of the bits, which would lose a NaN.
func floatMax(greater, compare instruction) operation {
	return func(b, a, result operand.Op) {
		swapped, isNaN := avx2.vector(), avx2.vector()
		compare(compareUnordered, a, b, isNaN)
		greater(a, b, swapped)
		greater(b, a, result)
		build.VPAND(swapped, result, result)
		build.VPOR(isNaN, result, result)
	}
}
