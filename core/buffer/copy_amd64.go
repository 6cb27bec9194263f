package buffer

import (
	"unsafe"

	"github.com/klauspost/cpuid/v2"
)

const lineBytes = 64

// Go copies with REP MOVS, which on AMD's cores is one run of addresses. On Intel's it can also skip reading the
// destination, and stripes have not been measured against that.
var copiesInStripes = cpuid.CPU.VendorID == cpuid.AMD && cpuid.CPU.Supports(cpuid.AVX)

//go:noescape
func copyStripes(to, from *byte, stripeBytes int)

// Copy copies all of from, which must not overlap to. It is for data that this core may not have in its cache.
func Copy(to, from []byte) {
	to = to[:len(from)]
	if stripe := StripeBytes(len(from)); stripe > 0 && copiesInStripes {
		copyStripes(&to[0], &from[0], stripe)
		to, from = to[Stripes*stripe:], from[Stripes*stripe:]
	}
	copy(to, from)
}

//go:noescape
func streamLines(to, from *byte, lines int)

// Stream copies all of from, with stores that bypass the caches and so need not first read what they overwrite.
func Stream(to, from []byte) {
	head := min(len(from), int(-uintptr(unsafe.Pointer(unsafe.SliceData(to)))%lineBytes))
	tail := head + (len(from)-head)&^(lineBytes-1)
	copy(to[tail:len(from)], from[tail:])
	if copy(to, from[:head]); tail > head {
		streamLines(&to[head], &from[head], (tail-head)/lineBytes)
	}
}
