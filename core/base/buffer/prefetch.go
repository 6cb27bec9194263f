//go:build amd64 || arm64

package buffer

import "unsafe"

// Prefetch asks for the cache line at an address, and does not wait for it. Go has no such intrinsic, and
// a plain load would hold up the instructions behind it.
//
//go:noescape
func Prefetch(address unsafe.Pointer)
