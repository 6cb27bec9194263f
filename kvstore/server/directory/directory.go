// Package directory gives each of a group's keys its ID and layout, and chooses the member whose value is stored.
// It is pure logic: each method returns the messages to send.
//
// A key is visible to members other than its creator only once every part has its first value.
// An ID is never given twice, so what a departed creator sent cannot be mistaken for a later key.
package directory

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// Members is what the directory must know of its group.
type Members interface {
	// Senior is the member whose values are stored, or -1 if any may be.
	Senior() int
	// Departure is nil unless the group cannot go on without the member, which has left.
	Departure(member int) error
}

// Effects are what the directory's owner must do.
type Effects struct {
	Sends []Send
	// Drops are keys whose shards must be freed.
	Drops []*protocol.Layout
}

// Send is a message for a member.
type Send struct {
	To      int
	Message protocol.Message
}

// Directory is one group's.
type Directory struct {
	members     Members
	async       bool
	balancer    *placement.Balancer
	byName      map[string]*listing
	uncommitted map[string]*listing
	nextID      uint32
	// listed has the users' keys in the order of their commits. Readers see the first revealed of them.
	listed   []*listing
	revealed int
	// In a replicated group: the names of the listings, and the keys, that the next record has to tell of.
	changed map[string]bool
	dropped []*protocol.Layout
}

type listing struct {
	name string
	// layout is nil until a creator has been chosen.
	layout    *protocol.Layout
	creator   int
	committed bool
	position  int // in Directory.listed, counting from 1, or 0
	waiting   []declaration
	// Only keys behind all-reduces have these: the members that know the key, and where the others had got to.
	holders  map[int]struct{}
	released map[int]protocol.Progress
}

type declaration struct {
	member int
	form   protocol.Form
}

// New makes an empty directory.
func New(partitions placement.Map, members Members, async bool) *Directory {
	return &Directory{
		members: members, async: async, balancer: placement.NewBalancer(partitions),
		byName: map[string]*listing{}, uncommitted: map[string]*listing{},
	}
}

// ErrFull refuses a key past protocol.MaxKeys.
var ErrFull = errors.New("too many keys")

// Step handles a Declare, Commit or Release. Any error but ErrFull means that the sender broke the protocol.
func (d *Directory) Step(sender int, message protocol.Message) (effects Effects, err error) {
	if d.replicated() && d.repeats(sender, message) {
		return effects, nil
	}
	switch message := message.(type) {
	case *protocol.Declare:
		key := d.byName[message.Name]
		if key == nil && len(d.byName) >= protocol.MaxKeys {
			return effects, ErrFull
		}
		if key == nil {
			key = d.add(message.Name)
		}
		if key.holders != nil {
			key.holders[sender] = struct{}{}
			d.touch(key)
		}
		if !key.committed && key.layout != nil && key.creator == sender {
			// Its appointment was lost with an earlier epoch.
			effects.Sends = append(effects.Sends, Send{sender, &protocol.Placed{Layout: key.layout, Creator: true}})
			break
		}
		key.waiting = append(key.waiting, declaration{sender, message.Form})
		d.consider(key, &effects)
	case *protocol.Commit:
		key := d.byName[message.Name]
		if key == nil || key.layout == nil || key.creator != sender {
			return effects, wire.Malformed("key %s was committed by a member that did not create it", message.Name)
		}
		key.committed = true
		d.list(key)
		d.touch(key)
		delete(d.uncommitted, key.name)
		d.consider(key, &effects)
	case *protocol.Release:
		key := d.byName[message.Name]
		if key == nil || !key.committed || key.holders == nil {
			return effects, wire.Malformed("key %s cannot be released", message.Name)
		}
		key.released[sender] = message.Progress
		d.release(key, sender, &effects)
	}
	return effects, nil
}

func (d *Directory) add(name string) *listing {
	key := &listing{name: name}
	if strings.HasPrefix(name, protocol.ReductionPrefix) {
		key.holders = map[int]struct{}{}
		key.released = map[int]protocol.Progress{}
	}
	d.byName[name] = key
	d.uncommitted[name] = key
	return key
}

func (d *Directory) release(key *listing, holder int, effects *Effects) {
	delete(key.holders, holder)
	d.touch(key)
	if len(key.holders) == 0 && key.committed {
		delete(d.byName, key.name)
		d.drop(key, effects)
	}
}

// drop frees a key's shards.
func (d *Directory) drop(key *listing, effects *Effects) {
	if key.layout.Table == nil {
		d.balancer.Release(key.layout.Grid, key.layout.Spec.DType, key.layout.Parts)
	}
	effects.Drops = append(effects.Drops, key.layout)
	d.touch(key)
	if d.replicated() {
		d.dropped = append(d.dropped, key.layout)
	}
}

// Forget drops what an elastic group's departed member had begun. Changed must follow.
func (d *Directory) Forget(member int) (effects Effects) {
	for _, name := range slices.Sorted(maps.Keys(d.byName)) {
		key := d.byName[name]
		key.waiting = slices.DeleteFunc(key.waiting, func(declared declaration) bool { return declared.member == member })
		if !key.committed && key.layout != nil && key.creator == member {
			d.drop(key, &effects)
			key.layout = nil
		}
		if key.holders != nil {
			delete(key.released, member)
			d.release(key, member, &effects)
		}
	}
	return effects
}

// Changed follows a change of members.
func (d *Directory) Changed() (effects Effects) {
	for _, name := range slices.Sorted(maps.Keys(d.uncommitted)) {
		d.consider(d.uncommitted[name], &effects)
	}
	return effects
}

func (d *Directory) consider(key *listing, effects *Effects) {
	if key.committed {
		for _, declared := range key.waiting {
			effects.Sends = append(effects.Sends, Send{declared.member, &protocol.Placed{Layout: key.layout, Progress: key.released[declared.member]}})
		}
		key.waiting = nil
		return
	}
	senior := d.members.Senior()
	at := slices.IndexFunc(key.waiting, func(declared declaration) bool { return declared.member == senior || senior < 0 })
	if key.layout == nil && at >= 0 {
		d.appoint(key, key.waiting[at])
		key.waiting = slices.Delete(key.waiting, at, at+1)
		effects.Sends = append(effects.Sends, Send{key.creator, &protocol.Placed{Layout: key.layout, Creator: true}})
	}
	if departure := d.members.Departure(0); departure != nil {
		failure := &protocol.Failure{Cause: fmt.Errorf("init of key %s cannot complete: %w", key.name, departure)}
		for _, declared := range key.waiting {
			effects.Sends = append(effects.Sends, Send{declared.member, failure})
		}
		key.waiting = nil
	}
}

func (d *Directory) appoint(key *listing, creator declaration) {
	layout := &protocol.Layout{Name: key.name, ID: d.nextID, Form: creator.form}
	layout.Grid = placement.GridOf(layout.Spec, d.async && !layout.IsReduction())
	d.nextID++
	if layout.Table != nil {
		layout.Parts = d.balancer.PlaceTable(layout.Table.Budgeted() || layout.Table.Tiered())
	} else {
		layout.Parts = d.balancer.Place(layout.Grid, layout.Spec.DType)
	}
	key.layout = layout
	key.creator = creator.member
	d.touch(key)
}
