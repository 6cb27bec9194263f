package scheduler

import (
	"cmp"
	"slices"
)

// MaxReplicas bounds the copies of a partition.
const MaxReplicas = 5

// MinPartitions is the least number of partitions that each of a group's first sites leads. Only the simulator changes it.
var MinPartitions = 8

// placement takes a group's map towards its plan. Every change of sites takes the same steps: learners are added where
// the plan has copies and the map has none, and once all are filled one version promotes and drops. So a partition
// loses an in-sync copy before then only with its node.
type placement struct {
	current *Map
	planned [][]int // by partition: the nodes that should hold it, the primary first
	sites   []site  // that it was planned for
	// fills are the reports that the map has yet to show.
	fills []fill
}

// fill is a primary's report that a learner has caught up.
type fill struct {
	partition, primary, node int
	since                    uint32
}

// newPlacement gives each site a run of primaries, dealt over its loops. Backups of nothing are in sync from the start.
func newPlacement(label string, replicas int, sites []site) *placement {
	most := slices.MaxFunc(sites, func(a, b site) int { return cmp.Compare(a.loops, b.loops) }).loops
	first := &Map{Label: label, Version: 1, Epoch: 1, Replicas: replicas}
	for _, each := range sites {
		for i := range (MinPartitions + most - 1) / most * most {
			first.Partitions = append(first.Partitions, Partition{Primary: Copy{each.node, i % each.loops}})
		}
	}
	p := &placement{current: first, planned: firstPlan(sites, replicas, len(first.Partitions)), sites: sites}
	p.addLearners(first)
	for index := range first.Partitions {
		partition := &first.Partitions[index]
		partition.Backups = partition.Copies()[1:]
		partition.Learners = nil
	}
	return p
}

// advance returns the next map, without its Members. It differs from the current one only in its version if there was nothing to do.
// orphan is a partition that has no copy left, or negative. With no sites, the copies stay where they are.
func (p *placement) advance(sites []site, alive func(node int) bool) (next *Map, orphan int) {
	next = new(*p.current)
	next.Version++
	next.Partitions = slices.Clone(next.Partitions)
	for index := range next.Partitions {
		partition := &next.Partitions[index]
		partition.Backups, partition.Learners = slices.Clone(partition.Backups), slices.Clone(partition.Learners)
	}
	p.takeFills(next)
	if orphan = failOver(next, alive); orphan >= 0 {
		return nil, orphan
	}
	if len(sites) > 0 && !slices.Equal(sites, p.sites) {
		p.planned = plan(sites, next.Replicas, p.planned, holders(next))
	}
	p.sites = sites
	if len(sites) > 0 && !p.addLearners(next) {
		p.cutOver(next)
	}
	if !slices.EqualFunc(next.Partitions, p.current.Partitions, func(a, b Partition) bool { return a.Primary == b.Primary }) {
		next.Epoch++
	}
	return next, -1
}

func (p *placement) takeFills(next *Map) {
	for _, report := range p.fills {
		partition := &next.Partitions[report.partition]
		at := slices.IndexFunc(partition.Learners, func(l Learner) bool { return l.Node == report.node && l.Since == report.since })
		if at >= 0 && partition.Primary.Node == report.primary {
			partition.Backups = append(partition.Backups, partition.Learners[at].Copy)
			partition.Learners = slices.Delete(partition.Learners, at, at+1)
		}
	}
	p.fills = nil
}

// failOver drops the copies of dead nodes, and promotes for each dead primary the backup whose node leads least.
// It returns a partition that has no backup to promote, or -1.
func failOver(next *Map, alive func(node int) bool) (orphan int) {
	leads := map[int]int{}
	for _, partition := range next.Partitions {
		leads[partition.Primary.Node]++
	}
	failovers := next.Failovers + 1
	for index := range next.Partitions {
		partition := &next.Partitions[index]
		partition.Backups = slices.DeleteFunc(partition.Backups, func(backup Copy) bool { return !alive(backup.Node) })
		partition.Learners = slices.DeleteFunc(partition.Learners, func(learner Learner) bool { return !alive(learner.Node) })
		if alive(partition.Primary.Node) {
			continue
		}
		if len(partition.Backups) == 0 {
			return index
		}
		heir := slices.MinFunc(partition.Backups, func(a, b Copy) int { return cmp.Compare(leads[a.Node], leads[b.Node]) })
		leads[heir.Node]++
		partition.Primary = heir
		partition.Backups = slices.DeleteFunc(partition.Backups, func(backup Copy) bool { return backup == heir })
		for i := range partition.Learners {
			partition.Learners[i].Since = next.Version // the new primary fills it from nothing
		}
		next.Failovers = failovers
	}
	return -1
}

func holders(m *Map) [][]int {
	nodes := make([][]int, len(m.Partitions))
	for index, partition := range m.Partitions {
		for _, held := range partition.Copies() {
			nodes[index] = append(nodes[index], held.Node)
		}
	}
	return nodes
}

// addLearners makes the learners those copies of the plan that are not in sync, and reports whether there are any.
func (p *placement) addLearners(next *Map) (filling bool) {
	for index := range next.Partitions {
		partition := &next.Partitions[index]
		partition.Learners = slices.DeleteFunc(partition.Learners, func(l Learner) bool { return !slices.Contains(p.planned[index], l.Node) })
	}
	loops, held := p.countLoops(next), holders(next)
	for index := range next.Partitions {
		partition := &next.Partitions[index]
		for i, node := range p.planned[index] {
			if !slices.Contains(held[index], node) {
				partition.Learners = append(partition.Learners, Learner{Copy{node, loops[node].take(i == 0)}, next.Version})
			}
		}
		filling = filling || len(partition.Learners) > 0
	}
	return filling
}

// loopLoads counts, for each loop of a node, the copies that are planned to lead and those that are not.
type loopLoads []struct{ primaries, backups int }

func (p *placement) countLoops(m *Map) map[int]loopLoads {
	loops := map[int]loopLoads{}
	for _, each := range p.sites {
		loops[each.node] = make(loopLoads, each.loops)
	}
	for index, partition := range m.Partitions {
		for _, held := range partition.Copies() {
			if at := slices.Index(p.planned[index], held.Node); at >= 0 {
				*loops[held.Node].count(held.Loop, at == 0)++
			}
		}
	}
	return loops
}

func (l loopLoads) count(loop int, primary bool) *int {
	if primary {
		return &l[loop].primaries
	}
	return &l[loop].backups
}

// take adds a copy to the loop that has fewest of its kind.
func (l loopLoads) take(primary bool) (best int) {
	for loop := range l {
		if cmp.Or(cmp.Compare(*l.count(loop, primary), *l.count(best, primary)), cmp.Compare(*l.count(loop, !primary), *l.count(best, !primary))) < 0 {
			best = loop
		}
	}
	*l.count(best, primary)++
	return best
}

// cutOver makes the map what was planned. Every planned copy must be in sync.
func (p *placement) cutOver(next *Map) {
	for index, partition := range next.Partitions {
		planned := p.planned[index]
		copies := partition.Copies()
		primary := copies[slices.IndexFunc(copies, func(held Copy) bool { return held.Node == planned[0] })]
		backups := slices.DeleteFunc(copies, func(held Copy) bool { return !slices.Contains(planned[1:], held.Node) })
		next.Partitions[index] = Partition{Primary: primary, Backups: backups}
	}
}
