// Command generate writes package reduce's AVX2 and AVX-512 kernels. Run it with "go generate ./core/reduce".
//
// It is a module of its own so that the library does not depend on avo.
package main

import (
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
)

type instruction func(...operand.Op)

func main() {
	for _, set := range []isa{avx2, avx512} {
		for _, format := range floatFormats {
			pairKernel(set, format, "add", false)
			pairKernel(set, format, "average", true)
			foldKernel(set, format, "sum", false)
			foldKernel(set, format, "mean", true)
		}
		conversionKernels(set, float16Format)
		conversionKernels(set, bfloat16Format)
	}
	otherKernels()
	build.Generate()
}
