//go:build !race

// These jobs are too large for the race detector to be quick, so make test runs this file without it.

package collective_test

import (
	"bytes"
	"cmp"
	"fmt"
	"strconv"
	"testing"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/reduce"
)

func linksOf(m *member) (links int) {
	m.Node.Loop.Do(func() {
		for range m.Node.Loop.Links {
			links++
		}
	})
	return links
}

func TestSixtyFourRanksOnOneHostFoldInRankOrderOverFewLinks(t *testing.T) {
	for _, transport := range []string{"auto", "tcp"} {
		t.Run(transport, func(t *testing.T) {
			members := startJob(t, layout{64, 0, transport}).open()
			for _, of := range []tensor.Spec{floats(100), spec(tensor.BFloat16, 100), floats(chunk + 1), spec(tensor.Float16, chunk/2)} {
				var sources [][]byte
				for rank := range members {
					sources = append(sources, noise(of, rank).Data)
				}
				want := zeros(of)
				reduce.Fold(reduce.Mean, of.DType, want.Data, sources)
				each(t, members, func(rank int, m *member) error {
					input, all, atRoot := list(tensor.Tensor{Spec: of, Data: sources[rank]}), zeros(of), zeros(of)
					rooted := collective.Call{Kind: collective.Reduce, Op: reduce.Mean, Root: 20, Inputs: input}
					if rank == rooted.Root {
						rooted.Outputs = list(atRoot)
					}
					err := waitAll(m.start(&collective.Call{Kind: collective.AllReduce, Op: reduce.Mean, Inputs: input, Outputs: list(all)}),
						m.start(&rooted), m.barrier())
					if !bytes.Equal(all.Data, want.Data) || rank == rooted.Root && !bytes.Equal(atRoot.Data, want.Data) {
						err = cmp.Or(err, fmt.Errorf("the mean of %v is not in rank order", of))
					}
					return err
				})
			}
			expectFewLinks(t, members)
		})
	}
}

func expectFewLinks(t *testing.T, members []*member) {
	most := 0
	for _, m := range members {
		most = max(most, linksOf(m))
	}
	if t.Logf("the most links are %d", most); most > 32 {
		t.Errorf("a rank holds %d links", most)
	}
}

func TestSixtyFourRanksOnManyHostsHoldFewLinks(t *testing.T) {
	for _, perHost := range []int{1, 8} {
		t.Run(fmt.Sprint(perHost, " a host"), func(t *testing.T) {
			var hosts []string
			for rank := range 64 {
				hosts = append(hosts, strconv.Itoa(rank/perHost))
			}
			members := startJob(t, layout{64, 0, "auto"}, hosts...).open()
			each(t, members, func(rank int, m *member) error {
				small, large := summed(floats(9), rank), summed(floats(4*chunk), rank)
				err := waitAll(allReduce(m, "", small), allReduce(m, "", large), m.barrier())
				return cmp.Or(err, holds(small, series(0, 64)...), holds(large, series(0, 64)...))
			})
			expectFewLinks(t, members)
		})
	}
}
