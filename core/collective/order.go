package collective

import (
	"cmp"
	"fmt"
	"slices"
	"unsafe"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
)

// Two calls conflict if they share memory and at least one writes it. A collective is not offered until every earlier
// one that it conflicts with has ended, and neither are later calls of its name, since those match by order.
//
// Waiting is safe if the members make the calls in one order, which holds for calls of one name. For calls of two
// names it is checked against the members' offers. Messages have no common order, so their conflicts are refused.

// Claim is the memory that a pending call uses.
type Claim struct {
	number uint64 // in call order
	// Exactly one is set: the collective or message that has the claim, or the key of the push or pull that has it.
	call *Call
	key  fmt.Stringer
	// operation is nil for a call that cannot be ordered.
	operation *operation
	// usage is nil unless the intervals are in it.
	usage     *usage
	intervals []interval
	first     [2]interval // Most calls need no more, and so allocate nothing.
	waiters   []*operation
}

// usage is a set of claims. Readers do not conflict, so they are kept apart and never searched for each other.
type usage struct{ read, written intervals }

func (u *usage) isEmpty() bool { return u.read.root == nil && u.written.root == nil }

func (u *usage) treeFor(used *interval) *intervals {
	if used.written {
		return &u.written
	}
	return &u.read
}

func (u *usage) add(claim *Claim) {
	claim.usage = u
	for i := range claim.intervals {
		u.treeFor(&claim.intervals[i]).add(&claim.intervals[i])
	}
}

// conflict finds an earlier claim that conflicts with this one.
func (u *usage) conflict(claim *Claim) *Claim {
	for i := range claim.intervals {
		used := &claim.intervals[i]
		if earlier := u.written.olderOverlap(used); earlier != nil {
			return earlier
		}
		if !used.written {
			continue
		}
		if earlier := u.read.olderOverlap(used); earlier != nil {
			return earlier
		}
	}
	return nil
}

// describe fills in a claim for a call, which must outlive it.
func (g *Group) describe(claim *Claim, call *Call) {
	g.claims++
	claim.number = g.claims
	claim.call = call
	claim.intervals = claim.first[:0]
	inPlace := len(call.Inputs) == 1 && len(call.Outputs) == 1 && tensor.Same(call.Inputs[0].Data, call.Outputs[0].Data)
	// The root of a broadcast in place only reads.
	if !inPlace || call.Kind != Broadcast {
		claim.cover(call.Outputs, true)
	}
	if !inPlace || call.Kind == Broadcast {
		claim.cover(call.Inputs, false)
	}
}

// cover merges the tensors that touch. No two intervals of a claim then have the same place in a tree.
func (c *Claim) cover(tensors []tensor.Tensor, written bool) {
	base, sorted := len(c.intervals), true
	for i := range tensors {
		data := tensors[i].Data
		if len(data) == 0 {
			continue
		}
		start := uintptr(unsafe.Pointer(&data[0]))
		if last := len(c.intervals) - 1; last >= base && c.intervals[last].end == start {
			c.intervals[last].end += uintptr(len(data))
			continue
		}
		sorted = sorted && (len(c.intervals) == base || c.intervals[len(c.intervals)-1].start < start)
		c.intervals = append(c.intervals, interval{start: start, end: start + uintptr(len(data)), claim: c, written: written})
	}
	if !sorted {
		added := c.intervals[base:]
		slices.SortFunc(added, func(a, b interval) int { return cmp.Or(cmp.Compare(a.start, b.start), cmp.Compare(b.end, a.end)) })
		c.intervals = c.intervals[:base+len(slices.CompactFunc(added, func(a, b interval) bool { return a.start == b.start }))]
	}
}

// Release lets the calls that wait for this one's memory go on. It needs the lock, and may be called again.
func (c *Claim) Release() {
	if c.usage == nil {
		return
	}
	for i := range c.intervals {
		c.usage.treeFor(&c.intervals[i]).remove(&c.intervals[i])
	}
	c.usage = nil
	for _, waiter := range c.waiters {
		// The caller may be in the middle of a match.
		waiter.group.node.Loop.Defer(waiter.resume)
	}
	c.waiters = nil
}

