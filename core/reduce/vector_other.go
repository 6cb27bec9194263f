//go:build !amd64 && !arm64

package reduce

func vectorSets() []*kernelSet { return nil }
