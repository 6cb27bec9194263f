//go:build !race

package schedule

import (
	"fmt"
	"maps"
	"math"
	"math/bits"
	"math/rand/v2"
	"slices"
	"testing"
)

const (
	mostRanks = 1100
	mebibyte  = 1 << 20
)

func (j *job) isOneHost() bool { return len(j.hosts) == 1 }

func (j *job) randomCall(kind Kind, random *rand.Rand) Call {
	call := Call{Kind: kind, Root: random.IntN(j.members), Widening: 1}
	if kind <= ReduceScatter {
		call.Widening = 1 << random.IntN(4)
	}
	bytes := 8 * (1 + random.IntN(1<<random.IntN(31)))
	switch kind {
	case AllGather, ReduceScatter:
		for range j.members {
			call.Slots = append(call.Slots, 8*(bytes/8/j.members+1)*random.IntN(3))
		}
	case AllToAll:
		call.Pair = func(from, to int) int { return bytes * ((from + 2*to) % 3) }
	default:
		call.Bytes = bytes
	}
	if kind != Reduce && kind != Broadcast && kind != Gather && kind != Scatter {
		call.Root = 0
	}
	return call
}

// checkSegment holds a segment to the meaning of its call.
func (j *job) checkSegment(plan *Plan, segment int, used links) (*segmentRun, error) {
	call := &plan.call
	r, err := j.runSegment(plan, segment, used)
	if err != nil {
		return nil, err
	}
	size := r.end - r.start
	switch call.Kind {
	case AllGather, ReduceScatter:
		size = call.Slots[segment]
	case Gather, Scatter:
		size = call.Bytes
	case AllToAll:
		size = call.Pair(segment/j.members, segment%j.members)
	}
	inputs, outputs := j.expected(call, segment)
	switch want := inRankOrder(j.members); {
	case size != r.end-r.start || r.start%Alignment != 0:
		return nil, fmt.Errorf("segment %d has bytes %d to %d", segment, r.start, r.end)
	case size == 0:
	case !maps.Equal(r.inputs, inputs) || !maps.Equal(r.outputs, outputs) || r.result.count != len(inputs):
		return nil, fmt.Errorf("segment %d reads %v and writes %v", segment, r.inputs, r.outputs)
	case call.Kind <= ReduceScatter && j.isOneHost() && r.result != want:
		return nil, fmt.Errorf("segment %d is not folded in rank order", segment)
	}
	return r, nil
}

// checkPlan runs every segment, and checks that those of one tensor cover it once.
func (j *job) checkPlan(call Call, used links) error {
	plan, covered := j.Plan(call), 0
	if plan.ChunkBytes%Alignment != 0 || plan.ChunkBytes*call.Widening > maxChunkBytes {
		return fmt.Errorf("chunks have %d bytes", plan.ChunkBytes)
	}
	steps := 0
	for segment := range plan.Segments {
		r, err := j.checkSegment(plan, segment, used)
		if err != nil {
			return err
		}
		if steps += len(r.steps); r.start == covered {
			covered = r.end
		}
	}
	for node := range j.nodes {
		if node < j.members || call.Kind == AllReduce {
			steps -= len(plan.Steps(node))
		}
	}
	if steps != 0 || call.Bytes > 0 && covered != call.Bytes {
		return fmt.Errorf("the segments cover %d bytes, and the nodes' lists lack %d steps", covered, steps)
	}
	return nil
}

func (j *job) checkAgreement(used links) error {
	outcome, hops, err := j.agree(used)
	want := inRankOrder(j.members)
	switch {
	case err != nil:
		return err
	case outcome.count != j.members || outcome.sum != want.sum:
		return fmt.Errorf("agreement covers %d offers", outcome.count)
	case j.isOneHost() && outcome != want:
		return fmt.Errorf("agreement does not fold in rank order")
	case hops > bits.Len(uint(len(j.hosts)))+2*len(slices.MaxFunc(j.hosts, func(a, b host) int { return len(a) - len(b) })):
		return fmt.Errorf("agreement takes %d hops", hops)
	}
	// A small all-reduce that does not go with agreement must get the same bits.
	r, err := j.runSegment(j.Plan(Call{Kind: AllReduce, Bytes: 64, Widening: 1}), 0, used)
	if err == nil && r.result != outcome {
		err = fmt.Errorf("a small all-reduce is folded in another order than agreement")
	}
	return err
}

