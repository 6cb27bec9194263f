//go:build !race

// The package is pure, so the race detector would only make these slow. make test runs them without it.

package schedule

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
)

// job is a topology, with what a test needs to judge its schedules.
type job struct {
	*Topology
	name           string
	members, nodes int
	hostOf         []string
}

// newJob puts sizes[h] members on host h, and a server on each of some further hosts.
func newJob(name string, sizes []int, servers int, random *rand.Rand) *job {
	var hosts []string
	for host, size := range sizes {
		hosts = append(hosts, slices.Repeat([]string{strconv.Itoa(host)}, size)...)
	}
	members := len(hosts)
	if random != nil {
		random.Shuffle(members, func(i, j int) { hosts[i], hosts[j] = hosts[j], hosts[i] })
	}
	for server := range servers {
		hosts = append(hosts, "server "+strconv.Itoa(server))
	}
	return &job{NewTopology(hosts[:members], hosts[members:], name == "shared"), fmt.Sprintf("%d members, %s", members, name), members, len(hosts), hosts}
}

// cut has hosts of the sizes that next gives, and a last one with the rest.
func cut(members int, next func() int) (sizes []int) {
	for members > 0 {
		sizes = append(sizes, min(members, next()))
		members -= sizes[len(sizes)-1]
	}
	return sizes
}

// jobsOf places a number of members in several ways.
func jobsOf(members int, random *rand.Rand) []*job {
	limit := 2 + random.IntN(40)
	uneven := cut(members, func() int { return 1 + random.IntN(limit) })
	eights := cut(members, func() int { return 8 })
	return []*job{
		newJob("one host", []int{members}, 1, nil),
		newJob("shared", []int{members}, 0, nil),
		newJob("a host each", slices.Repeat([]int{1}, members), 0, nil),
		newJob("8 a host", eights, 0, nil),
		newJob(fmt.Sprint("shuffled over ", uneven), uneven, 0, random),
		newJob(fmt.Sprint("with servers, on ", uneven), uneven, 1+random.IntN(2*len(uneven)), nil),
	}
}

// value stands for data: which members' it is, and in what order it was folded.
type value struct {
	// sum adds a random number for each member. expression differs for any other order or nesting.
	count           int
	sum, expression uint64
}

func scramble(x uint64) uint64 { return rand.NewPCG(x, 7).Uint64() }

func valueOf(member int) value {
	return value{1, scramble(uint64(member)), scramble(uint64(member))}
}

func (v value) fold(next value) value {
	if v.count == 0 {
		return next
	}
	return value{v.count + next.count, v.sum + next.sum, scramble(v.expression) + next.expression}
}

func inRankOrder(members int) (all value) {
	for member := range members {
		all = all.fold(valueOf(member))
	}
	return all
}

// links has each pair of nodes that talk.
type links map[[2]int]bool

func (l links) add(a, b int) {
	if l != nil {
		l[[2]int{min(a, b), max(a, b)}] = true
	}
}

// most is the most links that any of the first nodes has.
func (l links) most(nodes int) int {
	counts := make([]int, nodes)
	for pair := range l {
		for _, node := range pair {
			if node < nodes {
				counts[node]++
			}
		}
	}
	return slices.Max(counts)
}

// agreement runs the rounds of all members.
type agreement struct {
	rounds [][]Round
	// known has what each member knows on entering each round that has been run, and hops the messages that led there.
	known [][]value
	hops  [][]int
}

// agree returns what all members know in the end, and the longest chain of messages.
func (j *job) agree(used links) (outcome value, hops int, err error) {
	a := agreement{make([][]Round, j.members), make([][]value, j.members), make([][]int, j.members)}
	sent, expected := 0, 0
	for member := range j.members {
		a.rounds[member], a.known[member], a.hops[member] = j.Rounds(member), []value{valueOf(member)}, []int{0}
		var targets []int
		for _, round := range a.rounds[member] {
			targets = append(targets, round.To...)
			expected += len(round.From)
			if slices.Contains(round.From, member) {
				expected--
			}
		}
		sent += len(targets)
		for _, target := range targets {
			used.add(member, target)
		}
		if slices.Sort(targets); len(targets) != len(slices.Compact(targets)) || slices.Contains(targets, member) {
			return outcome, 0, fmt.Errorf("member %d sends to itself, or to another twice", member)
		}
	}
	if sent != expected {
		return outcome, 0, fmt.Errorf("%d offers are sent, and %d expected", sent, expected)
	}
	for member := range j.members {
		last := len(a.rounds[member])
		if err := a.enter(j, member, last, 0); err != nil {
			return outcome, 0, err
		}
		if outcome, hops = a.known[0][len(a.rounds[0])], max(hops, a.hops[member][last]); a.known[member][last] != outcome {
			return outcome, 0, fmt.Errorf("member %d ends with another value than member 0", member)
		}
	}
	return outcome, hops, nil
}

