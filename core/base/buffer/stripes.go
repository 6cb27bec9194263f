package buffer

// One core reads distant memory, or another core's cache, only as fast as it has lines on their way, and its
// prefetcher keeps few in flight for each run of addresses. So large buffers are walked as several stripes at once.
const (
	// Stripes is their number. With twice as many, a source's and a destination's lines overflow a set of L1.
	Stripes = 4
	// StepBytes is how much of one stripe is done before the next has its turn.
	StepBytes = 128

	minStripeBytes = 4 << 10
	// Addresses that are a multiple of 4 KiB apart share a set of L1. An odd multiple of this keeps the stripes in different ones.
	skewBytes = 4 << 10 / Stripes
)

// StripeBytes is the length of each stripe of a buffer, or 0 if it is too short to gain. The caller does what is left.
func StripeBytes(bytes int) int {
	if bytes < Stripes*minStripeBytes {
		return 0
	}
	return ((bytes/Stripes/skewBytes - 1) | 1) * skewBytes
}
