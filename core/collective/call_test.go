package collective

import (
	"strings"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/reduce"
)

// vectors makes a float32 tensor of each length.
func vectors(lengths ...int) (tensors []tensor.Tensor) {
	for _, length := range lengths {
		of := tensor.Spec{DType: tensor.Float32, Shape: []int64{int64(length)}}
		tensors = append(tensors, tensor.Tensor{Spec: of, Data: make([]byte, of.Bytes())})
	}
	return tensors
}

// expect wants no error if words is empty.
func expect(t *testing.T, err error, code status.Code, words string) {
	t.Helper()
	if words == "" && err != nil || words != "" && (err == nil || status.CodeOf(err) != code || !strings.Contains(err.Error(), words)) {
		t.Errorf("got %v, want %q", err, words)
	}
}

func TestBadCallsAreRefused(t *testing.T) {
	slots := vectors(2, 2)
	for _, test := range []struct {
		call  Call // by the first of two members
		words string
	}{
		{Call{Kind: AllGather, Inputs: slots[:1], Outputs: slots}, ""},
		{Call{Kind: AllGather, Inputs: slots[1:], Outputs: slots}, "overlaps an input"},
		{Call{Kind: AllGather, Inputs: vectors(1), Outputs: vectors(1, 3)}, ""},
		{Call{Kind: AllGather, Inputs: vectors(3), Outputs: vectors(1, 3)}, "must be alike"},
		{Call{Kind: Receive, Root: AnySource, Outputs: vectors(1)}, ""},
		{Call{Kind: Send, Root: AnySource, Inputs: vectors(1)}, "has root -1"},
		{Call{Kind: Broadcast, Root: 2, Outputs: vectors(1)}, "has root 2"},
		{Call{Kind: Broadcast, Outputs: vectors(1)}, "takes 1 input(s) and 1 output(s)"},
		{Call{Kind: AllReduce, Name: strings.Repeat("x", MaxNameBytes+1)}, "1024 bytes"},
		{Call{Kind: AllReduce, Op: reduce.Xor, Inputs: vectors(1), Outputs: vectors(1)}, "float32"},
		{Call{Kind: kindCount}, "unknown kind"},
	} {
		expect(t, test.call.check(0, 2), status.Argument, test.words)
	}
}

func TestMembersAgreeOnlyOnEqualDescriptors(t *testing.T) {
	on := func(call Call, length int) Call {
		call.Inputs, call.Outputs = vectors(length), vectors(length)
		return call
	}
	sum := on(Call{Kind: AllReduce}, 3)
	exchange := Call{Kind: AllToAll, Inputs: vectors(1, 2), Outputs: vectors(1, 3)}
	for _, test := range []struct {
		first, second Call
		words         string
	}{
		{sum, on(Call{Kind: AllReduce, Root: 1, Priority: 5}, 3), ""},
		{sum, on(Call{Kind: AllReduce}, 4), "rank 7 called allreduce (sum) of float32 (3,), but rank 4 called allreduce (sum) of float32 (4,)"},
		{sum, on(Call{Kind: AllReduce, Op: reduce.Max}, 3), "rank 4 called allreduce (max)"},
		{sum, on(Call{Kind: AllReduce, Codec: "fp16"}, 3), "compressed by fp16"},
		{sum, on(Call{Kind: Reduce, Root: 1}, 3), "rank 4 called reduce (sum) of float32 (3,) with root 1"},
		{exchange, Call{Kind: AllToAll, Inputs: vectors(3, 9), Outputs: vectors(2, 9)}, ""},
		{exchange, Call{Kind: AllToAll, Inputs: vectors(5, 9), Outputs: vectors(2, 9)}, "unbalanced"},
		{exchange, Call{Kind: AllToAll, Inputs: vectors(2, 9), Outputs: vectors(3, 9)}, "unbalanced"},
		{exchange, sum, "rank 7 called alltoall of float32, but rank 4 called allreduce"},
	} {
		calls := []*Call{&test.first, &test.second}
		var offers []offer
		var inputs []input
		for rank, call := range calls {
			expect(t, call.check(rank, 2), status.OK, "")
			offers, inputs = append(offers, offer{meta: call.descriptor(nil, rank)}), append(inputs, input{member: rank})
		}
		all, err := summarize(offers, inputs, 2)
		expect(t, err, status.OK, "")
		// What a member passes on says the same.
		merged, _ := all.offer(nil)
		all, err = merged.summarize(0, 2)
		expect(t, err, status.OK, "")
		if err = all.disagreement("", []int{7, 4}); err == nil && all.balance != 0 {
			err = errMismatch("", "unbalanced")
		}
		expect(t, err, status.Mismatch, test.words)
	}
}

func TestCallsConflictIfOneWritesWhatBothUse(t *testing.T) {
	a, b, c := vectors(4), vectors(4), vectors(4)
	for name, test := range map[string]struct {
		earlier, later Call
		conflict       bool
	}{
		"two reads":                    {Call{Inputs: a, Outputs: b}, Call{Inputs: a, Outputs: c}, false},
		"a read of an output":          {Call{Inputs: a, Outputs: b}, Call{Inputs: b, Outputs: c}, true},
		"a write to an input":          {Call{Inputs: a, Outputs: b}, Call{Inputs: c, Outputs: a}, true},
		"a read of a sum in place":     {Call{Kind: AllReduce, Inputs: a, Outputs: a}, Call{Inputs: a}, true},
		"a read of a root's broadcast": {Call{Kind: Broadcast, Inputs: a, Outputs: a}, Call{Inputs: a}, false},
	} {
		var g Group
		var earlier, later Claim
		g.describe(&earlier, &test.earlier)
		g.ordered.add(&earlier)
		g.describe(&later, &test.later)
		if found := g.ordered.conflict(&later) == &earlier; found != test.conflict {
			t.Errorf("%s: conflict is %v", name, found)
		}
		earlier.Release()
		if g.ordered.conflict(&later) != nil {
			t.Errorf("%s conflicts with a call that has ended", name)
		}
	}
}