// Every size gets a placement, in turn, and there a segment of each kind of call. Small sizes get every placement.
func TestEverySizeOfJob(t *testing.T) {
	for members := 1; members <= mostRanks; members++ {
		random := rand.New(rand.NewPCG(17, uint64(members)))
		jobs := jobsOf(members, random)
		if members > 100 {
			turn := (members + members/len(jobs)) % len(jobs)
			jobs = jobs[turn : turn+1]
		}
		for _, j := range jobs {
			if err := j.checkAgreement(nil); err != nil {
				t.Fatalf("%s: %v", j.name, err)
			}
			for kind := AllReduce; kind <= AllToAll; kind++ {
				plan := j.Plan(j.randomCall(kind, random))
				if _, err := j.checkSegment(plan, random.IntN(plan.Segments), nil); err != nil {
					t.Fatalf("%s, %+v of kind %d: %v", j.name, plan.layout, kind, err)
				}
			}
		}
	}
}

func TestWholePlans(t *testing.T) {
	for _, members := range []int{1, 2, 3, 4, 5, 7, 8, 9, 12, 17, 23, 33, 34, 47} {
		random := rand.New(rand.NewPCG(18, uint64(members)))
		for _, j := range jobsOf(members, random) {
			for kind := AllReduce; kind <= AllToAll; kind++ {
				if err := j.checkPlan(j.randomCall(kind, random), nil); err != nil {
					t.Fatalf("%s, kind %d: %v", j.name, kind, err)
				}
			}
		}
	}
}

// The cost model reaches only some shapes at each size, so they are also checked by themselves.
func TestEveryShapeIsATree(t *testing.T) {
	for hosts := 1; hosts <= mostRanks; hosts++ {
		root := rand.New(rand.NewPCG(19, uint64(hosts))).IntN(hosts)
		for _, made := range []shape{ring{hosts}, binary{hosts}, newButterfly(hosts)} {
			reached, depth := 0, -1
			for level := []int{root}; len(level) > 0 && reached <= hosts; depth++ {
				var next []int
				for _, host := range level {
					for _, child := range made.children(root, host) {
						if next = append(next, child); made.parent(root, child) != host {
							t.Fatalf("%+v: host %d does not know its parent %d", made, child, host)
						}
					}
				}
				reached, level = reached+len(level), next
			}
			if reached != hosts || depth > made.depth() || made.parent(root, root) != None {
				t.Fatalf("%+v from %d reaches %d hosts in %d hops", made, root, reached, depth)
			}
		}
	}
}

// allReduceLinks has those of agreement and of all-reduces of every size.
func (j *job) allReduceLinks(t *testing.T) links {
	used, seen := links{}, map[string]bool{}
	if _, _, err := j.agree(used); err != nil {
		t.Fatal(err)
	}
	for bytes := 64; bytes <= 1<<36; bytes *= 4 {
		plan := j.Plan(Call{Kind: AllReduce, Bytes: bytes, Widening: 1})
		key := fmt.Sprintf("%+v", plan.layout)
		for node := 0; node < j.members && !seen[key]; node++ {
			for _, step := range plan.Steps(node) {
				if step.Parent.Node != None {
					used.add(node, step.Parent.Node)
				}
			}
		}
		seen[key] = true
	}
	return used
}

func TestSixtyFourRanksNeedAtMost32Links(t *testing.T) {
	random := rand.New(rand.NewPCG(20, 0))
	jobs := jobsOf(64, random)[:5]
	for size := 1; size < 64; size++ {
		for _, sizes := range [][]int{
			cut(64, func() int { return size }), cut(64, func() int { return 1 + random.IntN(size) }),
			append(slices.Repeat([]int{1}, 64-size), size),
		} {
			jobs = append(jobs, newJob(fmt.Sprint("on ", sizes), sizes, 0, nil))
		}
	}
	for _, j := range jobs {
		if most := j.allReduceLinks(t).most(j.members); most > 32 {
			t.Errorf("%s: a rank has %d links", j.name, most)
		}
	}
}

