package schedule

import (
	"math/bits"
	"slices"
)

// shape joins hosts into a tree, for any root. All the trees of one shape use the same few links.
type shape interface {
	// parent is None for the root.
	parent(root, host int) int
	children(root, host int) []int
	// depth is the most hops to a root.
	depth() int
	// degree is how many others a host talks to, at most.
	degree() int
}

// ring is a chain that starts after the root and ends at it. A host sends to one neighbor, so no flows collide.
type ring struct{ hosts int }

func (r ring) depth() int { return r.hosts - 1 }

func (r ring) degree() int { return min(2, r.hosts-1) }

func (r ring) parent(root, host int) int {
	if host == root {
		return None
	}
	return (host + 1) % r.hosts
}

func (r ring) children(root, host int) []int {
	if before := (host + r.hosts - 1) % r.hosts; before != root {
		return []int{before}
	}
	return nil
}

// binary is one fixed binary tree, held up by the root.
type binary struct{ hosts int }

func (b binary) depth() int { return 2 * (bits.Len(uint(b.hosts)) - 1) }

func (b binary) degree() int { return 3 }

func (b binary) parent(root, host int) int {
	below := None
	for ; root > host; root = (root - 1) / 2 {
		below = root
	}
	if root == host {
		return below
	}
	return (host - 1) / 2
}

func (b binary) children(root, host int) []int {
	parent := b.parent(root, host)
	return slices.DeleteFunc([]int{(host - 1) / 2, 2*host + 1, 2*host + 2}, func(neighbor int) bool {
		return neighbor == host || neighbor == parent || neighbor >= b.hosts
	})
}

// span is a run of consecutive numbers.
type span struct{ start, size int }

// part is one of some nearly equal parts.
func (s span) part(index, parts int) span {
	first := s.size * index / parts
	return span{s.start + first, s.size*(index+1)/parts - first}
}

// partWith is the part that has a number.
func (s span) partWith(number, parts int) span {
	return s.part(((number-s.start+1)*parts-1)/s.size, parts)
}

// at wraps round, so that a larger part's last host has a partner in a smaller one.
func (s span) at(index int) int { return s.start + index%s.size }

// butterfly is recursive doubling with any radix, for any number of hosts. The hosts are cut into parts, those into
// parts again, and so on. From the smallest parts up, each host hears from one host of every sibling part. After that
// round all the hosts of the enclosing part know the same. As a shape, a root's tree is the paths by which it hears.
type butterfly struct {
	hosts   int
	radices []int // from the largest parts down
}

func (b butterfly) depth() int { return len(b.radices) }

// degree is how many hosts each hears from, at most.
func (b butterfly) degree() (hosts int) {
	for _, radix := range b.radices {
		hosts += radix - 1
	}
	return hosts
}

// even reports whether sibling parts are all of one size, so that every host has the same load.
func (b butterfly) even() bool {
	product := 1
	for _, radix := range b.radices {
		product *= radix
	}
	return product == b.hosts
}

// rounds names hosts, not members.
func (b butterfly) rounds(host int) (rounds []Round) {
	whole := span{0, b.hosts}
	for _, radix := range b.radices {
		parts := min(radix, whole.size)
		own := whole.partWith(host, parts)
		var round Round
		for i := range parts {
			part := whole.part(i, parts)
			round.From = append(round.From, part.at(host-own.start))
			for index := host - own.start; part != own && index < part.size; index += own.size {
				round.To = append(round.To, part.start+index)
			}
		}
		if parts > 1 {
			rounds = append(rounds, round)
		}
		whole = own
	}
	slices.Reverse(rounds)
	return rounds
}

// descend follows the tree down to a host. It returns its parent, and the part that it speaks for at a level.
func (b butterfly) descend(root, host int) (parent int, whole span, level int) {
	parent, whole = None, span{0, b.hosts}
	for speaker := root; speaker != host; level++ {
		parts := min(b.radices[level], whole.size)
		index := speaker - whole.partWith(speaker, parts).start
		whole = whole.partWith(host, parts)
		parent, speaker = speaker, whole.at(index)
	}
	return parent, whole, level
}

func (b butterfly) parent(root, host int) int {
	parent, _, _ := b.descend(root, host)
	return parent
}

// children has the smallest parts' first. So with host 0 as the root, the tree folds exactly as the rounds do.
func (b butterfly) children(root, host int) (children []int) {
	_, whole, level := b.descend(root, host)
	for _, radix := range b.radices[level:] {
		parts := min(radix, whole.size)
		own := whole.partWith(host, parts)
		for i := parts - 1; i >= 0; i-- {
			if part := whole.part(i, parts); part != own {
				children = append(children, part.at(host-own.start))
			}
		}
		whole = own
	}
	slices.Reverse(children)
	return children
}
