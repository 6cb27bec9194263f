package kvstore_test

import (
	"bytes"
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/kvstore"
)

// spread starts a job from its hosts, one letter a node, as in "aabb+cd": 2 hosts of 2 workers, and 2 that only serve.
func spread(t *testing.T, hosts string) *job {
	workers, servers, _ := strings.Cut(hosts, "+")
	return startJob(t, layout{len(workers), len(servers), "auto"}, strings.Split(workers+servers, "")...)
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
			stores := spread(t, hosts).open()
			for _, test := range cases {
				of := spec(test.dtype, int64(140001/test.dtype.Size()))
				var values []tensor.Tensor
				var sources [][]byte
				for rank := range stores {
					values = append(values, smallWholeNumbers(of, rank))
					sources = append(sources, values[rank].Data)
				}
				want := zeros(of)
				reduce.Fold(test.op, test.dtype, want.Data, sources)
				each(t, stores, func(rank int, store *kvstore.Store) error {
					call := collective.Call{Kind: collective.AllReduce, Op: test.op, Inputs: values[rank : rank+1], Outputs: values[rank : rank+1]}
					err := began(store.Collective(&call)).wait()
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
			j, of := spread(t, hosts), floats(1<<20)
			stores := j.open()
			each(t, stores, func(_ int, store *kvstore.Store) error { return allReduce(store, "", zeros(of)).wait() })
			nodes := j.dedicated
			for _, store := range stores {
				nodes = append(nodes, store.Node)
			}
			for _, node := range nodes {
				var received uint64
				node.Engine.Do(func() { received = node.Engine.BytesReceived })
				if got := float64(received) / float64(of.Bytes()); math.Abs(got-share) > 0.01 {
					t.Errorf("%s received %.3f of the tensor, not %v", node.Roster.Name(node.ID), got, share)
				}
			}
		})
	}
}
