// Command generate writes the AVX2 and AVX-512 kernels of the package that -pkg names. Run it with
// "go generate ./core/reduce ./kvstore/optim ./kvstore/compress".
//
// It is a module of its own so that the library does not depend on avo.
package main

import (
	"flag"
	"log"

	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
)

type instruction func(...operand.Op)

func main() {
	flag.Parse()
	switch name := flag.Lookup("pkg").Value.String(); name {
	case "reduce":
		reduceKernels()
	case "optim":
		optimKernels()
	case "compress":
		compressKernels()
	default:
		log.Fatalf("-pkg must be reduce, optim or compress, not %q", name)
	}
	build.Generate()
}

func reduceKernels() {
	for _, set := range []isa{avx2, avx512} {
		for _, format := range floatFormats {
			pairKernel(set, format, "add", false)
			pairKernel(set, format, "average", true)
			stripesKernel(set, format, "addStripes", false)
			stripesKernel(set, format, "averageStripes", true)
			foldKernel(set, format, "sum", false)
			foldKernel(set, format, "mean", true)
		}
		conversionKernels(set, float16Format)
		conversionKernels(set, bfloat16Format)
		rowKernels(set)
	}
	otherKernels()
}

func optimKernels() {
	for _, set := range []isa{avx2, avx512} {
		sgdKernel(set, "sgd")
		sgdKernel(set, "momentum", "buffer")
		adagradKernel(set)
		mxnetAdagradKernel(set)
		adamKernel(set, "adam", "means", "squares")
		adamKernel(set, "amsgrad", "means", "squares", "peaks")
	}
}
