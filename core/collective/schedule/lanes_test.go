package schedule

import (
	"math/rand/v2"
	"strconv"
	"testing"
)

func evenHosts(hosts, perHost int) *Topology {
	var names []string
	for member := range hosts * perHost {
		names = append(names, strconv.Itoa(member/perHost))
	}
	return NewTopology(names, nil, true)
}

func TestLanesCoverEachStepOnceInWholeChunks(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 300 {
		topology, bytes := evenHosts(2+random.IntN(9), 1+random.IntN(3)), 4*(1+random.IntN(1<<random.IntN(26)))
		call := Call{Kind: []Kind{AllReduce, Broadcast, Gather, AllToAll}[random.IntN(4)], Bytes: bytes, Widening: 1}
		call.Pair = func(from, to int) int { return bytes * ((from + 2*to) % 3) }
		plan := topology.Plan(call)
		lanes := plan.Lanes(1 + random.IntN(8))
		for _, step := range plan.Steps(random.IntN(len(topology.places))) {
			covered := step.Start
			for lane := range lanes {
				for _, part := range plan.Lane([]Step{step}, lane, lanes) {
					if part.Start != covered || part.End <= part.Start || (part.Start-step.Start)%plan.ChunkBytes != 0 {
						t.Fatalf("lane %d of %d has %d to %d of %+v", lane, lanes, part.Start, part.End, step)
					}
					covered = part.End
				}
				if covered == step.Start {
					t.Fatalf("lane 0 has nothing of %+v", step)
				}
			}
			if covered != step.End {
				t.Fatalf("%d lanes end at %d of %+v", lanes, covered, step)
			}
		}
	}
}

func TestLanesAddFewLinks(t *testing.T) {
	for _, test := range []struct{ hosts, perHost, mebibytes, want int }{
		{1, 8, 100, 1}, {2, 1, 1, 1}, {2, 1, 3, 3}, {8, 1, 100, 8}, {64, 1, 1000, 8}, {64, 1, 16, 2}, {8, 8, 100, 2},
	} {
		topology := evenHosts(test.hosts, test.perHost)
		plan, neighbors := topology.Plan(Call{Kind: AllReduce, Bytes: test.mebibytes << 20, Widening: 1}), map[int]bool{}
		for _, step := range plan.Steps(0) {
			for _, edge := range append(step.Children, step.Parent) {
				if edge.Node >= 0 {
					neighbors[edge.Node] = true
				}
			}
		}
		if lanes := plan.Lanes(8); lanes != test.want || (lanes-1)*len(neighbors) > 16 {
			t.Errorf("%+v: %d lanes with %d neighbors each", test, lanes, len(neighbors))
		}
	}
}
