//go:build !amd64 && !arm64

package optim

func vectorSets() []*kernelSet { return nil }
