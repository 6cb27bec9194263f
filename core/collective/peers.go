package collective

import (
	"math"
	"slices"

	"github.com/gradwire/gradwire/core/collective/schedule"
	"github.com/gradwire/gradwire/core/node"
)

// peers places one node in its group's schedules. It never changes, since a group's nodes do not move.
type peers struct {
	*schedule.Topology
	// nodes has the ID of each of the schedule's nodes: the members, then the dedicated servers. self is this one's place there.
	nodes []int
	self  int
	// loops is the fewest that any of them runs.
	loops int

	// A member also has its rounds of agreement. All their inputs are in one list, which sources indexes by member.
	rounds  []round
	inputs  []input
	sources map[int]int
}

// round is a schedule.Round whose inputs are those from first up to end.
type round struct {
	to         []int
	first, end int
	// own is the input by which this member enters the round. It is merged with the others unless they include it.
	own      int
	replaced bool
}

// input is what a round takes from one member.
type input struct {
	member, round int
	// relayed says that the member speaks for others too.
	relayed bool
}

func newPeers(local *node.Node, members []int, servers int) *peers {
	p := &peers{loops: math.MaxInt, nodes: slices.Clone(members)}
	contacts := local.Roster.Contacts
	for server := local.Roster.Workers; server < local.Roster.Workers+servers; server++ {
		p.nodes = append(p.nodes, server)
	}
	hosts, shared := make([]string, len(p.nodes)), true
	for i, id := range p.nodes {
		hosts[i] = contacts[id].HostID
		p.loops = min(p.loops, contacts[id].Loops)
		shared = shared && (i >= len(members) || contacts[id].Unix != "")
	}
	p.Topology = schedule.NewTopology(hosts[:len(members)], hosts[len(members):], shared)
	p.self = slices.Index(p.nodes, local.ID)
	if p.self < len(members) {
		p.listRounds()
	}
	return p
}

func (p *peers) listRounds() {
	p.sources = map[int]int{}
	for index, planned := range p.Rounds(p.self) {
		made, from := round{to: planned.To, first: len(p.inputs)}, planned.From
		if made.replaced = !slices.Contains(from, p.self); made.replaced {
			from = append([]int{p.self}, from...)
		}
		for _, member := range from {
			if member == p.self {
				made.own = len(p.inputs)
			} else {
				p.sources[member] = len(p.inputs)
			}
			p.inputs = append(p.inputs, input{member, index, member != p.self && !p.SendsOwn(member, p.self)})
		}
		made.end = len(p.inputs)
		p.rounds = append(p.rounds, made)
	}
}

// inputFrom is the input that takes a member's offers, if there is one.
func (p *peers) inputFrom(member int) (index int, found bool) {
	if p.Direct() {
		return member, member != p.self
	}
	index, found = p.sources[member]
	return index, found
}

// roundTo is the round in which this member sends to another, or -1.
func (p *peers) roundTo(member int) int {
	return slices.IndexFunc(p.rounds, func(r round) bool { return slices.Contains(r.to, member) })
}
