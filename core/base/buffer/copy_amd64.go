package buffer

import "github.com/klauspost/cpuid/v2"

// Go copies with REP MOVS, which on AMD's cores is one run of addresses. On Intel's it can also skip reading the
// destination, and stripes have not been measured against that.
var copiesInStripes = cpuid.CPU.VendorID == cpuid.AMD && cpuid.CPU.Supports(cpuid.AVX)

// On AMD's cores, a line that one core has written and another has only read costs about four times as much to write
// again as one that the other has written too. The first has two holders, and the second has just moved.
var readersClaim = cpuid.CPU.VendorID == cpuid.AMD && cpuid.CPU.Supports(cpuid.AVX)

// ReadersClaim reports whether Claim does anything on this CPU.
func ReadersClaim() bool { return readersClaim }

//go:noescape
func takeStripes(to, from *byte, stripeBytes int)

//go:noescape
func claimLines(data *byte, bytes int)

// Claim is for the only reader of memory that another core will write again. It may store each byte back unchanged.
func Claim(data []byte) {
	if readersClaim && len(data) > 0 {
		claimLines(&data[0], len(data))
	}
}

// Take is Copy and Claim of from, in one pass.
func Take(to, from []byte) {
	to = to[:len(from)]
	if stripe := StripeBytes(len(from)); stripe > 0 && readersClaim {
		takeStripes(&to[0], &from[0], stripe)
		to, from = to[Stripes*stripe:], from[Stripes*stripe:]
	}
	Claim(from)
	copy(to, from)
}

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
