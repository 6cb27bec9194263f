//go:build !amd64

package optim

func vectorSets() []*kernelSet { return nil }
