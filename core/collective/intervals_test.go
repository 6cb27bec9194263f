package collective

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/tensor"
)

func TestTheTreeFindsWhatAScanDoes(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2)) //nolint:gosec // a test
	var tree intervals
	var present []*interval
	for number := range uint64(5000) {
		start := uintptr(random.IntN(1000))
		added := &interval{start: start, end: start + 1 + uintptr(random.IntN(10)), claim: &Claim{number: number}}
		tree.add(added)
		present = append(present, added)
		if len(present) > 200 {
			index := random.IntN(len(present))
			tree.remove(present[index])
			present = slices.Delete(present, index, index+1)
		}
		asked := present[random.IntN(len(present))]
		var right []*Claim
		for _, other := range present {
			if other.start < asked.end && asked.start < other.end && other.claim.number < asked.claim.number {
				right = append(right, other.claim)
			}
		}
		if found := tree.olderOverlap(asked); !slices.Contains(right, found) && (found != nil || right != nil) {
			t.Fatalf("at step %d the tree found %v, and a scan %v", number, found, right)
		}
	}
}

func TestAClaimAllocatesNothing(t *testing.T) {
	data := make([]byte, 16)
	call := Call{Kind: AllGather, Inputs: []tensor.Tensor{{Data: data[:4]}}, Outputs: []tensor.Tensor{{Data: data[8:12]}, {Data: data[12:]}}}
	var group Group
	var claim Claim
	allocations := testing.AllocsPerRun(100, func() {
		group.describe(&claim, &call)
		group.ordered.add(&claim)
		group.ordered.conflict(&claim)
		claim.Release()
	})
	if allocations != 0 {
		t.Fatalf("a claim made %v allocations", allocations)
	}
}
