package scheduler

import (
	"cmp"
	"slices"
)

// site is a node that may be given copies.
type site struct {
	node, loops int
	// Sites of one machine fail together, and those of one host within it all the more.
	machine, host string
}

// closeness is what it costs to keep two copies of a partition on these sites.
func (s *site) closeness(other *site) (cost int) {
	if s.machine == other.machine {
		cost += MaxReplicas
	}
	if s.host == other.host {
		cost++
	}
	return cost
}

// planner decides where each partition's copies should be. It starts from where they are, and moves few.
// Its aims, in order: copies of a partition lie far apart, sites have equally many, and the partitions of one primary
// have their backups on many sites, so that its loss adds little to each.
type planner struct {
	sites []site
	// Sites are named by their index. Each set starts with the partition's primary.
	sets [][]int // by partition
	held [][]int // by site: its partitions
}

func newPlanner(sites []site, partitions int) *planner {
	return &planner{sites: sites, sets: make([][]int, partitions), held: make([][]int, len(sites))}
}

// firstPlan gives each site an equal run of primaries.
func firstPlan(sites []site, replicas, partitions int) [][]int {
	p := newPlanner(sites, partitions)
	for partition := range partitions {
		p.add(partition, partition/(partitions/len(sites)))
	}
	p.topUp(min(replicas, len(sites)))
	for p.evenCopies(false) {
	}
	return p.nodes()
}

// plan returns the nodes that should hold each partition, its primary first. wanted is an earlier plan, and current
// has the nodes that hold each partition now. There must be a site.
func plan(sites []site, replicas int, wanted, current [][]int) [][]int {
	p := newPlanner(sites, len(wanted))
	indexOf := map[int]int{}
	for index := range sites {
		indexOf[sites[index].node] = index
	}
	copies := min(replicas, len(sites))
	for partition := range p.sets {
		for _, node := range slices.Concat(wanted[partition], current[partition]) {
			if index, stays := indexOf[node]; stays && len(p.sets[partition]) < copies && !slices.Contains(p.sets[partition], index) {
				p.add(partition, index)
			}
		}
	}
	p.topUp(copies)
	p.separate()
	for p.evenCopies(true) {
	}
	for partition, set := range p.sets {
		if index, stays := indexOf[current[partition][0]]; stays && slices.Contains(set, index) {
			p.lead(partition, index)
		}
	}
	p.evenPrimaries()
	return p.nodes()
}

// nodes ends the planner's use.
func (p *planner) nodes() [][]int {
	for _, set := range p.sets {
		for i, index := range set {
			set[i] = p.sites[index].node
		}
	}
	return p.sets
}

func (p *planner) add(partition, site int) {
	p.sets[partition] = append(p.sets[partition], site)
	p.held[site] = append(p.held[site], partition)
}

func (p *planner) move(partition, from, to int) {
	set := p.sets[partition]
	set[slices.Index(set, from)] = to
	p.held[from] = slices.DeleteFunc(p.held[from], func(other int) bool { return other == partition })
	p.held[to] = append(p.held[to], partition)
}

func (p *planner) lead(partition, site int) {
	set := p.sets[partition]
	at := slices.Index(set, site)
	set[0], set[at] = set[at], set[0]
}

// crowding is how close a site is to the partition's copies, apart from the one on except.
func (p *planner) crowding(partition, site, except int) (cost int) {
	for _, other := range p.sets[partition] {
		if other != except {
			cost += p.sites[site].closeness(&p.sites[other])
		}
	}
	return cost
}

// topUp gives every partition its copies. Primaries take turns, or the last would find only full sites.
func (p *planner) topUp(copies int) {
	var short []int
	turns, seen := make([]int, len(p.sets)), map[int]int{}
	for partition, set := range p.sets {
		if len(set) < copies {
			short = append(short, partition)
		}
		if len(set) < copies && len(set) > 0 {
			turns[partition] = seen[set[0]]
			seen[set[0]]++
		}
	}
	slices.SortStableFunc(short, func(a, b int) int { return cmp.Compare(turns[a], turns[b]) })
	for _, partition := range short {
		for len(p.sets[partition]) < copies {
			p.add(partition, p.bestSite(partition, -1))
		}
	}
}

