package buffer

import "github.com/klauspost/cpuid/v2"

// The stripes are tested on every CPU that can run them, whichever copy it would choose.
func init() {
	copiesInStripes = cpuid.CPU.Supports(cpuid.AVX)
	readersClaim = copiesInStripes
}
