package collective

import (
	"fmt"

	"github.com/gradwire/gradwire/core/base/tensor"
)

// ReserveForKey claims the memory of a push or a pull, until the caller releases the claim. Such a call has no common
// order with other keys' calls or with collectives, so it is refused if it would read what a pending call writes, or
// write what one reads. A key's own pull may follow its push, since each chunk is sent before its answer can come.
func (g *Group) ReserveForKey(claim *Claim, key fmt.Stringer, inputs, outputs []tensor.Tensor) error {
	g.claims++
	claim.number = g.claims
	claim.key = key
	claim.intervals = claim.first[:0]
	claim.cover(inputs, false)
	claim.cover(outputs, true)
	for i := range claim.intervals {
		used := &claim.intervals[i]
		for _, pending := range [...]*usage{&g.ordered, &g.unordered} {
			var earlier *Claim
			if !used.written {
				earlier = pending.written.olderOverlap(used)
			} else if earlier = pending.read.olderOverlap(used); earlier == nil && pending == &g.ordered {
				earlier = pending.written.olderOverlap(used)
			}
			if earlier != nil && (earlier.key != key || !used.written) {
				return errConflict(claim, earlier)
			}
		}
	}
	g.unordered.add(claim)
	return nil
}

// String names the call that has the claim.
func (c *Claim) String() string {
	if c.key != nil {
		return "call on " + c.key.String()
	}
	return c.call.String()
}