func TestAThousandRanksNeedFewLinksAndSteps(t *testing.T) {
	for _, j := range jobsOf(1024, rand.New(rand.NewPCG(21, 0)))[:5] {
		for _, node := range []int{0, 1, 511, 1023} {
			neighbors := map[int]bool{}
			for bytes := 64; bytes <= 1<<36; bytes *= 4 {
				edges := 0
				for _, step := range j.Plan(Call{Kind: AllReduce, Bytes: bytes, Widening: 1}).Steps(node) {
					for _, edge := range append(step.Children, step.Parent) {
						neighbors[edge.Node] = true
						edges++
					}
				}
				if edges > 4*j.members {
					t.Errorf("%s: node %d has %d edges for %d bytes", j.name, node, edges, bytes)
				}
			}
			if len(neighbors) > 48 {
				t.Errorf("%s: node %d has %d neighbors", j.name, node, len(neighbors))
			}
		}
	}
}

// With n worker hosts and k that only serve, a large all-reduce has every link carry 2n(n-1)/(n²+kn-2k) of the tensor each way.
func TestLargeAllReducesBalanceEveryLink(t *testing.T) {
	for _, test := range []struct {
		sizes   []int
		servers int
	}{{[]int{1, 1}, 0}, {[]int{3, 1, 8}, 0}, {[]int{1, 1, 1, 1}, 2}, {[]int{2, 2, 2, 2}, 4}, {slices.Repeat([]int{1}, 13), 0},
		{slices.Repeat([]int{8}, 16), 5}, {slices.Repeat([]int{4}, 24), 24}} {
		j := newJob(fmt.Sprint(test), test.sizes, test.servers, nil)
		call := Call{Kind: AllReduce, Bytes: 1024 * mebibyte, Widening: 1}
		plan, loads := j.Plan(call), map[string]float64{}
		for node := range j.nodes {
			for _, step := range plan.Steps(node) {
				carry := func(from, to int) {
					if from != None && to != None && j.hostOf[from] != j.hostOf[to] {
						share := float64(step.End-step.Start) / float64(call.Bytes)
						loads["from "+j.hostOf[from]] += share
						loads["to "+j.hostOf[to]] += share
					}
				}
				carry(node, step.Parent.Node)
				if step.Circles {
					carry(step.Before, node)
				} else {
					carry(step.Parent.Node, node)
				}
			}
		}
		n, k := float64(len(test.sizes)), float64(test.servers)
		for host, load := range loads {
			if want := 2 * n * (n - 1) / (n*n + k*n - 2*k); math.Abs(load-want) > 1e-3 {
				t.Errorf("%s: the link %s carries %.4f tensors, not %.4f", j.name, host, load, want)
			}
		}
	}
}

func TestTheCostModelChooses(t *testing.T) {
	lone := func(hosts, servers int) *job { return newJob("lone", slices.Repeat([]int{1}, hosts), servers, nil) }
	for _, test := range []struct {
		job  *job
		call Call
		want string
	}{
		{lone(16, 0), Call{Kind: AllReduce, Bytes: 4096, Widening: 1}, "carried"},
		{lone(16, 0), Call{Kind: AllReduce, Bytes: mebibyte, Widening: 1}, "schedule.butterfly"},
		{lone(8, 0), Call{Kind: AllReduce, Bytes: 16 * mebibyte, Widening: 1}, "schedule.ring"},
		// A ring would pass on float32, where lone members can send their 16-bit floats as they are.
		{lone(8, 0), Call{Kind: AllReduce, Bytes: 16 * mebibyte, Widening: 2}, "schedule.butterfly"},
		{lone(4, 4), Call{Kind: AllReduce, Bytes: 16 * mebibyte, Widening: 1}, "served"},
		{lone(1000, 0), Call{Kind: Broadcast, Bytes: 16 * mebibyte, Widening: 1}, "schedule.binary"},
		{lone(16, 0), Call{Kind: Broadcast, Bytes: 16 * mebibyte, Widening: 1}, "schedule.ring"},
	} {
		plan := test.job.Plan(test.call)
		got := fmt.Sprintf("%T", plan.shape)
		if !test.job.Direct() && test.job.Carries(test.call) {
			got = "carried"
		} else if plan.served == 1 {
			got = "served"
		}
		if got != test.want {
			t.Errorf("%s, %+v: %s, not %s", test.job.name, test.call, got, test.want)
		}
	}
}
