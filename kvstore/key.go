package kvstore

import (
	"strconv"
	"strings"

	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/round"
	"github.com/gradwire/gradwire/kvstore/table"
)

// MaxKeyBytes bounds a string key.
const MaxKeyBytes = 1024

// Key is a string if Named, and else an integer.
type Key struct {
	Named  bool
	Name   string
	Number int64
	// Reduced is the spec, as text, of the all-reduce that the key stands behind. It is empty for a user's key.
	Reduced string
}

// String is different for different keys, and safe to print.
func (k Key) String() string {
	if k.Reduced != "" {
		return protocol.ReductionPrefix + strconv.Quote(k.Name) + " of " + k.Reduced
	}
	if k.Named {
		return strconv.Quote(k.Name)
	}
	return strconv.FormatInt(k.Number, 10)
}

// ParseKey undoes String.
func ParseKey(text string) (key Key, err error) {
	if rest, isReduction := strings.CutPrefix(text, protocol.ReductionPrefix); isReduction {
		text, err = strconv.QuotedPrefix(rest)
		if key.Reduced = strings.TrimPrefix(rest[len(text):], " of "); err != nil {
			return key, err
		}
	}
	if key.Named = strings.HasPrefix(text, `"`); key.Named {
		key.Name, err = strconv.Unquote(text)
	} else {
		key.Number, err = strconv.ParseInt(text, 10, 64)
	}
	return key, err
}

func (k Key) check() error {
	if len(k.Name) > MaxKeyBytes {
		return status.Errorf(status.Argument, "a key is longer than the limit of %d bytes", MaxKeyBytes)
	}
	return nil
}

func (s *Store) checkRoomFor(keys []Key) error {
	if len(s.keys)+len(keys) <= protocol.MaxKeys {
		return nil
	}
	added := map[Key]struct{}{}
	for _, key := range keys {
		if s.keys[key] == nil {
			added[key] = struct{}{}
		}
		if len(s.keys)+len(added) > protocol.MaxKeys {
			return status.Errorf(status.Argument, "%s would have more than the limit of %d keys; join small values into larger ones, or use a table",
				s.Label, protocol.MaxKeys)
		}
	}
	return nil
}

// entry is what a worker knows of a key that it has initialized.
type entry struct {
	store     *Store
	name      string
	reduction bool
	// spec and table are those given to init, until the layout brings the stored ones.
	spec     tensor.Spec
	table    *table.Spec // nil for a dense key
	layout   *protocol.Layout
	grid     placement.Grid
	channels []channel // one for each part
	backlog  []*access // waiting for the layout, in call order
	creating int       // channels that have yet to send all of the first value

	next     round.Round
	faults   *faults
	settings *optim.Settings // in force for the next push
	carried  carried
	// gathering is the access of the call being built, which a repeated key joins.
	gathering *access
}

func (e *entry) async() bool { return e.store.async() && !e.reduction }

// upcoming is the round of this worker's next push, if that is made in the given step.
func (e *entry) upcoming(step uint32) round.Round {
	if e.reduction && !e.store.Elastic {
		return e.next
	}
	return round.Later(e.next, round.Round{Step: step})
}

// fits reports whether an access is of the key's form.
func (a *access) fits() bool {
	if own, given := a.key.table, a.table; own != nil || given != nil {
		return own != nil && given != nil && *own == *given
	}
	return a.spec.Equal(a.key.spec)
}

func (a *access) mismatch(verb string) error {
	e := a.key
	if e.table != nil || a.table != nil {
		return status.Errorf(status.Mismatch, "workers disagree on key %s: rank %d %s %s, but rank %d initialized it as %s; "+
			"make the same init or init_table call on every worker", e.name, e.store.Members[e.store.Rank], verb,
			describeForm(a.spec, a.table), e.store.Members[0], describeForm(e.spec, e.table))
	}
	members := e.store.Members
	return status.Errorf(status.Mismatch, "workers disagree on key %s: rank %d %s %v, but it holds the %v that rank %d initialized; "+
		"use one shape and dtype for the key on every worker", e.name, members[e.store.Rank], verb, a.spec, e.spec, members[0])
}
