//go:build !amd64

package reduce

func vectorSets() []*kernelSet { return nil }
