package rdma

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
)

func sorted(plan [][]route) string {
	for _, routes := range plan {
		slices.SortFunc(routes, func(a, b route) int { return cmp.Compare(a.own, b.own) })
	}
	return fmt.Sprint(plan)
}

func TestInfiniBandPortsComeBeforeTheEthernetPortOfTheJob(t *testing.T) {
	sources, err := sourcesOf(mixedHost(), Options{}, "10.0.0.1", "eth0")
	if err != nil {
		t.Fatal(err)
	}
	own := offer{Ports: offerOf(sources), MostRails: mostRails, Lot: 2}
	var first []string
	for _, r := range planRoutes(own, offer{Ports: own.Ports, MostRails: mostRails})[0] {
		first = append(first, sources[r.own].device+" to "+sources[r.peer].device)
	}
	if want := []string{"ib1 to ib1", "ib2 to ib2"}; !slices.Equal(first, want) {
		t.Errorf("the first attempt is %v, want %v", first, want)
	}
}

func TestPlans(t *testing.T) {
	ib := func(gigabits int) offeredPort {
		return offeredPort{infiniBand, 1000 * gigabits, netip.MustParseAddr("fe80::1"), 64, false}
	}
	ethernet := func(gigabits int, address string) offeredPort {
		return offeredPort{roce, 1000 * gigabits, netip.MustParseAddr("::ffff:" + address), 120, false}
	}
	management := ethernet(10, "10.9.0.1")
	management.CarriesJob = true
	type ports = []offeredPort
	for name, c := range map[string]struct {
		own, peer ports
		want      string
	}{
		"a peer with only Ethernet": {ports{ib(200), management}, ports{management}, "[[{1 0}]]"},
		"no common fabric":          {ports{ib(200)}, ports{management}, "[]"},
		"faster Ethernet":           {ports{ib(56), ethernet(400, "10.0.0.1")}, ports{ib(56), ethernet(400, "10.0.0.2")}, "[[{1 1}] [{0 0}]]"},
		"InfiniBand wins a tie":     {ports{ethernet(100, "10.0.0.1"), ib(100)}, ports{ib(100), ethernet(100, "10.0.0.2")}, "[[{1 0}] [{0 1}]]"},
		"ports add up": {ports{ib(100), ib(100), ethernet(150, "10.0.0.1")}, ports{ethernet(150, "10.0.0.2"), ib(100), ib(100)},
			"[[{0 1} {1 2}] [{0 2} {1 1}] [{2 0}]]"},
		"subnets that are cabled crosswise": {ports{ethernet(100, "10.0.0.1"), ethernet(100, "10.0.1.1")},
			ports{ethernet(100, "10.0.1.2"), ethernet(100, "10.0.0.2")}, "[[{0 1} {1 0}] [{0 0} {1 1}]]"},
		"the job's port is the last resort": {ports{ib(200), ib(200), ethernet(100, "10.0.0.1"), management},
			ports{ib(200), ib(200), ethernet(100, "10.0.0.2"), management}, "[[{0 0} {1 1}] [{0 1} {1 0}] [{2 2}] [{3 3}]]"},
	} {
		if got := sorted(planRoutes(offer{c.own, mostRails, 1}, offer{c.peer, mostRails, 0})); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestBothEndsMakeOnePlanAndLinksTogetherUseEveryPort(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	anyOffer := func() offer {
		made := offer{MostRails: 1 + random.IntN(mostRails), Lot: random.Uint64()}
		for range random.IntN(10) {
			gid := netip.MustParseAddr(fmt.Sprintf("::ffff:10.0.%d.%d", random.IntN(3), 1+random.IntN(9)))
			made.Ports = append(made.Ports, offeredPort{[]string{infiniBand, roce}[random.IntN(2)], 100 << random.IntN(3), gid, 120, random.IntN(5) == 0})
		}
		return made
	}
	for range 2000 {
		a, b := anyOffer(), anyOffer()
		ours, theirs := planRoutes(a, b), planRoutes(b, a)
		mirrored := func(x, y route) bool { return x == route{y.peer, y.own} }
		if !slices.EqualFunc(ours, theirs, func(x, y []route) bool { return slices.EqualFunc(x, y, mirrored) }) {
			t.Fatalf("the ends plan %v and %v", ours, theirs)
		}
		for _, routes := range ours {
			if _, shared := match(routes); len(shared) > 0 || len(routes) == 0 || len(routes) > min(a.MostRails, b.MostRails) {
				t.Fatalf("an attempt is %v", routes)
			}
		}
	}
	ports, used := slices.Repeat([]offeredPort{{Fabric: infiniBand}}, 4), map[route]bool{}
	for range 100 {
		used[planRoutes(offer{ports, 1, random.Uint64()}, offer{ports, 1, random.Uint64()})[0][0]] = true
	}
	if len(used) != len(ports) {
		t.Errorf("links of one rail took %v", used)
	}
}
