package collective_test

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/reduce"
)

// onHosts starts a job from its hosts, one letter a node, as in "aabb+cd": 2 hosts of 2 workers, and 2 that only serve.
func onHosts(t *testing.T, hosts string) *job { return onLoops(t, hosts, 1) }

func onLoops(t *testing.T, hosts string, loops int) *job {
	workers, servers, _ := strings.Cut(hosts, "+")
	return startLoops(t, layout{len(workers), len(servers), "auto"}, loops, strings.Split(workers+servers, ""))
}

// smallWholeNumbers have sums that are exact in float32 in any order, and that a 16-bit float must round.
func smallWholeNumbers(of tensor.Spec, seed int) tensor.Tensor {
	made, random := zeros(of), rand.New(rand.NewPCG(2, uint64(seed)))
	for i := 0; i < len(made.Data); i += of.DType.Size() {
		copy(made.Data[i:], encode(of.DType, random.IntN(120)))
	}
	return made
}

func TestAllReduceAcrossHostsEqualsOneFold(t *testing.T) {
	cases := []struct {
		op    reduce.Op
		dtype tensor.DType
	}{{reduce.Sum, tensor.Float32}, {reduce.Mean, tensor.Float64}, {reduce.Sum, tensor.BFloat16}, {reduce.Mean, tensor.Float16},
		{reduce.Max, tensor.BFloat16}, {reduce.Mean, tensor.Int8}, {reduce.Xor, tensor.Int32}}
	for _, hosts := range []string{"aabb", "abab+c", "aaabc+dd", "ab+acde", "abcd+ef"} {
		t.Run(hosts, func(t *testing.T) {
			members := onHosts(t, hosts).open()
			for _, test := range cases {
				of := spec(test.dtype, int64(140001/test.dtype.Size()))
				var values []tensor.Tensor
				var sources [][]byte
				for rank := range members {
					values = append(values, smallWholeNumbers(of, rank))
					sources = append(sources, values[rank].Data)
				}
				want := zeros(of)
				reduce.Fold(test.op, test.dtype, want.Data, sources)
				each(t, members, func(rank int, m *member) error {
					call := collective.Call{Kind: collective.AllReduce, Op: test.op, Inputs: values[rank : rank+1], Outputs: values[rank : rank+1]}
					err := m.start(&call).wait()
					if !bytes.Equal(values[rank].Data, want.Data) {
						err = cmp.Or(err, fmt.Errorf("the %v of %v is wrong", test.op, test.dtype))
					}
					return err
				})
			}
		})
	}
}

// With n worker hosts and k that only serve, every link carries 2n(n-1)/(n²+kn-2k) of the tensor each way.
func TestEveryHostsLinkCarriesItsShare(t *testing.T) {
	for hosts, share := range map[string]float64{"abcd": 1.5, "abcd+ef": 1.2, "abcd+efgh": 1} {
		t.Run(hosts, func(t *testing.T) {
			j, of := onHosts(t, hosts), floats(1<<20)
			members := j.open()
			each(t, members, func(_ int, m *member) error { return allReduce(m, "", zeros(of)).wait() })
			nodes := j.dedicated
			for _, m := range members {
				nodes = append(nodes, m.Node)
			}
			for _, node := range nodes {
				var received uint64
				node.Loop.Do(func() { received = node.Loop.BytesReceived })
				if got := float64(received) / float64(of.Bytes()); math.Abs(got-share) > 0.01 {
					t.Errorf("%s received %.3f of the tensor, not %v", node.Roster.Name(node.ID), got, share)
				}
			}
		})
	}
}

// Only the store's options make this job replicated, so its group is opened with the servers at its disposal.
func TestAllReducesLeaveTheServersOnceAStoreIsReplicated(t *testing.T) {
	for _, hosts := range []string{"abc+def", "aabbcc+def"} { // agreement is direct, and relayed
		t.Run(hosts, func(t *testing.T) {
			j, of := onHosts(t, hosts), floats(1<<20)
			members := j.open()
			sum := func() {
				t.Helper()
				want, values, sources := zeros(of), []tensor.Tensor{}, [][]byte{}
				for rank := range members {
					values = append(values, smallWholeNumbers(of, rank))
					sources = append(sources, values[rank].Data)
				}
				reduce.Fold(reduce.Sum, of.DType, want.Data, sources)
				each(t, members, func(rank int, m *member) error {
					err := m.start(&collective.Call{Kind: collective.AllReduce, Op: reduce.Sum, Inputs: values[rank : rank+1], Outputs: values[rank : rank+1]}).wait()
					if !bytes.Equal(values[rank].Data, want.Data) {
						err = cmp.Or(err, errors.New("the sum is wrong"))
					}
					return cmp.Or(err, m.barrier().wait())
				})
			}
			served := func() (received uint64) {
				j.dedicated[2].Loop.Do(func() { received = j.dedicated[2].Loop.BytesReceived })
				return received
			}
			openStore := func(m *member, ranks ...int) (store *node.Customer) {
				options := node.Options{ID: int64(len(ranks)), Ranks: ranks, Keyed: true, Elastic: true, Timeout: patience}
				check(t, m.Node.Open(options, func(opened *node.Customer) { store = opened }))
				check(t, began(&store.Opened, nil).wait())
				return store
			}
			sum()
			before := served()
			if before < uint64(of.Bytes()/10) {
				t.Fatalf("a serving host got only %d bytes at first", before)
			}
			// The others have no map yet, and learn of it from this member's offer.
			openStore(members[len(members)-1], len(members)-1)
			sum()
			for _, m := range members {
				openStore(m)
			}
			j.dedicated[0].Done.Cancel()
			for _, m := range members {
				for deadline := time.Now().Add(patience); m.Node.DeadNodes(config.Server) == 0 && time.Now().Before(deadline); {
					time.Sleep(time.Millisecond)
				}
			}
			sum()
			if after := served(); after-before > 4096 {
				t.Errorf("a serving host got %d more bytes", after-before)
			}
			each(t, members, func(_ int, m *member) error { return m.close() })
		})
	}
}
