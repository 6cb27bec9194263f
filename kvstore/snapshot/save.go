package snapshot

import (
	"slices"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/checkpoint"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// ErrLost means that no copy of some part that serves now has the snapshot. A new snapshot would do.
var ErrLost = status.Errorf(status.Resource, "cannot save the checkpoint: a part of its snapshot has moved to a server that did not take it; "+
	"any earlier checkpoint there is unchanged, so save again")

// Saver fills a checkpoint's draft from a snapshot that every part of every key holds.
type Saver struct {
	Servers Starter
	Draft   *checkpoint.Draft
	// Keys are the layouts of the Contents' keys. Write fills in what only the servers know of those.
	Keys     []*protocol.Layout
	Contents *checkpoint.Contents

	parts []part // by key, and then in the order of its layout
}

// part is one part's share of a save.
type part struct {
	key, index int
	// entries is the length of each of its lists, and before that of the key's earlier parts together.
	entries, before [table.Lists]int64
	// list and next say how far it has been written.
	list table.List
	next int

	hasDelta bool
	changes  table.Counts
}

// partsAtOnce bounds the small requests that are in flight.
const partsAtOnce = 4096

// Only tests change these, to act between two parts' snapshots.
var (
	AskedAtOnce = partsAtOnce
	AfterAsking = func() {}
)

func (s *Saver) askEveryPart(message protocol.Message, take func(*part, protocol.Message) error) error {
	for batch := range slices.Chunk(s.parts, AskedAtOnce) {
		calls := make([]Call, len(batch))
		for i := range batch {
			calls[i] = Call{s.Keys[batch[i].key], Request{batch[i].index, message}}
		}
		wait, err := s.Servers.Start(calls, func(i int, reply protocol.Message) error { return take(&batch[i], reply) })
		if err == nil {
			err = wait()
		}
		if err == nil {
			err = s.Draft.Interrupted()
		}
		if err != nil {
			return err
		}
		AfterAsking()
	}
	return nil
}

// Hold has every part take the snapshot. Until it returns, the caller keeps pushes away.
func (s *Saver) Hold(incremental bool) error {
	s.parts = slices.Grow(s.parts[:0], len(s.Keys))
	for key, layout := range s.Keys {
		for index := range layout.Parts {
			s.parts = append(s.parts, part{key: key, index: index})
		}
	}
	request := &protocol.HoldSnapshot{Mark: s.Draft.Mark()}
	if incremental {
		request.Since = s.Draft.Since()
	}
	return s.askEveryPart(request, func(*part, protocol.Message) error { return nil })
}

// Write commits the draft. It releases each part's snapshot once that is written, and after a failure the caller does the rest.
func (s *Saver) Write() error {
	if err := s.describe(); err != nil {
		return err
	}
	s.chooseDeltas()
	if err := s.Draft.Lay(s.Contents); err != nil {
		return err
	}
	if err := newCopier(s).run(); err != nil {
		return err
	}
	return s.Draft.Commit()
}

func (s *Saver) describe() error {
	lost := false
	err := s.askEveryPart(&protocol.DescribeSnapshot{Mark: s.Draft.Mark()}, func(p *part, reply protocol.Message) error {
		held, found := reply.(*protocol.Held)
		if !found {
			lost = true
			return nil
		}
		layout, saved, state := s.Keys[p.key], &s.Contents.Keys[p.key], &held.State
		if (state.Table == nil) != (layout.Table == nil) {
			return wire.Malformed("key %s was described as another kind of key", layout.Name)
		}
		p.hasDelta, p.changes = held.HasDelta, held.Changes
		p.entries = [table.Lists]int64{table.Rows: state.Stats.Rows, table.Candidates: state.Stats.Candidates}
		if layout.Table == nil && layout.Grid.Elements > 0 {
			p.entries[table.Rows] = int64(layout.Parts[p.index].Chunks)
		}
		if p.index == 0 {
			saved.StateClass, saved.Steps, saved.Planes = state.Class, state.Steps, PlaneNames(*state)
		}
		if p.index == 0 && state.Table != nil {
			saved.Table = &checkpoint.Table{Options: *state.Table}
		}
		return nil
	})
	if err == nil && lost {
		return ErrLost
	}
	return err
}

func (s *Saver) eachKey(visit func(saved *checkpoint.Key, parts []part)) {
	rest := s.parts
	for key, layout := range s.Keys {
		visit(&s.Contents.Keys[key], rest[:len(layout.Parts)])
		rest = rest[len(layout.Parts):]
	}
}

// chooseDeltas settles what is saved of each key, and so where each part's entries go.
func (s *Saver) chooseDeltas() {
	anyDelta := false
	s.eachKey(func(saved *checkpoint.Key, parts []part) {
		if saved.Table != nil {
			total := stack(parts)
			saved.Table.Rows, saved.Table.Candidates = total[table.Rows], total[table.Candidates]
			saved.Spec = saved.Table.Spec()
		}
		saved.Delta = deltaOf(saved, parts)
		anyDelta = anyDelta || saved.Delta != nil
	})
	accepted := anyDelta && s.Draft.Accepts(s.Contents) && s.Draft.Intact()
	s.eachKey(func(saved *checkpoint.Key, parts []part) {
		if !accepted || saved.Delta == nil {
			saved.Delta = nil
			return
		}
		for i := range parts {
			parts[i].entries = parts[i].changes.Entries
		}
		stack(parts)
	})
}

// stack puts the parts' entries end to end.
func stack(parts []part) (total [table.Lists]int64) {
	for i := range parts {
		parts[i].before = total
		for list, entries := range parts[i].entries {
			total[list] += entries
		}
	}
	return total
}

// deltaOf is nil if some part does not know its changes, or if most rows have changed.
func deltaOf(saved *checkpoint.Key, parts []part) *checkpoint.Delta {
	if !parts[0].hasDelta {
		return nil
	}
	delta := &checkpoint.Delta{Rounds: parts[0].changes.Rounds}
	for _, p := range parts {
		if !p.hasDelta || p.changes.Rounds != delta.Rounds {
			return nil
		}
		delta.Rows += p.changes.Entries[table.Rows]
		delta.Candidates += p.changes.Entries[table.Candidates]
		delta.Removed += p.changes.Entries[table.Removed]
	}
	if delta.Rows > 0 && 2*delta.Rows > saved.Spec.Shape[0] {
		return nil
	}
	return delta
}
