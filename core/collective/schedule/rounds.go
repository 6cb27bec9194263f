package schedule

import "slices"

// Round is a step of agreement. A member sends what it knows To some others. It then waits for what the members in From
// know, and merges that in order. If it is not among them itself, what they know includes its own part.
type Round struct{ To, From []int }

// Rounds leaves every member knowing every member's offer, merged in the same way. No member sends to another twice.
//
// Within a host, offers climb to the leader of each block, and along the leaders to the last. Those of all hosts
// then run the butterfly, and the outcome goes back down.
func (t *Topology) Rounds(self int) []Round {
	if t.direct {
		all := t.members()
		return []Round{{To: slices.Delete(slices.Clone(all), self, self+1), From: all}}
	}
	at := t.places[self]
	own := t.hosts[at.host]
	if at.index > 0 {
		leader := []int{own.leader(at.block, 0)}
		return []Round{{To: leader, From: leader}}
	}
	below := slices.Clone(own[at.block])
	if at.block > 0 {
		below = slices.Insert(below, 0, own.leader(at.block-1, 0))
	}
	var rounds []Round
	if at.block < len(own)-1 {
		next := []int{own.leader(at.block+1, 0)}
		rounds = []Round{{To: next, From: next}}
	} else {
		rounds = t.roundsBetweenHosts(at.host)
	}
	if len(below) == 1 {
		return rounds
	}
	others := slices.DeleteFunc(slices.Clone(below), func(member int) bool { return member == self })
	return slices.Concat([]Round{{From: below}}, rounds, []Round{{To: others, From: []int{self}}})
}

func (t *Topology) roundsBetweenHosts(host int) []Round {
	rounds := t.butterfly.rounds(host)
	for _, round := range rounds {
		for _, hosts := range [][]int{round.To, round.From} {
			for i, other := range hosts {
				hosts[i] = t.hosts[other].leader(len(t.hosts[other])-1, 0)
			}
		}
	}
	return rounds
}

// SendsOwn reports whether what one member sends to another in the rounds is its own offer, merged with no other.
func (t *Topology) SendsOwn(from, to int) bool {
	if t.direct {
		return true
	}
	first := t.Rounds(from)[0]
	return slices.Contains(first.To, to)
}

func (t *Topology) members() []int {
	all := make([]int, len(t.places))
	for member := range all {
		all[member] = member
	}
	return all
}
