package tracker

import (
	"math"
	"slices"
	"time"
)

// hopBytes is the delay of one more reader on a path, as the bytes that a link carries in that time. A reader passes a
// block on only once it has all of it.
const hopBytes = 256 << 10

const mostFollowers = 4

// fanOut gives the number of followers for each reader with which the last of so many is done soonest. A second follower
// halves the rate of both, and a longer path only delays the start. So large fetches form a chain, and small ones a tree.
func fanOut(readers int, bytes int64) int {
	transfer := float64(max(bytes, hopBytes)) / hopBytes
	best, least := 1, float64(readers-1)+transfer
	for width := 2; width <= mostFollowers; width++ {
		depth := math.Log(float64(readers)) / math.Log(float64(width))
		if cost := depth + float64(width)*transfer; cost < least {
			best, least = width, cost
		}
	}
	return best
}

// position is a reader's place in the tree.
type position struct {
	depth int
	// locals counts its followers on its own host.
	locals int
}

// positionsOf also counts each host's followers on other hosts, which share its link whichever of its readers they follow.
func positionsOf(entries []*entry) (positions map[*entry]*position, leaving map[string]int) {
	positions, leaving = make(map[*entry]*position, len(entries)), map[string]int{}
	for _, e := range entries {
		positions[e] = new(position)
		leader := positions[e.leader]
		if leader == nil {
			continue
		}
		positions[e].depth = leader.depth + 1
		switch {
		case e.withdrawn: // It is slow or frozen, and takes little. So its followers get its place.
		case e.host == e.leader.host:
			leader.locals++
		default:
			leaving[e.leader.host]++
		}
	}
	return positions, leaving
}

func (e *entry) distance(other *entry) int {
	if e.host == other.host {
		return 0
	}
	return 1
}

// choose gives an earlier reader for e to follow, or nil. It prefers, in this order, one on its own host, one with room
// for a follower, one that wants the same pieces, and one near the servers.
func choose(entries []*entry, e *entry, now time.Time) (best *entry) {
	unlike, hosts := map[*entry]int{}, map[string]int{e.host: 1}
	for _, earlier := range entries[:slices.Index(entries, e)] {
		differences, useful := compare(e.Sample, earlier.Sample)
		if useful && earlier.Version == e.Version && earlier.isOffering(now) && e.reaches(earlier) {
			unlike[earlier] = differences
			hosts[earlier.host]++
		}
	}
	room := [2]int{fanOut(hosts[e.host], e.Bytes), fanOut(len(hosts), e.Bytes)}
	positions, leaving := positionsOf(entries)
	var bestRank []int
	for _, earlier := range entries {
		if differences, eligible := unlike[earlier]; eligible {
			at, distance := positions[earlier], e.distance(earlier)
			followers := [2]int{at.locals, leaving[earlier.host]}
			rank := []int{distance, max(followers[distance]+1-room[distance], 0), differences, at.depth}
			if best == nil || slices.Compare(rank, bestRank) < 0 {
				best, bestRank = earlier, rank
			}
		}
	}
	return best
}

// compare counts the samples that differ. The other reader is useful if it wants at least half of what this one does.
func compare(own, other [Samples]uint64) (unlike int, useful bool) {
	wanted, lacking := 0, 0
	for i, pieces := range own {
		if pieces != 0 {
			wanted++
		}
		if pieces != other[i] {
			unlike++
		}
		if pieces != 0 && pieces != other[i] {
			lacking++
		}
	}
	return unlike, 2*lacking <= wanted
}

// isOffering stops a second early, so that a follower has the time to get the pieces.
func (e *entry) isOffering(now time.Time) bool {
	return !e.withdrawn && e.Own.Address.IsValid() && (e.finished.IsZero() || now.Sub(e.finished) < Linger-time.Second)
}

// reaches sends other hosts only to the address that a reader's own connection came from. So a reader cannot have them dial
// a stranger, and one behind a tunnel or a NAT serves only its own host.
func (e *entry) reaches(leader *entry) bool {
	address := leader.Own.Address.Addr()
	if address == leader.from && !address.IsLoopback() {
		return true
	}
	return e.host == leader.host && (e.from == leader.from || address.IsLoopback() && leader.from.IsLoopback())
}
