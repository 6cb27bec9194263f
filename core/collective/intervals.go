package collective

import "math/rand/v2"

// interval is a range of addresses that a pending call uses, and a node of an intervals tree.
// The call owns the node, so adding one allocates nothing.
type interval struct {
	start, end uintptr
	claim      *Claim
	written    bool

	weight      uint32
	left, right *interval
	// The highest end and the lowest claim number in this subtree, by which a search skips it.
	highestEnd uintptr
	oldest     uint64
}

// intervals is an interval tree: a treap in order of address, and then of age.
type intervals struct{ root *interval }

func (t *intervals) add(added *interval) {
	added.weight = rand.Uint32() //nolint:gosec // It only balances the tree.
	added.summarize()
	before, after := t.root.split(added)
	t.root = join(join(before, added), after)
}

func (t *intervals) remove(removed *interval) { t.root = t.root.without(removed) }

// olderOverlap finds a claim that shares a byte with the interval, and is older than the interval's own.
func (t *intervals) olderOverlap(with *interval) *Claim { return t.root.olderOverlap(with) }

func (n *interval) olderOverlap(with *interval) *Claim {
	if n == nil || n.highestEnd <= with.start || n.oldest >= with.claim.number {
		return nil
	}
	if n.start < with.end {
		// Of calls on the same memory this finds the youngest, which is the last to end.
		if found := n.right.olderOverlap(with); found != nil {
			return found
		}
		if with.start < n.end && n.claim.number < with.claim.number {
			return n.claim
		}
	}
	return n.left.olderOverlap(with)
}

func (n *interval) precedes(other *interval) bool {
	if n.start != other.start {
		return n.start < other.start
	}
	return n.claim.number < other.claim.number
}

func (n *interval) summarize() *interval {
	n.highestEnd = n.end
	n.oldest = n.claim.number
	for _, child := range [...]*interval{n.left, n.right} {
		if child != nil {
			n.highestEnd = max(n.highestEnd, child.highestEnd)
			n.oldest = min(n.oldest, child.oldest)
		}
	}
	return n
}

func (n *interval) split(at *interval) (before, after *interval) {
	switch {
	case n == nil:
		return nil, nil
	case n.precedes(at):
		n.right, after = n.right.split(at)
		return n.summarize(), after
	}
	before, n.left = n.left.split(at)
	return before, n.summarize()
}

func join(before, after *interval) *interval {
	switch {
	case before == nil:
		return after
	case after == nil:
		return before
	case before.weight > after.weight:
		before.right = join(before.right, after)
		return before.summarize()
	}
	after.left = join(before, after.left)
	return after.summarize()
}

func (n *interval) without(removed *interval) *interval {
	switch {
	case n == removed:
		return join(n.left, n.right)
	case n.precedes(removed):
		n.right = n.right.without(removed)
	default:
		n.left = n.left.without(removed)
	}
	return n.summarize()
}
