package optim

import "github.com/klauspost/cpuid/v2"

var (
	avx2   = &assembly{8, sgdAVX2, momentumAVX2, adamAVX2, amsgradAVX2, adagradAVX2, mxnetAdagradAVX2}
	avx512 = &assembly{16, sgdAVX512, momentumAVX512, adamAVX512, amsgradAVX512, adagradAVX512, mxnetAdagradAVX512}
)

// vectorSets returns the sets that the CPU has and whose registers the operating system saves, fastest first.
func vectorSets() []*kernelSet {
	var sets []*kernelSet
	if cpuid.CPU.Supports(cpuid.AVX, cpuid.AVX2, cpuid.AVX512F) {
		sets = append(sets, avx512.set("avx512"))
	}
	if cpuid.CPU.Supports(cpuid.AVX, cpuid.AVX2) {
		sets = append(sets, avx2.set("avx2"))
	}
	return sets
}