// Reserve claims the memory of a call that does not go through the group, until the caller releases the claim.
// It refuses a bad call, and one that conflicts with a pending one.
func (g *Group) Reserve(call *Call, claim *Claim) error {
	if err := g.check(call); err != nil {
		return err
	}
	g.describe(claim, call)
	if earlier := cmp.Or(g.ordered.conflict(claim), g.unordered.conflict(claim)); earlier != nil {
		return errConflict(claim, earlier)
	}
	g.unordered.add(claim)
	return nil
}

func errConflict(later, earlier *Claim) error {
	return status.Errorf(status.Argument, "%v shares memory with an earlier %v that is still pending, and one of them writes it; "+
		"wait for the earlier call first, or pass a copy", later, earlier)
}

// resume ends the wait that held the operation back, and offers it unless it must wait for another call.
func (o *operation) resume() {
	if o.group.abandoned {
		return
	}
	o.blocker = nil
	o.barrierIsDue = true
	o.group.offerReady(o.call.Name)
}

// offerReady offers the calls of one name, in order, up to the first that must wait.
func (g *Group) offerReady(name string) {
	for !g.abandoned {
		// A match may delete the matcher, so each turn looks it up again.
		queues := g.matchers[name]
		next := queues.firstUnoffered()
		if next == nil || next.mustWait(queues) {
			return
		}
		next.offer(queues)
	}
}

func (o *operation) mustWait(queues *matcher) bool {
	if o.call.Kind == barrier {
		return !o.barrierIsDue
	}
	if o.blocker != nil {
		return true
	}
	o.blocker = o.group.ordered.conflict(o.claim)
	if o.blocker == nil {
		return false
	}
	o.blocker.waiters = append(o.blocker.waiters, o)
	for input := range queues.offers {
		o.checkOrder(queues, input)
	}
	return true
}

// waitsForOtherName reports whether the call is held behind one of another name, which is not agreed yet.
func (o *operation) waitsForOtherName() bool {
	return o.blocker != nil && o.blocker.call.Name != o.call.Name && !o.blocker.operation.matched
}

// checkOrder fails the group if an input's member has offered this waiting call before the one that it waits for.
// That member may in turn be waiting for this call, and then neither would ever end.
func (o *operation) checkOrder(queues *matcher, input int) {
	g := o.group
	from := g.peers.inputs[input]
	if !o.waitsForOtherName() || from.relayed || from.member == g.customer.Rank {
		return
	}
	theirs, _ := queues.offerAt(g.peers, input, queues.offered)
	if theirs == nil {
		return
	}
	earlier := o.blocker.operation
	earlierMatcher := g.matchers[earlier.call.Name]
	if first, arrived := earlierMatcher.offerAt(g.peers, input, earlierMatcher.position(earlier)); arrived && (first == nil || first.ticket < theirs.ticket) {
		return
	}
	g.failOrder(&o.call, &earlier.call, g.customer.Rank, from.member)
}

// checkHolder does the same for a member that this one does not hear from, on the word of an answer about this call.
// An old answer might be about the calls before, so it counts only if both members had agreed on the same calls.
func (o *operation) checkHolder(heard *blame) {
	g := o.group
	queues := g.matchers[heard.behind]
	if heard.holder < 0 || heard.agreed != g.agreedSum || queues == nil || queues.offered > 0 {
		return
	}
	if later := queues.firstUnoffered(); later != nil && later.claim != nil && o.claim != nil && later.claim.number > o.claim.number {
		g.failOrder(&o.call, &later.call, heard.holder, g.customer.Rank)
	}
}

func (g *Group) failOrder(later, earlier *Call, holder, other int) {
	members := g.customer.Members
	g.customer.Fail(status.Errorf(status.Mismatch, "%v must follow %v on rank %d, where they share memory, but rank %d began it first; "+
		"make them in one order on every worker, or wait for one before starting the other", later, earlier, members[holder], members[other]))
}