// enter runs a member's rounds before the given one, and those of others that they wait for.
func (a *agreement) enter(j *job, member, round, depth int) error {
	if depth > 4*j.members {
		return fmt.Errorf("member %d waits for itself", member)
	}
	for at := len(a.known[member]) - 1; at < round; at++ {
		merged, hops := value{}, a.hops[member][at]
		for _, source := range a.rounds[member][at].From {
			if source == member {
				merged = merged.fold(a.known[member][at])
				continue
			}
			from := slices.IndexFunc(a.rounds[source], func(r Round) bool { return slices.Contains(r.To, member) })
			if from < 0 {
				return fmt.Errorf("member %d waits for member %d, which sends it nothing", member, source)
			}
			if err := a.enter(j, source, from, depth+1); err != nil {
				return err
			}
			if member%16 == 0 && j.SendsOwn(source, member) != (a.known[source][from].count == 1) {
				return fmt.Errorf("SendsOwn is wrong from %d to %d", source, member)
			}
			merged, hops = merged.fold(a.known[source][from]), max(hops, a.hops[source][from]+1)
		}
		a.known[member], a.hops[member] = append(a.known[member], merged), append(a.hops[member], hops)
	}
	return nil
}

// segmentRun runs one segment on all nodes.
type segmentRun struct {
	steps map[int]*Step
	// inputs and outputs have the place of the tensor that each node reads or writes.
	inputs, outputs map[int]int
	result          value
	start, end      int
	visited         int
}

func (j *job) runSegment(plan *Plan, segment int, used links) (*segmentRun, error) {
	r := &segmentRun{steps: map[int]*Step{}, inputs: map[int]int{}, outputs: map[int]int{}}
	root := None
	for node := range j.nodes {
		if step, found := plan.Step(node, segment); found {
			r.steps[node], r.start, r.end = &step, step.Start, step.End
			if step.Parent.Node == None {
				root = node
			}
		}
	}
	if len(r.steps) == 0 {
		return r, nil
	}
	if root == None {
		return nil, fmt.Errorf("segment %d has no root", segment)
	}
	var err error
	if r.result, err = r.visit(root, true, used); err == nil && r.visited != len(r.steps) {
		err = fmt.Errorf("segment %d has nodes that its root does not reach", segment)
	}
	if !plan.Climbs {
		r.result, r.inputs[root] = valueOf(root), r.steps[root].Input
	}
	return r, err
}

// visit returns what a node sends up. hasResult says whether the result reaches it.
func (r *segmentRun) visit(node int, hasResult bool, used links) (folded value, err error) {
	step := r.steps[node]
	r.visited++
	if step.Parent.OneWay {
		hasResult = r.circlesTo(node, used)
	}
	if after := r.steps[step.After]; step.Circles && step.After != None && (after == nil || !after.Circles || after.Before != node) {
		return folded, fmt.Errorf("node %d sends its result to %d, which does not expect it", node, step.After)
	}
	if step.Start != r.start || step.End != r.end || step.Output != None && !hasResult {
		return folded, fmt.Errorf("node %d has other bytes, or an output that no result reaches", node)
	}
	if step.Output != None {
		r.outputs[node] = step.Output
	}
	for _, child := range step.Children {
		if child.Node == Own {
			folded, r.inputs[node] = folded.fold(valueOf(node)), step.Input
			continue
		}
		if below := r.steps[child.Node]; below == nil || below.Parent != (Edge{node, child.Result, child.OneWay}) || child.Result && !hasResult {
			return folded, fmt.Errorf("node %d and its child %d differ on their edge", node, child.Node)
		}
		used.add(node, child.Node)
		sent, err := r.visit(child.Node, child.Result, used)
		if err != nil {
			return folded, err
		}
		folded = folded.fold(sent)
	}
	return folded, nil
}

// circlesTo reports whether the result reaches a node from the root, round the ring.
func (r *segmentRun) circlesTo(node int, used links) bool {
	for range r.steps {
		step := r.steps[node]
		if step.Parent.Node == None {
			return true
		}
		if before := r.steps[step.Before]; !step.Circles || before == nil || !before.Circles || before.After != node {
			return false
		}
		used.add(node, step.Before)
		node = step.Before
	}
	return false
}

// expected says, for each member, which tensors a segment must read and write, by gradwire.h's rules.
func (j *job) expected(call *Call, segment int) (inputs, outputs map[int]int) {
	all := func(place int) map[int]int {
		places := make(map[int]int, j.members)
		for member := range j.members {
			places[member] = place
		}
		return places
	}
	switch from, to := segment/j.members, segment%j.members; call.Kind {
	case AllReduce:
		return all(0), all(0)
	case Reduce:
		return all(0), map[int]int{call.Root: 0}
	case ReduceScatter:
		return all(segment), map[int]int{segment: 0}
	case Broadcast:
		return map[int]int{call.Root: 0}, all(0)
	case AllGather:
		return map[int]int{segment: 0}, all(segment)
	case Gather:
		return map[int]int{segment: 0}, map[int]int{call.Root: segment}
	case Scatter:
		return map[int]int{call.Root: segment}, map[int]int{segment: 0}
	default:
		return map[int]int{from: to}, map[int]int{to: from}
	}
}
