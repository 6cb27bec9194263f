package optim

//go:generate go run -C ../../core/generate . -pkg optim -out ../../kvstore/optim/kernels_amd64.s -stubs ../../kvstore/optim/kernels_amd64.go
//go:generate go run -C ../../core/generate ./neon -pkg optim -out ../../kvstore/optim/kernels_arm64

// A kernelSet holds the fused float32 kernels of one instruction set. Each does as many whole vectors as fit and
// returns the count of elements done. Portable code does the rest, with the same operations in the same order.
type kernelSet struct {
	name string
	sgd  func(chunk[float32], sgdStep[float32]) int
	adam func(chunk[float32], adamStep[float32]) int
	// mxnetAdagrad takes no weight decay.
	adagrad, mxnetAdagrad func(chunk[float32], adagradStep[float32]) int
}

var portable = &kernelSet{
	name:         "portable",
	sgd:          func(chunk[float32], sgdStep[float32]) int { return 0 },
	adam:         func(chunk[float32], adamStep[float32]) int { return 0 },
	adagrad:      noKernel[float32],
	mxnetAdagrad: noKernel[float32],
}

var (
	// kernelSets are those that this CPU can run, fastest first.
	kernelSets = append(vectorSets(), portable)
	best       = kernelSets[0]
)
