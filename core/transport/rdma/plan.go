package rdma

import (
	"cmp"
	"net/netip"
	"slices"
)

const (
	// mostRails bounds the ports of one link, and mostOffered those that an end tells the other of.
	mostRails, mostOffered = 8, 64
	// An attempt that fails costs a probe's time limit, so few are made, and a second fabric gets its turn.
	mostAttempts, attemptsPerFabric = 3, 2
)

// offer is what one end of a link has.
type offer struct {
	Ports []offeredPort `json:"ports"`
	// MostRails is how many of them it can afford for one link.
	MostRails int `json:"most_rails"`
	// Lot is random. The end with the greater one leads.
	Lot uint64 `json:"lot"`
}

type offeredPort struct {
	Fabric     string     `json:"fabric"`
	Megabits   int        `json:"megabits"`
	GID        netip.Addr `json:"gid"`
	SubnetBits int        `json:"subnet_bits"`
	CarriesJob bool       `json:"carries_job,omitempty"`
}

func offerOf(sources []source) (ports []offeredPort) {
	for _, s := range sources[:min(len(sources), mostOffered)] {
		ports = append(ports, offeredPort{s.fabric, s.megabits, s.gid, s.subnetBits, s.carriesJob()})
	}
	return ports
}

// route is a port of each end, as indexes into their offers.
type route struct{ own, peer int }

// class is the routes that can share a link. Each gets as many bytes as the others, so they have one rate.
type class struct {
	fabric   string
	megabits int
}

// An attempt is routes that share no port, to be probed together.
type attempt struct {
	class
	routes []route
}

// planRoutes lists the attempts to make, in order, until one has a route that works. Both ends get the same.
func planRoutes(own, peer offer) [][]route {
	if own.Lot < peer.Lot {
		plan := planRoutes(peer, own)
		for _, routes := range plan {
			for i, r := range routes {
				routes[i] = route{r.peer, r.own}
			}
		}
		return plan
	}
	var attempts []attempt
	for of, routes := range classify(own.Ports, peer.Ports) {
		for i := 0; i < attemptsPerFabric && len(routes) > 0; i++ {
			var matched []route
			matched, routes = match(routes)
			// A link that cannot have every port begins at its own, so that the links together use them all.
			first := int(own.Lot % uint64(len(matched)))
			matched = slices.Concat(matched[first:], matched[:first])
			attempts = append(attempts, attempt{of, matched[:min(len(matched), max(1, min(own.MostRails, peer.MostRails)))]})
		}
	}
	slices.SortStableFunc(attempts, func(a, b attempt) int {
		return cmp.Or(cmp.Compare(b.megabits*len(b.routes), a.megabits*len(a.routes)),
			cmp.Compare(a.fabric, b.fabric), // which puts InfiniBand before RoCE
			cmp.Compare(b.megabits, a.megabits))
	})
	var plan [][]route
	for _, each := range attempts[:min(len(attempts), mostAttempts)] {
		plan = append(plan, each.routes)
	}
	// The ports that carry the job's TCP are known to be connected, so they are always tried.
	carriesJob := func(p offeredPort) bool { return p.CarriesJob }
	known := route{slices.IndexFunc(own.Ports, carriesJob), slices.IndexFunc(peer.Ports, carriesJob)}
	if min(known.own, known.peer) >= 0 && compatible(own.Ports[known.own], peer.Ports[known.peer]) && !slices.Contains(slices.Concat(plan...), known) {
		plan = append(plan, []route{known})
	}
	return plan
}

func compatible(a, b offeredPort) bool {
	return a.Fabric == b.Fabric && a.GID.Is4In6() == b.GID.Is4In6()
}

// classify lists the routes of each class, the likeliest to work first. That is within a subnet, and then between
// ports of the same position, since hosts tend to be cabled alike.
func classify(own, peer []offeredPort) map[class][]route {
	classes := map[class][]route{}
	for i, a := range own {
		for j, b := range peer {
			if compatible(a, b) {
				of := class{a.Fabric, min(a.Megabits, b.Megabits)}
				classes[of] = append(classes[of], route{i, j})
			}
		}
	}
	position := func(ports []offeredPort, at int) (earlier int) {
		for _, p := range ports[:at] {
			if p.Fabric == ports[at].Fabric && p.Megabits == ports[at].Megabits {
				earlier++
			}
		}
		return earlier
	}
	doubt := func(r route) int {
		apart := position(own, r.own) - position(peer, r.peer)
		if netip.PrefixFrom(own[r.own].GID, own[r.own].SubnetBits).Contains(peer[r.peer].GID) {
			return max(apart, -apart)
		}
		return mostOffered + max(apart, -apart)
	}
	for _, routes := range classes {
		slices.SortStableFunc(routes, func(a, b route) int { return cmp.Compare(doubt(a), doubt(b)) })
	}
	return classes
}

// match takes each route in turn whose ports are both still free.
func match(routes []route) (matched, rest []route) {
	for _, r := range routes {
		if slices.ContainsFunc(matched, func(taken route) bool { return taken.own == r.own || taken.peer == r.peer }) {
			rest = append(rest, r)
		} else {
			matched = append(matched, r)
		}
	}
	return matched, rest
}
