package directory

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// rememberedDrops bounds the dropped keys whose parts are told again at each epoch, in case the first word was lost.
const rememberedDrops = 256

// Catalog is what the directory of a replicated group has committed. It leaves out who waits for a layout, since those
// members declare the key again at a new epoch. The zero value is empty.
type Catalog struct {
	nextID uint32
	// listings are encoded, by name. In a record, an empty one has been deleted.
	listings map[string][]byte
	// incarnations are those of the members that the listings name.
	incarnations map[int]int
	drops        [][]byte
}

// Encode makes the record that turns an empty catalog into this one.
func (c *Catalog) Encode() []byte {
	fields := wire.Fields(nil).Int(int(c.nextID)).Int(len(c.listings))
	for _, name := range slices.Sorted(maps.Keys(c.listings)) {
		fields = fields.Text(name).Bytes(c.listings[name])
	}
	fields = fields.Int(len(c.incarnations))
	for _, member := range slices.Sorted(maps.Keys(c.incarnations)) {
		fields = fields.Int(member).Int(c.incarnations[member])
	}
	for _, drop := range c.drops {
		fields = fields.Bytes(drop)
	}
	return fields
}

// Apply takes a record from Encode or Directory.Record.
func (c *Catalog) Apply(record []byte) error {
	if c.listings == nil {
		c.listings, c.incarnations = map[string][]byte{}, map[int]int{}
	}
	reader := wire.Read(record)
	c.nextID = uint32(reader.Int(math.MaxUint32))
	for range reader.Int(len(record)) {
		if name, encoded := reader.Text(), reader.Bytes(); len(encoded) > 0 {
			c.listings[name] = slices.Clone(encoded)
		} else {
			delete(c.listings, name)
		}
	}
	for range reader.Int(len(record)) {
		member := reader.Int(math.MaxInt)
		c.incarnations[member] = reader.Int(math.MaxInt)
	}
	for len(reader.Rest()) > 0 {
		c.drops = append(c.drops[max(0, len(c.drops)+1-rememberedDrops):], slices.Clone(reader.Bytes()))
	}
	return reader.Err()
}

// Restore makes the directory of a new epoch, which takes messages that it has had before. It forgets what was begun by
// any session that gone names. The effects are still to be recorded and performed.
func Restore(from *Catalog, partitions placement.Map, members Members, async bool, gone func(protocol.Session) bool) (*Directory, Effects, error) {
	d := New(partitions, members, async)
	d.nextID, d.changed = from.nextID, map[string]bool{}
	var effects Effects
	for _, name := range slices.Sorted(maps.Keys(from.listings)) {
		key := d.add(name)
		if err := key.decode(from.listings[name]); err != nil {
			return nil, effects, err
		}
		if key.committed {
			delete(d.uncommitted, name)
			d.list(key)
		}
		d.balancer.Charge(key.layout.Grid, key.layout.Spec.DType, key.layout.Parts)
	}
	d.Reveal(d.Listed())
	for _, drop := range from.drops {
		reader := wire.Read(drop)
		dropped, err := protocol.Read[*protocol.Create](&reader)
		if err != nil {
			return nil, effects, err
		}
		effects.Drops = append(effects.Drops, dropped.Layout)
	}
	for _, member := range slices.Sorted(maps.Keys(from.incarnations)) {
		if gone(protocol.Session{Member: member, Incarnation: from.incarnations[member]}) {
			effects.Drops = append(effects.Drops, d.Forget(member).Drops...)
		}
	}
	return d, effects, nil
}

func (d *Directory) replicated() bool { return d.changed != nil }

func (d *Directory) touch(key *listing) {
	if d.replicated() {
		d.changed[key.name] = true
	}
}

// Record encodes what has changed in a restored directory since the last call, after messages from the given senders.
// Their effects must wait until it has committed.
func (d *Directory) Record(senders ...protocol.Session) []byte {
	changes := Catalog{nextID: d.nextID, listings: map[string][]byte{}, incarnations: map[int]int{}}
	for name := range d.changed {
		changes.listings[name] = d.byName[name].encode()
	}
	for _, sender := range senders {
		changes.incarnations[sender.Member] = sender.Incarnation
	}
	for _, layout := range d.dropped {
		changes.drops = append(changes.drops, protocol.Append(nil, &protocol.Create{Layout: layout}))
	}
	clear(d.changed)
	d.dropped = nil
	return changes.Encode()
}

// encode is empty for a key that is gone, or that has no layout.
func (key *listing) encode() []byte {
	if key == nil || key.layout == nil {
		return nil
	}
	fields := protocol.Append(nil, &protocol.Create{Layout: key.layout}).Int(key.creator).Bool(key.committed)
	fields = fields.Ints(slices.Sorted(maps.Keys(key.holders)))
	for _, member := range slices.Sorted(maps.Keys(key.released)) {
		fields = protocol.Append(fields.Int(member), &protocol.Release{Progress: key.released[member]})
	}
	return fields
}

func (key *listing) decode(encoded []byte) error {
	reader := wire.Read(encoded)
	create, err := protocol.Read[*protocol.Create](&reader)
	if err != nil {
		return err
	}
	key.layout, key.creator, key.committed = create.Layout, reader.Int(math.MaxInt), reader.Bool()
	for _, holder := range reader.Ints(math.MaxInt) {
		key.holders[holder] = struct{}{}
	}
	for err == nil && len(reader.Rest()) > 0 {
		member := reader.Int(math.MaxInt)
		var release *protocol.Release
		if release, err = protocol.Read[*protocol.Release](&reader); err == nil {
			key.released[member] = release.Progress
		}
	}
	return cmp.Or(err, reader.Err())
}

// repeats reports whether an earlier epoch has had a Commit or a Release.
func (d *Directory) repeats(sender int, message protocol.Message) bool {
	switch message := message.(type) {
	case *protocol.Commit:
		key := d.byName[message.Name]
		return key == nil || key.layout == nil || key.committed || key.layout.ID != message.ID
	case *protocol.Release:
		key := d.byName[message.Name]
		if key == nil || !key.committed {
			return true
		}
		_, holds := key.holders[sender]
		return !holds
	}
	return false
}
