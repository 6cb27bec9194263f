package tracker

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"testing"
	"time"
)

var now = time.Unix(1000, 0)

// fetcher is the n-th reader, on one of the hosts. Nothing dials its address.
func fetcher(n, host int, bytes int64) *entry {
	from := netip.AddrFrom4([4]byte{192, 0, 2, byte(host)})
	e := &entry{Join: Join{Version: 1, Own: Lead{netip.AddrPortFrom(from, uint16(n+1)), uint64(n)}, Bytes: bytes}, host: fmt.Sprint(host), from: from}
	for i := range e.Sample {
		e.Sample[i] = uint64(i + 1)
	}
	return e
}

func shape(t *tracker) (roots, deepest, widest int) {
	followers := map[*entry]int{}
	for _, e := range t.entries {
		depth := 0
		for at := e; at.leader != nil; at = at.leader {
			depth++
		}
		deepest = max(deepest, depth)
		followers[e.leader]++
		if e.leader != nil {
			widest = max(widest, followers[e.leader])
		}
	}
	return followers[nil], deepest, widest
}

func TestLargeFetchesFormAChainAndSmallOnesATree(t *testing.T) {
	for _, test := range []struct {
		readers, bytes, deepest, widest int
	}{{8, 64 << 20, 7, 1}, {200, 1 << 30, 199, 1}, {200, 16 << 20, 72, 2}, {200, 1 << 20, 10, 3}, {200, 0, 6, 4}} {
		all := new(tracker)
		for n := range test.readers {
			all.join(fetcher(n, n, int64(test.bytes)), now)
		}
		if roots, deepest, widest := shape(all); roots != 1 || deepest > test.deepest || widest > test.widest {
			t.Errorf("%+v gave %d roots, a depth of %d and a width of %d", test, roots, deepest, widest)
		}
	}
}

func TestAChainClosesOverAReaderThatIsLeft(t *testing.T) {
	all := new(tracker)
	for n := range 6 {
		all.join(fetcher(n, n, 1<<30), now)
	}
	if lead := all.rejoin(all.entries[4], now); lead.Offer != 2 {
		t.Errorf("the follower of reader 3 now follows reader %d", lead.Offer)
	}
}

func TestEachHostGetsOneCopy(t *testing.T) {
	all, incoming, outgoing := new(tracker), map[string]int{}, map[string]int{}
	for n := range 32 {
		e := fetcher(n, n%4, 1<<30)
		all.join(e, now)
		if e.leader == nil || e.leader.host != e.host {
			incoming[e.host]++
		}
		if e.leader != nil && e.leader.host != e.host {
			outgoing[e.leader.host]++
		}
	}
	for host, copies := range incoming {
		if copies != 1 || outgoing[host] > 1 {
			t.Errorf("host %s gets %d copies and sends %d", host, copies, outgoing[host])
		}
	}
}

func TestOnlyAUsefulReaderIsNamed(t *testing.T) {
	loopback := netip.MustParseAddrPort("127.0.0.1:1")
	for name, test := range map[string]struct {
		change              func(*tracker, *entry)
		ownHost, otherHosts bool
	}{
		"alike":              {func(*tracker, *entry) {}, true, true},
		"of another version": {func(_ *tracker, e *entry) { e.Version++ }, false, false},
		"a little unlike":    {func(_ *tracker, e *entry) { e.Sample[3] = 99 }, true, true},
		"unlike":             {func(_ *tracker, e *entry) { clear(e.Sample[:9]) }, false, false},
		"not listening":      {func(_ *tracker, e *entry) { e.Own = Lead{} }, false, false},
		"on loopback":        {func(_ *tracker, e *entry) { e.Own.Address, e.from = loopback, loopback.Addr() }, true, false},
		"behind a NAT":       {func(_ *tracker, e *entry) { e.Own.Address = netip.MustParseAddrPort("192.0.2.200:1") }, true, false},
		"just finished":      {func(all *tracker, e *entry) { all.finish(e, true, now) }, true, true},
		"long finished":      {func(all *tracker, e *entry) { all.finish(e, true, now.Add(-Linger)) }, false, false},
		"finished and full":  {func(all *tracker, e *entry) { all.finish(e, false, now) }, false, false},
		"gone":               {func(all *tracker, e *entry) { (&membership{all, e}).Close() }, false, false},
		"fetching again": {func(all *tracker, _ *entry) {
			again := fetcher(0, 0, 1)
			again.Version++
			all.join(again, now)
		}, false, false},
	} {
		for host, want := range []bool{test.ownHost, test.otherHosts} {
			all, first := new(tracker), fetcher(0, 0, 1<<20)
			all.join(first, now)
			test.change(all, first)
			if lead := all.join(fetcher(1, host, 1<<20), now); lead.Address.IsValid() != want {
				t.Errorf("with a reader that is %s, one on host %d got %v", name, host, lead)
			}
		}
	}
}

func TestTheSamePiecesArePreferredToAShorterPath(t *testing.T) {
	all := new(tracker)
	for n := range 3 {
		e := fetcher(n, n, 0)
		e.Sample[0] = uint64(100 + n)
		all.join(e, now)
	}
	last := fetcher(3, 3, 0)
	last.Sample[0] = 102
	if lead := all.join(last, now); lead.Offer != 2 {
		t.Errorf("it follows reader %d", lead.Offer)
	}
}

func TestChurnMakesNoCycleAndLeavesNoState(t *testing.T) {
	random, all, order := rand.New(rand.NewPCG(1, 2)), new(tracker), map[*entry]int{}
	for n := range 2000 {
		joined := fetcher(n, random.IntN(9), 1<<random.IntN(30))
		order[joined] = n
		all.join(joined, now)
		switch e := all.entries[random.IntN(len(all.entries))]; {
		case len(all.entries) > 30:
			all.remove(e)
		case random.IntN(2) == 0:
			if left := e.leader; all.rejoin(e, now).Address.IsValid() && e.leader == left {
				t.Fatal("a reader was sent back to the leader that it left")
			}
		}
		for _, e := range all.entries {
			if e.leader != nil && order[e.leader] >= order[e] {
				t.Fatalf("reader %d follows reader %d", order[e], order[e.leader])
			}
		}
	}
	for e := range order {
		(&membership{all, e}).Close()
	}
	if len(all.entries) > 0 {
		t.Errorf("%d entries outlive their sessions", len(all.entries))
	}
}