// bestSite is where a further copy should go, in place of the one on except. It is negative if every site has one.
func (p *planner) bestSite(partition, except int) int {
	set, first := p.sets[partition], 0
	backs := make([]int32, len(p.sites)) // how many partitions of the same primary each site has
	if len(set) > 0 {
		first = set[0]
		for _, other := range p.held[first] {
			if p.sets[other][0] == first {
				for _, site := range p.sets[other] {
					backs[site]++
				}
			}
		}
	}
	best, least := -1, [3]int{}
	for offset := range p.sites {
		site := (first + offset) % len(p.sites)
		cost := [3]int{0, len(p.held[site]), int(backs[site])}
		if best >= 0 && slices.Compare(cost[:], least[:]) >= 0 || slices.Contains(set, site) {
			continue
		}
		if cost[0] = p.crowding(partition, site, except); best < 0 || slices.Compare(cost[:], least[:]) < 0 {
			best, least = site, cost
		}
	}
	return best
}

// separate moves the copies that are closer together than they need be, as after a new host has joined.
func (p *planner) separate() {
	for partition, set := range p.sets {
		for moved := true; moved; {
			moved = false
			for _, from := range slices.Backward(set) {
				cost := p.crowding(partition, from, from)
				if cost == 0 {
					continue
				}
				if to := p.bestSite(partition, from); to >= 0 && p.crowding(partition, to, from) < cost {
					p.move(partition, from, to)
					moved = true
				}
			}
		}
	}
}

func (p *planner) sitesBy(load func(site int) int) []int {
	order := make([]int, len(p.sites))
	for site := range order {
		order[site] = site
	}
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(load(a), load(b)) })
	return order
}

// evenCopies moves one copy to a site that has at least two fewer, and reports whether it found one.
func (p *planner) evenCopies(primariesToo bool) bool {
	order := p.sitesBy(func(site int) int { return len(p.held[site]) })
	for _, to := range order {
		for _, from := range slices.Backward(order) {
			if len(p.held[from]) < len(p.held[to])+2 {
				break
			}
			if partition := p.bestToMove(from, to, primariesToo); partition >= 0 {
				p.move(partition, from, to)
				return true
			}
		}
	}
	return false
}

// bestToMove prefers a partition whose other copies are on sites with which the receiver shares few. It may be negative.
func (p *planner) bestToMove(from, to int, primariesToo bool) int {
	shared := map[int]int{}
	for _, partition := range p.held[to] {
		for _, site := range p.sets[partition] {
			shared[site]++
		}
	}
	best, least := -1, 0
	for _, partition := range p.held[from] {
		if set := p.sets[partition]; set[0] == from && !primariesToo || slices.Contains(set, to) ||
			p.crowding(partition, to, from) > p.crowding(partition, from, from) {
			continue
		}
		cost := 0
		for _, site := range p.sets[partition] {
			cost += shared[site]
		}
		if best < 0 || cost < least {
			best, least = partition, cost
		}
	}
	return best
}

// evenPrimaries changes which copy leads, until no site can pass a primary on to one that has at least two fewer.
func (p *planner) evenPrimaries() {
	leads := make([]int, len(p.sites))
	for _, set := range p.sets {
		leads[set[0]]++
	}
	for passed := true; passed; {
		order := p.sitesBy(func(site int) int { return -leads[site] })
		fewest := leads[order[len(order)-1]]
		passed = slices.ContainsFunc(order, func(site int) bool { return leads[site] >= fewest+2 && p.passPrimary(site, leads) })
	}
}

// passPrimary finds the shortest chain of sites, each of which hands one primary to the next, that ends at a light one.
func (p *planner) passPrimary(from int, leads []int) bool {
	takes := map[int]int{from: -1} // the partition by which each site was reached
	for queue := []int{from}; len(queue) > 0; queue = queue[1:] {
		if site := queue[0]; leads[site]+2 <= leads[from] {
			leads[from]--
			leads[site]++
			for site != from {
				giver := p.sets[takes[site]][0]
				p.lead(takes[site], site)
				site = giver
			}
			return true
		}
		reached := len(queue)
		for _, partition := range p.held[queue[0]] {
			for _, site := range p.sets[partition] {
				if _, seen := takes[site]; !seen && p.sets[partition][0] == queue[0] {
					takes[site] = partition
					queue = append(queue, site)
				}
			}
		}
		slices.SortStableFunc(queue[reached:], func(a, b int) int { return cmp.Compare(leads[a], leads[b]) })
	}
	return false
}
