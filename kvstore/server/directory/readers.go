package directory

import (
	"iter"

	"github.com/gradwire/gradwire/kvstore/protocol"
)

// Empty reports whether no key has been committed.
func (c *Catalog) Empty() bool { return len(c.listings) == 0 }

// list takes a key that has been committed. Only a user's is shown to readers, and that is never dropped.
func (d *Directory) list(key *listing) {
	if key.position > 0 || !protocol.IsUserKey(key.name) {
		return
	}
	d.listed = append(d.listed, key)
	key.position = len(d.listed)
	if !d.replicated() {
		d.revealed = len(d.listed)
	}
}

// Listed counts the users' keys, for Reveal.
func (d *Directory) Listed() int { return len(d.listed) }

// Reveal shows readers so many keys of a replicated group, once the records that list them have committed.
func (d *Directory) Reveal(count int) { d.revealed = max(d.revealed, count) }

// Names gives the keys that readers see, with their positions, from the one at first on.
func (d *Directory) Names(first int) iter.Seq2[int, string] {
	return func(yield func(int, string) bool) {
		for at := max(first, 0); at < d.revealed && yield(at, d.listed[at].name); at++ {
		}
	}
}

// Lookup gives a nil layout for a key that readers do not see. begun says that it is being made.
func (d *Directory) Lookup(name string) (layout *protocol.Layout, begun bool) {
	switch key := d.byName[name]; {
	case key == nil || !protocol.IsUserKey(name):
		return nil, false
	case key.position == 0 || key.position > d.revealed:
		return nil, key.layout != nil
	default:
		return key.layout, false
	}
}
