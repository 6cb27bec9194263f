package scheduler

import (
	"slices"
	"testing"
)

func TestEachNodeGetsItsShareOfTheCoresThatItMayUse(t *testing.T) {
	on := func(machine, affinity string) Application {
		return Application{Cores: Cores{Machine: machine, Affinity: affinity}}
	}
	limited := func(quota float64, cgroup string) Application {
		return Application{Cores: Cores{Machine: "a", Affinity: "ffffffff", Quota: quota, Cgroup: cgroup}}
	}
	choosing := on("a", "3")
	choosing.Contact.Loops = 5
	for name, c := range map[string]struct {
		nodes         []Application
		shares, loops []int
	}{
		"alone":                 {[]Application{on("a", "ff")}, []int{8}, []int{1}},
		"one machine":           {[]Application{on("a", "ff"), on("a", "ff"), on("a", "ff")}, []int{2, 2, 2}, []int{2, 2, 2}},
		"two machines":          {[]Application{on("a", "f"), on("b", "ffff")}, []int{4, 16}, []int{4, 8}},
		"pinned to a core each": {[]Application{on("a", "1"), on("a", "2"), on("a", "01")}, []int{1, 1, 1}, []int{1, 1, 1}},
		"pinned to one core":    {[]Application{on("a", "4"), on("a", "4")}, []int{0, 0}, []int{1, 1}},
		"overlapping in part":   {[]Application{on("a", "3"), on("a", "c"), on("a", "ff")}, []int{1, 1, 2}, []int{1, 1, 2}},
		"one quota":             {[]Application{limited(1, "x"), limited(1, "x")}, []int{0, 0}, []int{1, 1}},
		"a quota each":          {[]Application{limited(2.5, "x"), limited(64, "y")}, []int{2, 16}, []int{2, 8}},
		"its own choice":        {[]Application{choosing, on("b", "3")}, []int{2, 2}, []int{5, 2}},
	} {
		var roster Roster
		var cores []Cores
		for _, application := range c.nodes {
			roster.Contacts = append(roster.Contacts, application.Contact)
			cores = append(cores, application.Cores)
		}
		var shares, loops []int
		for node := range roster.Contacts {
			roster.shareCores(node, cores, byMachine(cores)[cores[node].Machine])
			shares, loops = append(shares, roster.Contacts[node].Share), append(loops, roster.Contacts[node].Loops)
		}
		if !slices.Equal(shares, c.shares) || !slices.Equal(loops, c.loops) {
			t.Errorf("%s: shares %v and loops %v, want %v and %v", name, shares, loops, c.shares, c.loops)
		}
	}
}
