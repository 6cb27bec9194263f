// Package reads has the requests that readers make of a store. A job's servers answer them, and so does a checkpoint.
package reads

import (
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// At names the primary of one partition, as a reader last heard of it. Every request about a partition begins with it.
// A host that is not that primary, or not in that epoch, answers gateway.NotHere.
type At struct {
	Group     uint64
	Epoch     uint16
	Partition int
	Loop      int
}

// Route is where a partition is served.
type Route struct {
	At
	Address string
}

// RoutesOf gives the route of each of a store's partitions.
func RoutesOf(found *scheduler.Location) (routes []Route, err error) {
	add := func(epoch uint16, primary scheduler.Copy) {
		routes = append(routes, Route{At{found.Group, epoch, len(routes), primary.Loop}, found.Contacts[primary.Node].TCP})
	}
	if found.Map != nil {
		whole, err := found.Map.Apply(nil)
		if err != nil {
			return nil, err
		}
		for _, partition := range whole.Partitions {
			add(protocol.EpochOnWire(whole.Epoch), partition.Primary)
		}
		return routes, nil
	}
	var loops []int
	for _, server := range found.Servers {
		loops = append(loops, max(found.Contacts[server].Loops, 1))
	}
	if len(loops) == 0 {
		return nil, wire.Malformed("a store's location names no server")
	}
	for _, owner := range placement.NewMap(loops).Owners {
		add(protocol.StaticEpoch, scheduler.Copy{Node: found.Servers[owner.Server], Loop: owner.Loop})
	}
	return routes, nil
}
