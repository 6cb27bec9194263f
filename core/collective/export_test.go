package collective

import (
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/node"
)

// Holds reports whether the service keeps anything for a group.
func (s *Service) Holds(group uint64) bool { return s.groups[group] != nil }

// Exchanged counts the group's calls that went by an exchange, by the way of this member's data. It needs the lock.
func (g *Group) Exchanged() [3]int { return g.exchanged }

// Moving reports whether the data of some agreed call is on its way in frames. It needs the lock.
func (g *Group) Moving() bool { return len(g.running) > 0 }

// Loops lists the node's loops, and counts the group's transfers on those after the first. It needs the lock.
func (g *Group) Loops() (loops []*loop.Loop, shares int) {
	loops = append(loops, g.node.Loop)
	for _, other := range g.service.others {
		loops = append(loops, other.site.Loop)
		other.site.Loop.Do(func() {
			if own := other.lanes[g.id]; own != nil {
				shares += len(own.running)
			}
		})
	}
	return loops, shares
}

// Lent counts the chunks that links of the node's other loops hold for a call. It needs the lock.
func Lent(request *node.Request) (chunks int) {
	whole := request.Operation().(*operation).transfer
	for i := 0; whole != nil && i < len(whole.shares); i++ {
		share := whole.shares[i]
		share.lane.site.Loop.Do(func() {
			for _, way := range share.routes {
				if way.unsent > 0 { // or else its fence is counted too
					chunks += way.lent
				}
			}
		})
	}
	return chunks
}
