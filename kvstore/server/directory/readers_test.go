package directory

import (
	"testing"

	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

func TestReadersSeeAKeyOnlyOnceItsListingHasCommitted(t *testing.T) {
	restore := func(from *Catalog) *Directory {
		d, _, err := Restore(from, placement.NewMap([]int{1}), new(members), false, func(protocol.Session) bool { return false })
		if err != nil {
			t.Fatal(err)
		}
		return d
	}
	sees := func(d *Directory, wantSeen, wantBegun bool) {
		t.Helper()
		listed := 0
		for range d.Names(0) {
			listed++
		}
		if layout, begun := d.Lookup("7"); (layout != nil) != wantSeen || (listed == 1) != wantSeen || begun != wantBegun {
			t.Errorf("the layout is %v, begun is %t, and %d keys are listed", layout, begun, listed)
		}
	}
	var catalog Catalog
	d := restore(&catalog)
	sees(d, false, false)
	step(t, d, 0, declare("7"), "key 0 to 0 creator=true turn=0")
	sees(d, false, true)
	step(t, d, 0, &protocol.Commit{Name: "7"}, "")
	sees(d, false, true)
	if err := catalog.Apply(d.Record()); err != nil {
		t.Fatal(err)
	}
	d.Reveal(d.Listed())
	sees(d, true, false)
	sees(restore(&catalog), true, false)
}
