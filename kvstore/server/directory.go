package server

import (
	"fmt"
	"slices"

	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// directory gives each key its ID and layout, and chooses whose value is stored. Only a group's first server uses its own.
type directory struct {
	balancer    placement.Balancer
	byName      map[string]*listing
	uncommitted map[string]*listing
	lastID      uint32
}

type listing struct {
	// layout is nil until a creator has been chosen.
	layout    *protocol.Layout
	creator   int
	committed bool
	waiting   []declaration
}

// declaration is a member's init of a key. Its layout has no ID or parts.
type declaration struct {
	member int
	layout protocol.Layout
}

func newDirectory(servers int) directory {
	return directory{balancer: make(placement.Balancer, servers), byName: map[string]*listing{}, uncommitted: map[string]*listing{}}
}

func (d *directory) handle(g *group, sender int, frame *wire.Frame) (err error) {
	reader := wire.Read(frame.Meta)
	name := reader.Text()
	key := d.byName[name]
	if frame.Kind == protocol.Commit {
		if key == nil || key.layout == nil || key.creator != sender {
			return wire.Malformed("key %s was committed by a member that did not create it", name)
		}
		key.committed = true
	} else {
		declared := declaration{member: sender, layout: protocol.Layout{Name: name}}
		if declared.layout.Spec, declared.layout.Table, err = protocol.ReadForm(&reader); err != nil {
			return err
		}
		if key == nil && len(d.byName) >= protocol.MaxKeys {
			g.fail(status.Errorf(status.Resource, "its workers made more than the limit of %d keys in store %d; "+
				"init the same keys on every worker", protocol.MaxKeys, g.CustomerID))
			return nil
		}
		if key == nil {
			key = new(listing)
			d.byName[name], d.uncommitted[name] = key, key
		}
		key.waiting = append(key.waiting, declared)
	}
	d.consider(g, name, key)
	return nil
}

// reconsider follows a change of members.
func (d *directory) reconsider(g *group) {
	for name, key := range d.uncommitted {
		// What a departed creator sent stays unused, under an ID that nobody else is given.
		if key.layout != nil && g.members[key.creator].gone {
			key.layout = nil
		}
		key.waiting = slices.DeleteFunc(key.waiting, func(declared declaration) bool { return g.members[declared.member].gone })
		d.consider(g, name, key)
	}
}

func (d *directory) consider(g *group, name string, key *listing) {
	if key.committed {
		for _, declared := range key.waiting {
			key.answer(g, declared.member, 0)
		}
		key.waiting = nil
		delete(d.uncommitted, name)
		return
	}
	// That is member 0, unless the group is elastic. If there is none, a replacement will do.
	senior := g.roll.Senior()
	at := slices.IndexFunc(key.waiting, func(declared declaration) bool { return declared.member == senior || senior < 0 })
	if key.layout == nil && at >= 0 {
		d.appoint(g, key, key.waiting[at])
		key.waiting = slices.Delete(key.waiting, at, at+1)
	}
	if departure := g.departure(0); departure != nil {
		for _, declared := range key.waiting {
			g.postFailure(declared.member, g.header(protocol.Failure, 0), fmt.Errorf("init of key %s cannot complete: %w", name, departure))
		}
		key.waiting = nil
	}
}

func (d *directory) appoint(g *group, key *listing, creator declaration) {
	layout := &creator.layout
	if layout.ID, layout.Parts = d.lastID, protocol.PlaceTable(len(d.balancer)); layout.Table == nil {
		layout.Parts = d.balancer.Place(layout.Spec)
	}
	key.layout, key.creator = layout, creator.member
	d.lastID++
	key.answer(g, creator.member, protocol.Creator)
}

func (l *listing) answer(g *group, member int, flags uint16) {
	frame := wire.Frame{Header: g.header(protocol.Placed, l.layout.ID), Meta: l.layout.Append(nil)}
	frame.Flags = flags
	g.post(member, &frame)
}
