package server

import (
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// Routes say which loop serves each partition of a group, in one epoch.
type Routes struct {
	// Epoch is as frames have it.
	Epoch     uint16
	Primaries []scheduler.Copy
}

// staticMap is that of a group with one copy.
func staticMap(site *node.Site, servers []int) placement.Map {
	loops := make([]int, len(servers))
	for position, server := range servers {
		loops[position] = site.Loops(server)
	}
	return placement.NewMap(loops)
}

// StaticRoutes are those of a group with one copy, which never change.
func StaticRoutes(site *node.Site, servers []int) Routes {
	routes := Routes{Epoch: protocol.StaticEpoch}
	for _, owner := range staticMap(site, servers).Owners {
		routes.Primaries = append(routes.Primaries, scheduler.Copy{Node: servers[owner.Server], Loop: owner.Loop})
	}
	return routes
}

// RoutesOf are those of a replicated group.
func RoutesOf(m *scheduler.Map) Routes {
	routes := Routes{Epoch: protocol.EpochOnWire(m.Epoch)}
	for _, partition := range m.Partitions {
		routes.Primaries = append(routes.Primaries, partition.Primary)
	}
	return routes
}

// Loops lists each primary once.
func (r Routes) Loops() (loops []scheduler.Copy) {
	seen := map[scheduler.Copy]bool{}
	for _, primary := range r.Primaries {
		if !seen[primary] {
			seen[primary] = true
			loops = append(loops, primary)
		}
	}
	return loops
}

// VersionPartitions lists those that hold a store's versions: one for each loop that keys are balanced for, with the
// servers in turn. It is the same in every epoch and for every size, so a block is always where its last content is.
func VersionPartitions(site *node.Site, servers []int, routes Routes) []int {
	if routes.Epoch == protocol.StaticEpoch {
		return staticMap(site, servers).OnePerOwner()
	}
	return placement.SpreadMap(len(routes.Primaries), len(servers)).OnePerOwner()
}
