package buffer

import "github.com/klauspost/cpuid/v2"

// vectorBytes is the size of an AVX register, and so of the shortest row that assembly copies.
const vectorBytes = 32

var hasAVX = cpuid.CPU.Supports(cpuid.AVX)

//go:noescape
func gatherAVX(block []byte, starts []*byte, rowBytes int)

//go:noescape
func scatterAVX(block []byte, starts []*byte, rowBytes int)

func gatherVectors(block []byte, starts []*byte, rowBytes int) (done bool) {
	if done = hasAVX && rowBytes >= vectorBytes; done {
		gatherAVX(block, starts, rowBytes)
	}
	return done
}

func scatterVectors(starts []*byte, block []byte, rowBytes int) (done bool) {
	if done = hasAVX && rowBytes >= vectorBytes; done {
		scatterAVX(block, starts, rowBytes)
	}
	return done
}
