package directory

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

type members struct {
	senior    int
	departure error
}

func (m *members) Senior() int         { return m.senior }
func (m *members) Departure(int) error { return m.departure }

func declare(name string) *protocol.Declare {
	return &protocol.Declare{Name: name, Form: protocol.Form{Spec: tensor.Spec{DType: tensor.Float32, Shape: []int64{3}}}}
}

func want(t *testing.T, effects Effects, expected string) {
	t.Helper()
	var got []string
	for _, send := range effects.Sends {
		if placed, is := send.Message.(*protocol.Placed); is {
			got = append(got, fmt.Sprintf("key %d to %d creator=%t turn=%d", placed.Layout.ID, send.To, placed.Creator, placed.Progress.Next.Turn))
		} else {
			got = append(got, fmt.Sprintf("failure to %d", send.To))
		}
	}
	for _, dropped := range effects.Drops {
		got = append(got, fmt.Sprintf("drop %d", dropped.ID))
	}
	if strings.Join(got, "; ") != expected {
		t.Errorf("got %q, want %q", got, expected)
	}
}

func step(t *testing.T, d *Directory, sender int, message protocol.Message, expected string) {
	t.Helper()
	effects, err := d.Step(sender, message)
	if err != nil {
		t.Fatal(err)
	}
	want(t, effects, expected)
}

func TestOthersSeeAKeyOnlyOnceItsCreatorHasCommitted(t *testing.T) {
	d := New(placement.NewMap([]int{1}), new(members), false)
	step(t, d, 1, declare("w"), "")
	step(t, d, 0, declare("w"), "key 0 to 0 creator=true turn=0")
	if _, err := d.Step(1, &protocol.Commit{Name: "w"}); err == nil {
		t.Error("another member committed the key")
	}
	step(t, d, 0, &protocol.Commit{Name: "w"}, "key 0 to 1 creator=false turn=0")
}

func TestADepartedCreatorsKeyIsMadeAgainUnderANewID(t *testing.T) {
	group := new(members)
	d := New(placement.NewMap([]int{1}), group, false)
	step(t, d, 0, declare("w"), "key 0 to 0 creator=true turn=0")
	step(t, d, 1, declare("w"), "")
	group.senior = 1
	want(t, d.Forget(0), "drop 0")
	want(t, d.Changed(), "key 1 to 1 creator=true turn=0")
}

func TestAnInitFailsIfTheOnlyPossibleCreatorHasLeft(t *testing.T) {
	group := new(members)
	d := New(placement.NewMap([]int{1}), group, false)
	step(t, d, 1, declare("w"), "")
	group.departure = errors.New("it has left")
	want(t, d.Changed(), "failure to 1")
}

func TestAHiddenKeyIsDroppedWhenItsLastHolderReleasesIt(t *testing.T) {
	const name = protocol.ReductionPrefix + "loss"
	d := New(placement.NewMap([]int{1}), new(members), false)
	step(t, d, 0, declare(name), "key 0 to 0 creator=true turn=0")
	step(t, d, 0, &protocol.Commit{Name: name}, "")
	step(t, d, 1, declare(name), "key 0 to 1 creator=false turn=0")
	step(t, d, 0, &protocol.Release{Name: name, Progress: protocol.Progress{Next: protocol.Round{Turn: 7}}}, "")
	step(t, d, 0, declare(name), "key 0 to 0 creator=false turn=7")
	step(t, d, 0, &protocol.Release{Name: name}, "")
	want(t, d.Forget(1), "drop 0")
	step(t, d, 0, declare(name), "key 1 to 0 creator=true turn=0")
}

func TestARestoredDirectoryTakesWhatIsSentAgainOnce(t *testing.T) {
	const hidden = protocol.ReductionPrefix + "loss"
	var catalog Catalog
	var d *Directory
	// Each epoch goes on from a learner's copy of the catalog.
	beginEpoch := func(gone int, expected string) {
		t.Helper()
		var learner Catalog
		var effects Effects
		var err error
		if d != nil {
			err = catalog.Apply(d.Record(protocol.Session{Member: 0}, protocol.Session{Member: 1}))
		}
		if err = errors.Join(err, learner.Apply(catalog.Encode())); err == nil {
			d, effects, err = Restore(&learner, placement.SpreadMap(8, 1), new(members), false, func(s protocol.Session) bool { return s.Member == gone })
		}
		if err != nil {
			t.Fatal(err)
		}
		want(t, effects, expected)
	}
	beginEpoch(-1, "")
	step(t, d, 0, declare(hidden), "key 0 to 0 creator=true turn=0")
	beginEpoch(-1, "")
	step(t, d, 0, declare(hidden), "key 0 to 0 creator=true turn=0")
	step(t, d, 1, declare(hidden), "")
	step(t, d, 0, &protocol.Commit{Name: hidden}, "key 0 to 1 creator=false turn=0")
	release := &protocol.Release{Name: hidden, Progress: protocol.Progress{Next: protocol.Round{Turn: 7}}}
	step(t, d, 0, release, "")
	beginEpoch(-1, "")
	step(t, d, 0, &protocol.Commit{Name: hidden}, "")
	step(t, d, 0, release, "")
	step(t, d, 0, declare(hidden), "key 0 to 0 creator=false turn=7")
	step(t, d, 0, release, "")
	beginEpoch(1, "drop 0")
	step(t, d, 0, declare(hidden), "key 1 to 0 creator=true turn=0")
	beginEpoch(-1, "drop 0")
	// The old key's Commit must not pass for that of the new, which has no value yet.
	step(t, d, 0, &protocol.Commit{Name: hidden}, "")
	step(t, d, 1, declare(hidden), "")
	beginEpoch(0, "drop 0; drop 1")
}
