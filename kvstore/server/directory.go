package server

import (
	"fmt"

	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// directory gives each key its ID and layout, once. Only a group's first server uses its own.
type directory struct {
	balancer placement.Balancer
	byName   map[string]*listing
	byID     []*listing
}

type listing struct {
	name      string
	layout    *protocol.Layout // nil until member 0 declares the key
	committed bool
	waiting   []int // members
}

func newDirectory(servers int) directory {
	return directory{balancer: make(placement.Balancer, servers), byName: map[string]*listing{}}
}

func (d *directory) handle(g *group, sender int, frame *wire.Frame) error {
	if frame.Kind == protocol.Commit {
		if int(frame.Key) >= len(d.byID) {
			return wire.Malformed("key %d was committed but never declared", frame.Key)
		}
		d.byID[frame.Key].commit(g)
		return nil
	}
	reader := wire.Read(frame.Meta)
	name := reader.Text()
	key := d.byName[name]
	if key == nil {
		key = &listing{name: name}
		d.byName[name] = key
	}
	if frame.Kind == protocol.Lookup {
		if key.waiting = append(key.waiting, sender); key.committed {
			key.commit(g)
		}
		key.checkStranded(g)
		return reader.Err()
	}
	spec, hashed, err := protocol.ReadForm(&reader)
	if err != nil || key.layout != nil {
		return wire.Malformed("key %s was declared badly, or twice", name)
	}
	key.layout = &protocol.Layout{Name: name, ID: uint32(len(d.byID)), Spec: spec, Table: hashed, Parts: protocol.PlaceTable(len(d.balancer))}
	if hashed == nil {
		key.layout.Parts = d.balancer.Place(spec)
	}
	d.byID = append(d.byID, key)
	key.answer(g, sender)
	return nil
}

func (l *listing) answer(g *group, member int) {
	g.post(member, &wire.Frame{Header: g.header(protocol.Placed, l.layout.ID), Meta: l.layout.Append(nil)})
}

func (l *listing) commit(g *group) {
	for _, member := range l.waiting {
		l.answer(g, member)
	}
	l.committed, l.waiting = true, nil
}

func (d *directory) checkStranded(g *group) {
	for _, key := range d.byName {
		key.checkStranded(g)
	}
}

func (l *listing) checkStranded(g *group) {
	if departure := g.departure(0); departure != nil {
		for _, member := range l.waiting {
			g.postFailure(member, g.header(protocol.Failure, 0), fmt.Errorf("init of key %s cannot complete: %w", l.name, departure))
		}
		l.waiting = nil
	}
}
